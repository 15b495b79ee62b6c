"""Text encoders of one layout tokenize with one tokenizer, and no change to a tokenizer reaches another."""

import copy
import functools

import folder_paths
import pytest
import safetensors.torch
import torch
from comfy import sd, sd1_clip

from comfyui_stagehand.placement.comfyui.session.state import SESSION
from jobs import DISK, RAM, add_loader
from testbed import models
from testbed.graphs import Graph

pytestmark = pytest.mark.cpu_only

TEXT = "a (red:1.2) fox zxqv"


@pytest.fixture
def made(comfy, monkeypatch):
    """An entry for each tokenizer that ComfyUI makes."""
    calls, real = [], sd1_clip.SDTokenizer.__init__

    def counted(*args, **kwargs):
        calls.append(None)
        real(*args, **kwargs)

    SESSION.caches.clear(only_large=True)
    monkeypatch.setattr(sd1_clip.SDTokenizer, "__init__", counted)
    return calls


def load(comfy, file, *settings):
    graph = Graph()
    clips = comfy.run(graph, *(add_loader(graph, [file], each)[1] for each in settings))
    return clips if settings[1:] else [clips]


@pytest.mark.parametrize("file", [models.CLIP_L, models.SD15])
def test_loaders_twins_and_clones_make_one_tokenizer_between_them(comfy, made, file):
    tokens = [clip.clone().tokenize(TEXT) for clip in load(comfy, file, RAM, DISK)]
    assert len(made) == 1
    assert tokens == [sd1_clip.SD1Tokenizer().tokenize_with_weights(TEXT)] * 2


def test_a_changed_tokenizer_reaches_the_clones_and_no_other_loader(comfy):
    changed, other = load(comfy, models.CLIP_L, RAM, DISK)
    clone, before = changed.clone(), changed.tokenize(TEXT)
    assert type(changed.tokenizer) is sd1_clip.SD1Tokenizer
    changed.tokenizer.clip_l.tokenizer.add_tokens(["zxqv"])
    assert clone.tokenize(TEXT) == changed.tokenize(TEXT) != before
    assert clone.tokenizer is changed.tokenizer
    assert other.tokenize(TEXT) == load(comfy, models.CLIP_L, None)[0].tokenize(TEXT) == before


def test_a_node_can_put_a_tokenizer_of_its_own_on_a_clone(comfy):
    (clip,) = load(comfy, models.CLIP_L, RAM)
    clone, before = clip.clone(), clip.tokenize(TEXT)
    clone.tokenizer = sd1_clip.SD1Tokenizer()
    clone.tokenizer.clip_l.pad_token = 0
    assert clone.clone().tokenize(TEXT) != before == clip.tokenize(TEXT)


def test_a_clone_in_stocks_class_cannot_change_the_shared_one(comfy):
    clip, other = load(comfy, models.CLIP_L, RAM, DISK)
    plain, before = copy.copy(clip), clip.tokenize(TEXT)
    plain.__class__ = sd.CLIP
    plain.tokenizer.clip_l.pad_token = 0
    assert type(copied := copy.deepcopy(plain.tokenizer)) is sd1_clip.SD1Tokenizer
    assert copied.tokenize_with_weights(TEXT) == plain.tokenize(TEXT) != before == other.tokenize(TEXT)


def test_a_new_folder_of_embeddings_is_found(comfy, monkeypatch, tmp_path):
    load(comfy, models.CLIP_L, RAM)
    safetensors.torch.save_file({"clip_l": torch.ones(1, 768)}, tmp_path / "fox.safetensors")
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "embeddings", ([str(tmp_path)], set()))
    (clip,) = load(comfy, models.CLIP_L, DISK)
    assert torch.equal(clip.tokenize("embedding:fox")["l"][0][1][0], torch.ones(768))


def test_another_packs_loader_is_called_as_it_is(comfy, made, monkeypatch):
    real = sd.load_text_encoder_state_dicts

    @functools.wraps(real)
    def loader(*args, **kwargs):
        clip = real(*args, **kwargs)
        assert isinstance(clip, sd.CLIP) and type(clip.tokenizer) is sd1_clip.SD1Tokenizer
        return clip

    monkeypatch.setattr(sd, "load_text_encoder_state_dicts", loader)
    (clip,) = load(comfy, models.CLIP_L, RAM)
    assert len(made) == 2  # the twin's too
    assert clip.tokenize(TEXT) == sd1_clip.SD1Tokenizer().tokenize_with_weights(TEXT)

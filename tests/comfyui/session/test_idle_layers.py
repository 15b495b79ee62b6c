"""With `auto`, layers that a pass does not run, or only looks rows up in, stay in their file."""

import shutil

import pytest
import torch
from comfy import clip_model, sd

from comfyui_stagehand.placement.comfyui.estimate import text
from comfyui_stagehand.placement.comfyui.session.queued import Upcoming, unread_after
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.runtime import residency
from comfyui_stagehand.placement.units import MIB
from comfyui_stagehand.placement.weights.file import Extent
from harness import Failed, call
from jobs import DISK, RESIDENT, STOCK, add_config, add_loader, bytes_read, held_bytes, staged_models
from plans import plan
from testbed import architectures, models
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors


def add_vae(graph, settings):
    if settings == STOCK:
        return graph.add("VAELoader", vae_name=models.FLUX_VAE)[0]
    return add_loader(graph, [models.FLUX_VAE], settings)[2]


def decode(settings=None, side=4, is_encoded=False):
    graph = Graph()
    vae, latent = add_vae(graph, settings), graph.add("TestbedLatent", shape=f"1 16 {side} 4")
    if is_encoded:
        image = graph.add("EmptyImage", width=32, height=32, batch_size=1, color=side)
        latent = graph.add("VAEEncode", pixels=image, vae=vae)
    return graph, graph.add("VAEDecode", samples=latent, vae=vae)


def halves_held():
    """Norms and other small layers always come."""
    (vae,) = staged_models()
    return {layer.name.partition(".")[0] for layer in vae.layers if layer.devices() and not layer.fixture}


def planned_mb(job):
    return [
        sum(sum(usage["weights"].values()) for usage in stage["parts_mb"].values())
        for stage in plan(*job)["stages"]
    ]


def test_a_decode_reads_no_encoder_and_opens_no_stream_for_it(comfy, monkeypatch):
    streams, real = [], residency.open_stream
    monkeypatch.setattr(residency, "open_stream", lambda *args: streams.append(real(*args)) or streams[-1])
    expected = comfy.reference(*decode(STOCK))
    assert comfy.digest(*decode()) == expected
    assert halves_held() == {"decoder"}
    assert 94 * MIB < bytes_read() < 96 * MIB  # of 160
    assert streams == [None]


def test_a_half_that_has_come_stays_for_the_next_run(comfy):
    expected = comfy.reference(*decode(STOCK, 2, is_encoded=True))
    comfy.run(*decode(None, 1, is_encoded=True))
    before = bytes_read()
    comfy.run(*decode(None, 3))
    assert comfy.digest(*decode(None, 2, is_encoded=True)) == expected
    assert halves_held() == {"encoder", "decoder"} and bytes_read() == before


@pytest.mark.parametrize(("is_encoded", "shares"), [(False, [0.59]), (True, [0.41, 1])])
def test_the_plan_counts_the_halves_that_the_run_holds(comfy, cards, is_encoded, shares):
    (whole_mb,), planned = planned_mb(decode(RESIDENT)), planned_mb(decode(is_encoded=is_encoded))
    whole_mb *= 1 if cards else 2  # on the CPU, automatic placement holds a small model in float32
    assert [each / whole_mb for each in planned] == pytest.approx(shares, abs=0.01)
    comfy.run(*decode(is_encoded=is_encoded))
    assert sum(held_bytes().values()) / MIB == pytest.approx(planned[-1], abs=1)


def test_a_vram_config_that_names_a_place_gets_all_layers_there(comfy):
    comfy.run(*decode(RESIDENT))
    assert halves_held() == {"encoder", "decoder"}


def test_an_idle_layer_that_another_node_has_run_reads_itself(comfy):
    def with_encoder_called(settings):
        def hook(vae):
            model = vae.first_stage_model
            model.decoder.register_forward_hook(lambda _, args, image: image + model.encoder(image).mean())
            return vae

        graph = Graph()
        vae = call(graph, add_vae(graph, settings), hook)[0]
        return graph, graph.add("VAEDecode", samples=graph.add("TestbedLatent", shape="1 16 4 4"), vae=vae)

    expected = comfy.reference(*with_encoder_called(STOCK))
    assert comfy.digest(*with_encoder_called(None)) == expected
    assert halves_held() == {"decoder"} and bytes_read() > 150 * MIB


def test_idle_layers_are_not_read_ahead():
    extents = {name: [Extent("vae", offset, 1)] for offset, name in enumerate(("encoder", "decoder"))}
    encoding, decoding = (
        Upcoming(node_id, frozenset(["vae"]), extents, frozenset([idle]))
        for node_id, idle in (("1", "decoder"), ("2", "encoder"))
    )
    assert [each.offset for each in unread_after("1", [encoding, decoding], [])] == [0, 1]
    assert [each.offset for each in unread_after("2", [encoding, decoding], [])] == [1]


@pytest.mark.cpu_only
def test_one_of_several_encoders_holds_all_its_layers_to_generate_text(comfy, monkeypatch):
    """No small pair of encoders writes text, so a layer of CLIP's stands for a language model's head."""
    head = "clip_l.transformer.text_model.encoder.layers.0.mlp.fc1"
    monkeypatch.setattr(text, "idle_layers", lambda twin, working: frozenset([head]))
    monkeypatch.setattr(sd.CLIP, "generate", sd.CLIP.encode_from_tokens, raising=False)
    layout = models.in_dtype(architectures.clip_g(), torch.float16)
    write_safetensors(comfy.scratch("text_encoders", "g.safetensors"), layout, seed=30)

    def holds_head_after(method):
        graph = Graph()
        clip = add_loader(graph, [models.CLIP_L, add_config(graph, "g.safetensors", DISK)])[1]
        comfy.run(graph, call(graph, clip, lambda clip: getattr(clip, method)(clip.tokenize("a fox"))))
        (layer,) = (each for each in staged_models(models.CLIP_L)[-1].layers if each.name == head)
        return bool(layer.devices())

    assert [holds_head_after("encode_from_tokens"), holds_head_after("generate")] == [False, True]


@pytest.mark.cpu_only
def test_a_file_that_is_replaced_before_its_idle_half_is_used_is_named(comfy):
    models.write_flux_vae(path := comfy.scratch("vae", "a.safetensors"))
    models.write_flux_vae(other := comfy.scratch("vae", "b.safetensors"), seed=1)
    graph = Graph()
    vae = add_loader(graph, ["a.safetensors"])[2]
    image = graph.add("VAEDecode", samples=graph.add("TestbedLatent", shape="1 16 4 4"), vae=vae)
    image = call(graph, image, lambda image: shutil.copy(other, path) and image)
    with pytest.raises(Failed, match=r"a\.safetensors was replaced"):
        comfy.run(graph, graph.add("VAEEncode", pixels=image, vae=vae))


TABLE = "clip_l.transformer.text_model.embeddings.token_embedding"


def encode(settings=None, words="a red fox", change=None):
    graph = Graph()
    if settings == STOCK:
        clip = graph.add("CLIPLoader", clip_name=models.CLIP_L, type="stable_diffusion")[0]
    else:
        clip = add_loader(graph, [models.CLIP_L], settings)[1]
    clip = call(graph, clip, change)[0] if change else clip
    return graph, graph.add("CLIPTextEncode", clip=clip, text=words)


def is_table_held():
    (layer,) = (each for each in staged_models()[0].layers if each.name == TABLE)
    return bool(layer.devices())


def test_of_a_table_only_each_prompts_rows_are_read_and_the_plan_gives_it_no_room(comfy):
    expected = [comfy.reference(*encode(STOCK, words)) for words in ("a red fox", "a hen")]
    (whole_mb,), (planned,) = planned_mb(encode(RESIDENT)), planned_mb(encode())
    assert whole_mb - planned == pytest.approx(49408 * 768 * 2 / MIB, abs=1)
    assert comfy.digest(*encode()) == expected[0] and not is_table_held()
    first = bytes_read()
    assert first / MIB == pytest.approx(planned, abs=3) == sum(held_bytes().values()) / MIB
    assert comfy.digest(*encode(words="a hen")) == expected[1]
    assert bytes_read() - first == 4 * 768 * 2  # the two words, the start and the end


def test_a_patched_table_is_held(comfy):
    def patched(clip):
        clip = clip.clone()
        assert clip.add_patches({f"{TABLE}.weight": (torch.full((1, 768), 0.01).expand(49408, -1),)})
        return clip

    expected = comfy.reference(*encode(STOCK, change=patched))
    assert expected != comfy.reference(*encode(STOCK))
    assert comfy.digest(*encode(change=patched)) == expected and is_table_held()


@pytest.mark.cpu_only
def test_a_table_that_also_serves_as_the_head_is_held(comfy, monkeypatch, request):
    SESSION.caches.clear()  # traces outlast a test
    request.addfinalizer(SESSION.caches.clear)
    forward = clip_model.CLIPTextModel_.forward

    def with_head(model, *args, **kwargs):
        hidden, *others = forward(model, *args, **kwargs)
        table = model.embeddings.token_embedding.weight
        return hidden + torch.nn.functional.linear(hidden[:, :1].to(table.dtype), table).mean(), *others

    monkeypatch.setattr(clip_model.CLIPTextModel_, "forward", with_head)
    comfy.run(*encode())
    assert is_table_held()

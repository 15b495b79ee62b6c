"""A run does no work that the last one has done. How long the rest takes is the benchmark's business."""

import os

import pytest
import torch

from comfyui_stagehand.placement.comfyui.analysis import reuse
from comfyui_stagehand.placement.comfyui.build import twins
from comfyui_stagehand.placement.devices import host
from comfyui_stagehand.placement.runtime.moving import Mover
from comfyui_stagehand.placement.tracing.tracer import Tracer
from comfyui_stagehand.placement.units import MIB
from harness import Failed, Refused, call
from jobs import RESIDENT, STOCK, Job, add_config, add_loader, bytes_read, vram
from plans import plan
from testbed import architectures, models
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors


@pytest.fixture
def calls_of(monkeypatch):
    def watch(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs))
        return calls

    return watch


def with_output(graph, value):
    """The harness's own output node differs in every run."""
    graph.add("TestbedDigest", value=value)
    return graph


def test_an_automatic_model_that_fits_does_not_move_for_a_new_seed_or_prompt(comfy, calls_of):
    def run(seed, text):
        job = Job("sd15", None).with_lora()
        return comfy.digest(*job.picture(seed=seed, conditioning=job.conditioning(text)))

    moves = calls_of(Mover, "move")
    first = run(1, "a fox")
    assert len(moves) == 3
    assert len({first, run(2, "a fox"), run(2, "a hen")}) == 3 and len(moves) == 3


@pytest.mark.cpu_only
def test_a_new_prompt_does_not_encode_the_other_one_again(comfy, calls_of):
    from comfy.sd1_clip import SDClipModel

    def encode(positive, negative):
        graph = Graph()
        clip = add_loader(graph, [models.CLIP_L])[1]
        node = graph.add("StagehandTextEncode", clip=clip, positive=positive, negative=negative)
        return graph, node[0], node[1]

    expected = comfy.reference(*encode("a hen", "blurry"))
    comfy.run(*encode("a fox", "blurry"))
    passes = calls_of(SDClipModel, "forward")
    assert comfy.digest(*encode("a hen", "blurry")) == expected and len(passes) == 1
    assert comfy.digest(*encode("a hen", "dark")) != expected and len(passes) == 2


def encoding_beside(other_file, encoder=models.CLIP_L, settings=None):
    graph = Graph()
    settings = settings or vram("auto auto auto auto")
    clip = add_loader(
        graph, [other_file, add_config(graph, encoder, settings)], clip_type="stable_diffusion"
    )[1]
    return graph, graph.add("StagehandTextEncode", clip=clip, positive="a fox")[0]


def test_another_diffusion_model_in_the_loader_does_not_read_the_text_encoder_again(comfy):
    first = comfy.digest(*encoding_beside(models.WAN))
    assert bytes_read(models.CLIP_L) > MIB
    assert comfy.digest(*encoding_beside(models.WAN_B)) == first
    assert bytes_read(models.CLIP_L) < MIB


@pytest.mark.cpu_only
@pytest.mark.parametrize("change", ["file", "content", "dtype"])
def test_but_another_text_encoder_encodes_again(comfy, change):
    for seed, name in enumerate(("a.safetensors", "b.safetensors")):
        models.write_clip_l(comfy.scratch("text_encoders", name), seed)
    first = comfy.digest(*encoding_beside(models.WAN, "a.safetensors"))
    if change == "content":
        models.write_clip_l(comfy.scratch("text_encoders", "a.safetensors"), 2)
    name = "b.safetensors" if change == "file" else "a.safetensors"
    settings = vram("cpu cpu cpu cpu", "bfloat16 bfloat16 auto auto") if change == "dtype" else None
    found = comfy.digest(*encoding_beside(models.WAN_B, name, settings))
    comfy._forget_models()
    assert found == comfy.digest(*encoding_beside(models.WAN_B, name, settings)) != first


@pytest.mark.cpu_only
def test_a_clip_that_a_node_changes_in_place_encodes_again(comfy):
    def encode(layer):
        graph = Graph()
        clip = call(graph, add_loader(graph, [models.CLIP_L])[1], lambda clip: clip.clip_layer(layer) or clip)
        return graph, graph.add("StagehandTextEncode", clip=clip, positive="a fox")[0]

    expected = comfy.reference(*encode(-2))
    assert comfy.digest(*encode(-1)) != expected == comfy.digest(*encode(-2))


@pytest.mark.cpu_only
def test_a_new_prompt_behind_a_lora_does_not_encode_the_other_one_again(comfy, calls_of):
    from comfy.sd1_clip import SDClipModel

    def encode(text, strength):
        job = Job("sd15", None).with_lora(strength=strength)
        return job.graph, *job.conditioning(text)

    comfy.run(*encode("a fox", 1.0))
    passes = calls_of(SDClipModel, "forward")
    assert comfy.run(*encode("a hen", 1.0)) and len(passes) == 1
    assert comfy.run(*encode("a hen", 0.5)) and len(passes) == 3


@pytest.mark.cpu_only
def test_a_checkpoint_without_a_text_encoder_gets_stocks_message(comfy):
    graph = Graph()
    clip = call(graph, graph.add("TestbedLatent", shape="1"), lambda latent: None)
    with pytest.raises(Failed, match="clip input is invalid"):
        comfy.run(graph, graph.add("StagehandTextEncode", clip=clip, positive="a fox"))


@pytest.mark.cpu_only
def test_a_graph_is_planned_again_only_if_more_than_its_seed_or_a_file_has_changed(
    comfy, calls_of, monkeypatch
):
    ram = host.survey()
    monkeypatch.setattr(host, "survey", lambda: ram)  # other programs come and go

    def run(**sampling):
        comfy.run(with_output(*Job("wan", None, "own.safetensors").latent(**sampling)))
        return len(analyses)

    models.write_wan(path := comfy.scratch("diffusion_models", "own.safetensors"), 128, 256, 2)
    analyses = calls_of(reuse, "analyze")
    assert [run(seed=1), run(seed=1), run(seed=2), run(seed=2, steps=3)] == [1, 1, 1, 2]
    models.write_wan(path, 128, 256, 1)
    assert run(seed=1) == 3


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", ["sd15", "wan"])
def test_a_lora_strength_keeps_the_plan_unless_it_turns_the_lora_off(comfy, calls_of, monkeypatch, family):
    ram = host.survey()
    monkeypatch.setattr(host, "survey", lambda: ram)

    def run(strength, settings=None):
        comfy.run(with_output(*Job(family, settings).with_lora(strength=strength).latent()))
        (output,) = comfy._executor.history_result["outputs"].values()
        return len(analyses), output["digest"][0]["sha256"]

    analyses = calls_of(reuse, "analyze")
    counts, pictures = zip(*map(run, (1, 0.5, -0.25, 0)), strict=True)
    assert counts == (1, 1, 1, 2)
    assert len(set(pictures)) == 4
    with pytest.raises(Refused, match="strength_model"):
        run(101)
    assert len(analyses) == 3
    assert pictures[1] == run(0.5, STOCK)[1]


@pytest.mark.cpu_only
@pytest.mark.parametrize("staged_nodes", [True, False])
def test_new_words_keep_the_plan_unless_they_change_the_encoders_work(
    comfy, calls_of, monkeypatch, staged_nodes
):
    ram = host.survey()
    monkeypatch.setattr(host, "survey", lambda: ram)

    def run(text):
        job = Job("sd15", None, staged_nodes=staged_nodes)
        comfy.run(with_output(*job.latent(conditioning=job.conditioning(text))))
        (output,) = comfy._executor.history_result["outputs"].values()
        return len(analyses), output["digest"][0]["sha256"]

    analyses = calls_of(reuse, "analyze")
    texts = "a fox", "a hen in the snow", "a (hen:1.5)", "a hen " * 50, "a fox " * 50
    counts, latents = zip(*map(run, texts), strict=True)
    assert counts == (1, 1, 2, 3, 3)
    assert len(set(latents)) == len(texts)


@pytest.mark.cpu_only
def test_new_words_are_planned_again_where_a_node_is_sized_by_its_last_run(comfy, calls_of, monkeypatch):
    ram = host.survey()
    monkeypatch.setattr(host, "survey", lambda: ram)

    def run(text):
        job = Job("sd15", None)
        positive, negative = job.conditioning(text)
        passed = job.graph.add(
            "ConditioningSetProperties", cond_NEW=positive, strength=1.0, set_cond_area="default"
        )[0]
        reuse.analysis_for_queue(with_output(*job.latent(conditioning=(passed, negative))).prompt, None)
        return len(analyses)

    analyses = calls_of(reuse, "analyze")
    assert [run("a fox"), run("a fox"), run("a hen")] == [1, 1, 2]


def test_a_known_graph_is_refused_once_its_memory_has_gone_and_runs_when_it_is_back(comfy, card):
    def job(seed):
        return with_output(*Job("wan", RESIDENT, models.WAN_MEDIUM).latent(seed=seed))

    comfy.run(job(1))
    comfy._forget_models()
    capacity, card.capacity = card.capacity, card.used + 100 * MIB
    with pytest.raises(Refused, match="needs at least"):
        comfy.run(job(2))
    card.capacity = capacity
    comfy.run(job(2))


@pytest.mark.cpu_only
def test_a_finetune_is_planned_with_the_first_models_twin_and_draws_its_own_picture(comfy, calls_of):
    layout = models.in_dtype(architectures.wan(128, 384, 1), torch.bfloat16)
    for seed, name in enumerate(("a.safetensors", "b.safetensors")):
        write_safetensors(comfy.scratch("diffusion_models", name), layout, seed, {"modelspec.title": name})
    expected = comfy.reference(*Job("wan", STOCK, "b.safetensors").latent())
    first = comfy.digest(*Job("wan", None, "a.safetensors").latent())
    builds, traces = calls_of(twins, "_build_twin"), calls_of(Tracer, "run")
    assert comfy.digest(*Job("wan", None, "b.safetensors").latent()) == expected != first
    assert builds == traces == []
    os.remove(comfy.scratch("diffusion_models", "a.safetensors"))
    (component,) = plan(*Job("wan", None, "b.safetensors").latent())["components"]
    assert component["title"] == "b.safetensors" and len(builds) == 1

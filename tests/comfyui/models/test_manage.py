"""Stagehand Manage, on models that other loaders have built."""

import gc
import weakref

import pytest
import torch
from comfy.model_patcher import ModelPatcher

from harness import Failed, Refused, call
from jobs import DISK, RAM, RESIDENT, STOCK, Job, held_bytes, staged_models
from plans import plan, report, stage
from testbed import models
from testbed.workflows import vram


def managed(job, settings):
    config = {"vram_config": job.graph.add("StagehandVRAMConfig", **settings)} if settings else {}
    return job.patched("StagehandManage", **config)


def stock(family="wan", file=None):
    return Job(family, STOCK, file, staged_nodes=True)


@pytest.mark.parametrize("file", [models.WAN, models.WAN_FP8_SCALED])
def test_it_gives_stocks_bits_with_a_lora_before_or_after_it(comfy, file):
    expected = comfy.digest(*Job("wan", STOCK, file).with_lora().latent())
    for settings in (None, RESIDENT, RAM, DISK):
        assert comfy.digest(*managed(stock(file=file), settings).with_lora().latent()) == expected
    assert stage(report(comfy), "sample")["estimate"] == "traced"
    assert comfy.digest(*managed(stock(file=file).with_lora(), DISK).latent()) == expected


def test_the_original_goes_on_working_before_and_after(comfy):
    expected = [comfy.digest(*Job("sd15", STOCK).with_lora(lora).latent()) for lora in (True, False)]
    job = stock("sd15")
    original, clip, first = job.model, job.clip, job.with_lora().sample()
    job.clip = clip
    job.model = call(job.graph, original, lambda model: model, after=first)[0]  # while it has the LoRA merged
    second = managed(job, DISK).sample()
    job.model = call(job.graph, original, lambda model: model, after=second)[0]
    found = [comfy.digest(job.graph, each) for each in (first, second, job.sample())]
    assert found == [expected[0], expected[1], expected[1]]


def test_it_streams_inside_its_plan_with_no_second_copy_in_ram_and_a_release_empties_it(comfy, card):
    job = managed(stock(file=models.WAN_MEDIUM), vram("auto auto disk cuda"))
    graph, output = job.latent()
    planned = plan(graph, output)
    assert [each["managed"] for each in planned["components"] if each["role"] == "diffusion"] == [False, True]
    comfy.run(graph, output)
    measured_mb = stage(report(comfy), "sample")["measured_mb"][card.uuid]
    assert (
        measured_mb <= stage(planned, "sample")["peak_mb"][card.uuid] < planned["components"][0]["weights_mb"]
    )
    assert held_bytes().keys() == {"cuda:0"}
    comfy.run(graph, graph.add("StagehandRelease", value=output))
    assert held_bytes() == {}


@pytest.mark.cpu_only
def test_nothing_keeps_the_originals_weights_once_the_graph_has_let_go(comfy):
    job, weights = stock(), []
    job.model = call(
        job.graph,
        job.model,
        lambda model: weights.append(weakref.ref(next(model.model.parameters()).untyped_storage())) or model,
    )[0]
    comfy.run(*managed(job, DISK).latent())
    assert weights[0]() is not None
    comfy._forget_models()
    gc.collect()
    assert weights[0]() is None and staged_models() == []


class Packed(torch.Tensor):
    pass


def with_packed_weight(model):
    layer = model.model.diffusion_model.head.head
    layer.weight = torch.nn.Parameter(layer.weight.detach().as_subclass(Packed), requires_grad=False)
    return model


def with_own_patcher(model):
    model = model.clone()
    model.__class__ = type("GGUFModelPatcher", (ModelPatcher,), {"__module__": "other_pack"})
    return model


def with_a_closure(model):
    model, head = model.clone(), model.model.diffusion_model.head
    model.add_object_patch("diffusion_model.head.forward", lambda *args: type(head).forward(head, *args))
    return model


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_packed_weight, "diffusion_model.head.head.weight is a Packed"),
        (with_own_patcher, "with a GGUFModelPatcher"),
        (with_a_closure, "tied to the original's layers"),
    ],
)
def test_what_cannot_be_taken_over_is_refused_by_name_and_stays_usable(comfy, change, cause):
    job = stock()
    job.model = original = call(job.graph, job.model, change)[0]
    with pytest.raises(Failed) as failure:
        comfy.run(*managed(job, DISK).latent())
    assert (
        failure.value.message.startswith("Stagehand Manage cannot take over")
        and cause in failure.value.message
    )
    job.model = original
    assert comfy.digest(*job.latent()) == comfy.digest(*Job("wan", STOCK).latent())


@pytest.mark.cpu_only
def test_a_model_from_a_stagehand_loader_passes_unless_it_would_get_a_second_config(comfy):
    assert comfy.digest(*managed(Job("wan", DISK), None).latent()) == comfy.digest(*Job("wan", DISK).latent())
    with pytest.raises(Refused, match="its model is managed already"):
        comfy.run(*managed(Job("wan", DISK), RAM).latent())

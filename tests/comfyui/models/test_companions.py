"""ControlNets and model patches from their Stagehand loaders, planned with their diffusion model."""

import pytest
import torch

from harness import Refused, call
from jobs import DISK, RAM, RESIDENT, STOCK, Job, add_auxiliary, add_loader, bytes_read, held_bytes
from plans import codes, described, plan, report, stage
from testbed import architectures, auxiliary_models, families, models, workflows
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors, write_sparse
from testbed.workflows import vram

CONTROL, PATCH = "StagehandControlNetLoader", "StagehandModelPatchLoader"
SECOND = "second_control.safetensors"


def controlled(graph, conditioning, control, **more):
    applied = graph.add(
        "ControlNetApplyAdvanced", positive=conditioning[0], negative=conditioning[1], control_net=control,
        image=graph.add("EmptyImage", width=32, height=32, batch_size=1, color=0x804020),
        strength=1.0, start_percent=0.0, end_percent=1.0, **more,
    )  # fmt: skip
    return applied[0], applied[1]


def sd15(settings, control_settings, files=(models.SD15_CONTROL, SECOND), latent=None, **options):
    job = Job("sd15", settings, **options)
    conditioning = job.conditioning()
    for file in files:
        control = add_auxiliary(job.graph, CONTROL, file, control_settings)
        conditioning = controlled(job.graph, conditioning, control)
    return job.latent(
        conditioning=conditioning, latent=latent and job.graph.add("TestbedLatent", shape=latent)
    )


@pytest.fixture
def second(comfy):
    models.write_sd15_control(comfy.scratch("controlnet", SECOND), seed=12)


def test_two_controlnets_give_stocks_bits_wherever_they_and_the_model_wait(comfy, second):
    expected = comfy.digest(*sd15(STOCK, STOCK))
    assert comfy.digest(*sd15(STOCK, STOCK, [models.SD15_CONTROL])) != expected
    for settings, control_settings in (
        (RESIDENT, RESIDENT),
        (RESIDENT, DISK),
        (DISK, RAM),
        (STOCK, DISK),
        (STOCK, None),
    ):
        assert comfy.digest(*sd15(settings, control_settings)) == expected, (settings, control_settings)


def test_a_controlnet_is_released_with_its_stage_and_read_for_each_step(comfy):
    size_bytes = 2 * architectures.count_parameters(architectures.sd15_controlnet())
    comfy.run(*sd15(RESIDENT, DISK, [models.SD15_CONTROL]))
    assert held_bytes(models.SD15_CONTROL) == {}
    assert 1.9 * size_bytes < bytes_read(models.SD15_CONTROL) <= 3 * size_bytes  # the third is read ahead


def test_a_controlnet_goes_along_to_the_second_card(comfy, machine):
    files = [models.SD15_CONTROL]
    expected = comfy.digest(*sd15(STOCK, STOCK, files))
    assert comfy.digest(*sd15(None, None, files)) == expected
    assert comfy.digest(*sd15(vram("auto auto auto second"), None, files)) == expected
    assert {"cuda:1"} <= held_bytes(models.SD15_CONTROL).keys() <= {"cuda:1", "cpu"}


def test_a_run_that_streams_all_three_models_stays_inside_its_plan(comfy, card, second):
    expected = comfy.digest(*sd15(STOCK, STOCK, latent="1 4 24 24"))
    graph, output = sd15(None, None, latent="1 4 24 24")
    whole = stage(plan(graph, output), "sample")
    card_id = next(name for name in whole["peak_mb"] if name != "cpu")
    parts = whole["parts_mb"][card_id]
    weights_mb = sum(parts["weights"][name] for name in whole["components"])
    assert len(whole["components"]) == 3 and whole["streamed_mb"] == 0
    limit_mb = parts["working"] + parts["allowance"] + 0.9 * weights_mb
    graph, output = sd15(None, None, latent="1 4 24 24", limit={"vram_gb": limit_mb / 1024})
    planned = stage(plan(graph, output), "sample")
    assert planned["streamed_mb"] > weights_mb / 10
    assert comfy.digest(graph, output) == expected
    measured_mb = stage(report(comfy), "sample")["measured_mb"][card_id]
    assert measured_mb <= planned["peak_mb"][card_id] <= limit_mb + 1


def sparse(comfy, folder, name, shapes):
    write_sparse(comfy.scratch(folder, name), models.in_dtype(shapes, torch.float16))
    return name


def sdxl(comfy, controls, settings=None):
    graph = Graph()
    file = sparse(
        comfy, "diffusion_models", "sdxl.safetensors", families.shapes_of(families.FAMILIES["SDXL"])
    )
    conditioning = [
        graph.add("TestbedConditioning", seed=n, tokens=77, width=2048, extras='{"pooled_output": 1280}')[0]
        for n in (1, 2)
    ]
    for number in range(controls):
        name = sparse(comfy, "controlnet", f"{number}.safetensors", auxiliary_models.sdxl_controlnet())
        conditioning = controlled(graph, conditioning, add_auxiliary(graph, CONTROL, name, settings))
    latent = workflows.add_empty_latent(graph, 1024, 1024)
    model = add_loader(graph, [file])[0]
    return graph, workflows.add_sampler(graph, "StagehandSampler", model, *conditioning, latent, 20, 5.0)


@pytest.mark.cpu_only
def test_sdxl_with_two_controlnets_is_planned_to_fit_4_gb(comfy):
    machine = described("laptop-6gb", total_mb=4096, free_mb=4096 - 400)
    planned, alone = (plan(*sdxl(comfy, count), machine=machine) for count in (2, 0))
    sampling, card_id = stage(planned, "sample"), machine["gpus"][0]["uuid"]
    assert (planned["verdict"], sampling["estimate"], sampling["way"]) == ("fits", "traced", "whole")
    assert [round(each["weights_mb"] / 1024, 1) for each in planned["components"]] == [4.8, 2.3, 2.3]
    parts = sampling["parts_mb"][card_id]
    assert len(parts["weights"]) == 3 and sampling["peak_mb"][card_id] < 4096 - 400
    assert parts["working"] > stage(alone, "sample")["parts_mb"][card_id]["working"]
    # Each ControlNet does nearly half of the UNet's work.
    assert 1.7 < sampling["seconds"] / stage(alone, "sample")["seconds"] < 3


@pytest.mark.cpu_only
def test_a_model_patch_is_traced_with_its_model(comfy):
    family = families.FAMILIES["Qwen-Image"]
    file = sparse(comfy, "diffusion_models", "qwen.safetensors", families.shapes_of(family))
    patch = sparse(comfy, "model_patches", "canny.safetensors", auxiliary_models.qwen_block_control())
    graph = Graph()
    loader = add_loader(graph, [file, models.WAN_VAE])
    model = graph.add(
        "QwenImageDiffsynthControlnet", model=loader[0], model_patch=add_auxiliary(graph, PATCH, patch, DISK),
        vae=loader[2], image=graph.add("EmptyImage", width=640, height=512, batch_size=1, color=0),
        strength=1.0,
    )  # fmt: skip
    text = graph.add("TestbedConditioning", seed=1, tokens=8, width=family.text_width)[0]
    latent = graph.add("TestbedLatent", shape="1 16 1 128 128")

    def planned(model):
        output = workflows.add_sampler(graph, "StagehandSampler", model, text, text, latent, 20, 1.0)
        return plan(graph, output, machine=described("one-24gb"))

    patched, alone = planned(model[0]), planned(loader[0])
    assert [each["kind"] for each in patched["stages"]] == ["vae_encode", "sample"]
    assert "untraced_patch" not in codes(patched["warnings"])
    sampling = stage(patched, "sample")
    assert sampling["estimate"] == "traced" and sampling["streamed_mb"] == pytest.approx(2161, abs=3)
    assert sampling["seconds"] > stage(alone, "sample")["seconds"]


def flux(settings, patch_settings, slicing="auto"):
    job = Job("flux", settings)
    states = torch.linspace(-1, 1, 729 * 1152).view(1, 1, 729, 1152).expand(1, 27, -1, -1)
    output = type("Output", (), {"all_hidden_states": states, "penultimate_hidden_states": states[:, -2]})
    patch = add_auxiliary(job.graph, PATCH, "uso.safetensors", patch_settings)
    seen = call(job.graph, job.empty_latent(), lambda _: output)
    graph, sampler = job.patched("USOStyleReference", model_patch=patch, clip_vision_output=seen).latent()
    if job.staged_nodes:
        graph.prompt[sampler.id]["inputs"]["slicing"] = slicing
    return graph, sampler


@pytest.mark.mainly("gpu")
def test_a_model_patch_gives_stocks_bits_resident_and_from_disk(comfy):
    shapes = models.in_dtype(auxiliary_models.uso_projector(), torch.float16)
    write_safetensors(comfy.scratch("model_patches", "uso.safetensors"), shapes)
    expected = comfy.digest(*flux(STOCK, STOCK))
    assert comfy.digest(*flux(RESIDENT, RESIDENT)) == comfy.digest(*flux(RESIDENT, DISK)) == expected
    assert stage(report(comfy), "sample")["estimate"] == "traced"
    assert comfy.digest(*Job("flux", RESIDENT).latent()) != expected
    assert comfy.digest(*flux(RESIDENT, DISK, "always")) == comfy.digest(*flux(RESIDENT, RESIDENT, "always"))


@pytest.mark.cpu_only
def test_a_t2i_adapter_is_loaded_as_in_stock_and_the_plan_says_so(comfy):
    shapes = models.in_dtype(auxiliary_models.t2i_adapter(), torch.float16)
    write_safetensors(comfy.scratch("controlnet", SECOND), shapes)
    graph = Graph()
    loaded = add_auxiliary(graph, CONTROL, SECOND, DISK)
    assert type(comfy.run(graph, loaded)).__name__ == "T2IAdapter"
    planned = plan(*sd15(None, None, [SECOND]))
    assert [each["managed"] for each in planned["components"] if each["role"] == "controlnet"] == [False]
    assert any("is a T2I adapter" in each["message"] for each in planned["warnings"])


@pytest.mark.cpu_only
def test_a_controlnet_at_the_main_loader_is_sent_to_its_own(comfy):
    graph = Graph()
    with pytest.raises(Refused, match="Connect it to Stagehand's loader for its kind"):
        comfy.run(graph, add_loader(graph, [models.SD15_CONTROL])[0])

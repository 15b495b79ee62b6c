"""Casts take no fresh memory and no more of a table than is looked up, and change no bit."""

import pytest
import torch

from comfyui_stagehand.placement.caches import Caches
from comfyui_stagehand.placement.comfyui.build import adoption
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.units import MIB
from jobs import DISK, RAM, RESIDENT, STOCK, Job, add_loader, bytes_read, held_bytes, staged_models, vram
from plans import described, plan, stage
from testbed import architectures, models
from testbed.graphs import Graph
from testbed.random_weights import write_sparse


@pytest.mark.cpu_only
@pytest.mark.parametrize("settings", [DISK, RESIDENT], ids=["disk", "resident"])
@pytest.mark.parametrize("manual_cast", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_linear_layers_compute_from_one_buffer(comfy, monkeypatch, settings, manual_cast, lora):
    monkeypatch.setattr("comfy.cli_args.args.bf16_unet", manual_cast)
    expected = comfy.digest(*Job("wan", STOCK).with_lora(lora).latent())
    seen, linear = [], torch.nn.functional.linear

    def spy(x, weight, bias=None):
        if type(x) is torch.Tensor and (running := [each for each in staged_models() if each.running]):
            memory = running[0]._binder._cast_buffer._memory
            seen.append(0 <= weight.data_ptr() - memory.data_ptr() < len(memory))
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", spy)
    assert comfy.digest(*Job("wan", settings).with_lora(lora).latent()) == expected
    assert seen and (all(seen) or lora)  # ComfyUI's merge makes a tensor of its own


@pytest.mark.cpu_only
def test_the_buffer_is_planned_and_goes_with_the_run(comfy):
    def sizes():
        found = staged_models(models.WAN)[0].plan
        beside = held_bytes(models.WAN)["cpu"] - found.weight_bytes[torch.device("cpu")]
        seen.append((beside, found.cast_buffer_bytes))

    seen = []
    comfy.run(*Job("wan", RESIDENT).each_step(sizes).latent())
    held, planned = seen[-1]
    assert held == planned >= 2 * MIB  # the text embedding's first layer, in float32
    assert staged_models(models.WAN)[0]._binder.buffer_bytes(torch.device("cpu")) == 0


@pytest.mark.parametrize(
    ("settings", "is_small", "is_widened"),
    [
        (None, True, True),
        (None, False, False),
        (RESIDENT, True, False),
        (vram("auto auto auto cuda", "auto bfloat16 auto auto"), True, False),
    ],
    ids=["automatic", "large", "placed", "with_a_dtype"],
)
def test_only_a_small_automatic_model_on_the_cpu_is_held_and_planned_as_it_computes(
    comfy, cards, models_dir, monkeypatch, settings, is_small, is_widened
):
    monkeypatch.setattr("comfy.cli_args.args.fp32_unet", True)
    size_bytes = models.model_path(models_dir, models.WAN).stat().st_size
    if not is_small:
        monkeypatch.setattr(adoption, "MAX_WIDENED_BYTES", size_bytes)
        monkeypatch.setattr(SESSION, "caches", Caches())  # which have a twin from the usual limit
    expected = comfy.digest(*Job("wan", STOCK).latent())
    assert comfy.digest(*Job("wan", settings).latent()) == expected
    held_mib = sum(held_bytes(models.WAN).values()) / MIB
    assert held_mib == pytest.approx(size_bytes / MIB * (2 if is_widened and not cards else 1), rel=0.02)
    parts = stage(plan(*Job("wan", settings).latent()), "sample")["parts_mb"]
    (planned,) = parts[cards.cards[0].uuid if cards else "cpu"]["weights"].values()
    assert planned == pytest.approx(held_mib, abs=0.11)


def encode(file, settings):
    graph = Graph()
    if settings == STOCK:
        clip = graph.add("CLIPLoader", clip_name=file, type="stable_diffusion")[0]
    else:
        clip = add_loader(graph, [file], settings)[1]
    return graph, graph.add("CLIPTextEncode", clip=clip, text="a red fox, a red fox")


def test_only_a_prompts_rows_of_the_table_are_read(comfy, models_dir):
    expected = comfy.reference(*encode(models.CLIP_L, STOCK))
    assert comfy.digest(*encode(models.CLIP_L, DISK)) == expected
    table_bytes = 49408 * 768 * 2
    assert bytes_read() < models.model_path(models_dir, models.CLIP_L).stat().st_size - 0.99 * table_bytes
    assert comfy.digest(*encode(models.CLIP_L, RAM)) == expected


@pytest.mark.mainly("gpu")
def test_rows_of_an_fp8_table_are_stocks(comfy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("comfy.cli_args.args.fp8_e4m3fn_text_enc", True)
        expected = comfy.digest(*encode(models.CLIP_L, STOCK))
        for settings in (DISK, RAM, RESIDENT):
            assert comfy.digest(*encode(models.CLIP_L, settings)) == expected


@pytest.mark.cpu_only
def test_umt5s_table_is_planned_by_rows_but_whole_for_a_stock_loader(comfy):
    shapes = models.in_dtype(architectures.t5("umt5_config_xxl"), torch.float8_e4m3fn)
    path = comfy.scratch("text_encoders", "umt5.safetensors")
    write_sparse(path, shapes, {"spiece_model": models.small_tokenizer()})
    machine, cast_mib = described("one-24gb"), 256384 * 4096 * 4 / MIB

    def working_mib(settings):
        graph = Graph()
        stock = settings == STOCK and graph.add("CLIPLoader", clip_name=path.name, type="wan")
        clip = stock[0] if stock else add_loader(graph, [path.name], settings, clip_type="wan")[1]
        found = plan(graph, graph.add("CLIPTextEncode", clip=clip, text="a fox"), machine=machine)
        return stage(found, "encode")["parts_mb"][machine["gpus"][0]["uuid"]]["working"]

    assert working_mib(DISK) < cast_mib / 5 and working_mib(STOCK) > cast_mib

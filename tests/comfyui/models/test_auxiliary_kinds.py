"""Upscalers, CLIP vision and the like from their Stagehand loaders, beside ComfyUI's."""

import json

import nodes
import pytest
import safetensors.torch
import torch

from comfyui_stagehand.placement.comfyui.models.kinds import AUXILIARY_KINDS
from comfyui_stagehand.placement.planning.wording import picture_text
from harness import Refused, call
from jobs import DISK, RESIDENT, STOCK, add_auxiliary, bytes_read, held_bytes
from plans import described, plan, report, stage
from real_machine import RealMachine
from testbed import auxiliary_models, models
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors, write_sparse
from testbed.workflows import vram

FILE = "model.safetensors"
UPSCALER, VISION = "StagehandUpscaleModelLoader", "StagehandCLIPVisionLoader"
SMALL = {"num_feat": 8, "num_conv": 2, "upscale": 2}


def write(comfy, loader, shapes, writer=write_safetensors, dtype=torch.float16, **options):
    path = comfy.scratch(AUXILIARY_KINDS[loader].stock_loader.folder, FILE)
    writer(path, models.in_dtype(shapes, dtype), **options)
    return path


def picture(graph, width=24, height=16):
    ramp = torch.linspace(0, 1, width * height * 3).view(1, height, width, 3)
    blank = graph.add("EmptyImage", width=width, height=height, batch_size=1, color=0)
    return call(graph, blank, lambda _: ramp)


def upscaled(graph, model, **size):
    return graph.add("ImageUpscaleWithModel", upscale_model=model, image=picture(graph, **size))


def seen(graph, model):
    return graph.add("CLIPVisionEncode", clip_vision=model, image=picture(graph), crop="center")


def styled(graph, model):
    states = type("Output", (), {"last_hidden_state": torch.linspace(-1, 1, 5 * 1024).view(1, 5, 1024)})
    text = graph.add("TestbedConditioning", seed=1, tokens=4, width=768)
    return graph.add(
        "StyleModelApply", conditioning=text, style_model=model, strength=1.0, strength_type="multiply",
        clip_vision_output=call(graph, text, lambda _: states),
    )  # fmt: skip


def heard(graph, model):
    sound = {"waveform": torch.linspace(0, 300, 4000).sin().view(1, 1, -1), "sample_rate": 8000}
    audio = call(graph, graph.add("TestbedLatent", shape="1 4 2 2"), lambda _: sound)
    return graph.add("AudioEncoderEncode", audio_encoder=model, audio=audio)


def resampled(graph, model):
    latent = call(graph, graph.add("TestbedLatent", shape="1 32 2 4 4"), lambda each: each)
    return graph.add(
        "HunyuanVideo15LatentUpscaleWithModel", model=model, samples=latent, width=96, height=96,
        upscale_method="bilinear", crop="disabled",
    )  # fmt: skip


def measured(graph, model):
    return graph.add(
        "MoGeInference", moge_model=model, image=picture(graph), resolution_level=0, fov_x_degrees=60.0,
        batch_size=1, force_projection=True, apply_mask=False,
    )  # fmt: skip


def cut_out(graph, model):
    quick = call(graph, model, lambda each: setattr(each, "image_size", 128) or each)
    return graph.add("RemoveBackground", bg_removal_model=quick, image=picture(graph))


CASES = {
    "compact": (UPSCALER, lambda: auxiliary_models.upscaler(**SMALL), upscaled, "upscale"),
    # It rewrites its own weights in each call.
    "span": (
        UPSCALER,
        lambda: auxiliary_models.upscaler("SPAN", num_in_ch=3, num_out_ch=3, feature_channels=8),
        upscaled,
        "upscale",
    ),
    "vision": (VISION, auxiliary_models.clip_vision, seen, "vision"),
    "style": ("StagehandStyleModelLoader", auxiliary_models.style_adapter, styled, "style"),
    "audio": ("StagehandAudioEncoderLoader", auxiliary_models.wav2vec2, heard, "audio_encode"),
    "latent": ("StagehandLatentUpscaleModelLoader", auxiliary_models.hunyuan_upsampler, resampled, "upscale"),
    "geometry": ("StagehandMoGeModelLoader", auxiliary_models.moge, measured, "vision"),
    "background": ("StagehandBackgroundRemovalLoader", auxiliary_models.birefnet, cut_out, "vision"),
}


def job(loader, settings, use, file=FILE):
    graph = Graph()
    output = use(graph, add_auxiliary(graph, loader, file, settings))
    return graph, call(graph, output, lambda each: vars(each) if hasattr(each, "image_embeds") else each)


# The virtual cards lack torchvision's kernels, and the largest take long.
MARKS = {"background": pytest.mark.cpu_only, "vision": pytest.mark.mainly("gpu")}


@pytest.mark.parametrize("case", [pytest.param(each, marks=MARKS.get(each, ())) for each in CASES])
def test_each_kind_gives_stocks_bits_resident_and_from_disk(comfy, cards, case):
    loader, shapes, use, kind = CASES[case]
    if AUXILIARY_KINDS[loader].stock_loader.node not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip(f"this ComfyUI has no {AUXILIARY_KINDS[loader].noun}")
    size_bytes = write(comfy, loader, shapes()).stat().st_size
    expected = comfy.digest(*job(loader, STOCK, use))
    # Stock leaves a style model on the CPU, whose bits are not a real card's.
    resident, disk = (
        (vram("cpu cpu cpu cpu"), vram("disk disk disk cpu"))
        if isinstance(cards, RealMachine) and case == "style"
        else (RESIDENT, DISK)
    )
    assert comfy.digest(*job(loader, resident, use)) == expected
    assert sum(held_bytes(FILE).values()) > size_bytes / 3
    assert stage(report(comfy), kind)["estimate"] == "traced"
    assert comfy.digest(*job(loader, disk, use)) == expected
    assert sum(held_bytes(FILE).values()) < size_bytes / 10 or case in ("compact", "span")
    if case == "compact":
        write(comfy, loader, shapes(), seed=1)
        assert comfy.digest(*job(loader, DISK, use)) != expected


def test_a_picture_of_several_tiles_reads_the_model_once_and_a_release_empties_it(comfy):
    path = write(comfy, UPSCALER, auxiliary_models.upscaler(**SMALL))
    use = lambda graph, model: upscaled(graph, model, width=1100)  # noqa: E731
    expected, (graph, output) = comfy.digest(*job(UPSCALER, STOCK, use)), job(UPSCALER, None, use)
    assert comfy.digest(graph, output) == expected
    assert 0 < bytes_read(FILE) < path.stat().st_size and held_bytes(FILE)
    comfy.run(graph, graph.add("StagehandRelease", value=output))
    assert held_bytes(FILE) == {}


@pytest.mark.parametrize("tables", [["params_ema"], ["params", "params_ema"]])
def test_an_upscaler_is_read_as_its_trainer_saves_it(comfy, tables):
    weights = safetensors.torch.load_file(write(comfy, UPSCALER, auxiliary_models.upscaler(**SMALL)))
    others = {name: each + 1 for name, each in weights.items()}
    saved = {name: weights if name == "params_ema" else others for name in tables}
    torch.save(saved, comfy.scratch("upscale_models", "4x.pth"))
    expected = comfy.digest(*job(UPSCALER, STOCK, upscaled, "4x.pth"))
    assert comfy.digest(*job(UPSCALER, DISK, upscaled, "4x.pth")) == expected


def test_an_upscaler_computes_on_the_card_that_it_is_given(comfy, machine):
    write(comfy, UPSCALER, auxiliary_models.upscaler(**SMALL))
    expected = comfy.digest(*job(UPSCALER, STOCK, upscaled))
    assert comfy.digest(*job(UPSCALER, vram("second second second second"), upscaled)) == expected
    assert held_bytes(FILE).keys() == {"cuda:1"}


@pytest.mark.cpu_only
@pytest.mark.parametrize("settings", [STOCK, None])
def test_sizes_are_followed_through_them_and_their_passes_are_traced_and_timed(comfy, settings):
    write(comfy, UPSCALER, auxiliary_models.upscaler("ESRGAN", num_blocks=3), write_sparse)
    write(comfy, VISION, auxiliary_models.clip_vision(), write_sparse)
    graph, folders = Graph(), {UPSCALER: "upscale_models", VISION: "clip_vision"}
    upscaler, vision = (add_auxiliary(graph, each, FILE, settings, folder=folders[each]) for each in folders)
    image = graph.add("EmptyImage", width=1000, height=600, batch_size=1, color=0)
    image = graph.add("ImageUpscaleWithModel", upscale_model=upscaler, image=image)
    output = graph.add("CLIPVisionEncode", clip_vision=vision, image=image, crop="center")
    planned = plan(graph, output, machine=described("one-24gb"))
    assert planned["verdict"] == "fits" and planned["seconds"] > 0
    assert {each["managed"] for each in planned["components"]} == {settings is None}
    upscaling = stage(planned, "upscale")
    assert upscaling["title"] == f"Upscaling to {picture_text(1, 2400, 4000)}"
    assert upscaling["estimate"] == stage(planned, "vision")["estimate"] == "traced"
    # Its last layers hold two tensors of 64 channels, at four times a tile's side.
    (working_mb,) = (each["working"] for name, each in upscaling["parts_mb"].items() if name != "cpu")
    assert 2048 <= working_mb < 3300


@pytest.mark.mainly("cpu")
def test_a_checkpoints_clip_vision_model_is_loaded_as_the_checkpoint_loader_does(comfy):
    pytest.importorskip("comfy.ldm.hunyuan3d.model")
    from comfy.ldm.hunyuan3d.model import Hunyuan3Dv2

    from testbed.architectures import eager_operations, shapes_of

    sizes = {"context_in_dim": 8, "hidden_size": 64, "depth": 1, "depth_single_blocks": 1}
    diffusion = shapes_of(lambda: Hunyuan3Dv2(**sizes, operations=eager_operations()))
    shapes = {f"model.{name}": shape for name, shape in diffusion.items()}
    vision = auxiliary_models.clip_vision().items()
    shapes |= {f"conditioner.main_image_encoder.model.{name}": shape for name, shape in vision}
    write_safetensors(comfy.scratch("checkpoints", FILE), models.in_dtype(shapes, torch.float16))
    graph = Graph()
    stock = seen(graph, graph.add("ImageOnlyCheckpointLoader", ckpt_name=FILE)[1])
    expected = comfy.digest(graph, call(graph, stock, vars))
    assert comfy.digest(*job(VISION, DISK, seen)) == expected


def test_the_latent_upsampler_of_ltx_gives_stocks_bits(comfy):
    if "LTXVLatentUpsampler" not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip("this ComfyUI has no LTX-2")
    loader, metadata = CASES["latent"][0], {"config": json.dumps(auxiliary_models.LTX_UPSAMPLER)}
    write(comfy, loader, auxiliary_models.ltx_upsampler(), metadata=metadata)
    statistics = type("Statistics", (), dict.fromkeys(("normalize", "un_normalize"), staticmethod(abs)))
    vae = type("Vae", (), {"first_stage_model": type("Model", (), {"per_channel_statistics": statistics})})

    def use(graph, model):
        latent = graph.add("TestbedLatent", shape="1 128 2 4 4")
        return graph.add(
            "LTXVLatentUpsampler", samples=latent, upscale_model=model, vae=call(graph, latent, lambda _: vae)
        )

    expected = comfy.digest(*job(loader, STOCK, use))
    assert {comfy.digest(*job(loader, each, use)) for each in (RESIDENT, DISK)} == {expected}


@pytest.mark.cpu_only
@pytest.mark.parametrize("loader", AUXILIARY_KINDS)
def test_a_file_of_another_kind_is_refused_by_name_at_the_queue(comfy, loader):
    graph, kind = Graph(), AUXILIARY_KINDS[loader]
    is_known = kind.stock_loader.node in nodes.NODE_CLASS_MAPPINGS
    with pytest.raises(Refused) as refusal:
        comfy.run(graph, add_auxiliary(graph, loader, models.WAN_VAE))
    expected = f"{models.WAN_VAE} is no {kind.noun} that" if is_known else "Update it"
    assert expected in refusal.value.message
    assert not is_known or f"Choose one from {kind.stock_loader.folder}" in refusal.value.message


@pytest.mark.cpu_only
def test_a_controlnet_of_the_same_name_does_not_take_a_workflows_file(comfy):
    comfy.scratch("controlnet", models.WAN_VAE).touch()
    graph = Graph()
    (config,) = comfy.run(graph, graph.add("StagehandModelConfig", file=models.WAN_VAE))
    assert config.folder == "vae"

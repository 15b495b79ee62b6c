"""Which file gives which output, with only headers read."""

import shutil
from pathlib import Path

import comfy.sd
import comfy.supported_models
import pytest
import safetensors.torch
import sentencepiece
import torch
from huggingface_hub import hf_hub_download

from comfyui_stagehand.placement.comfyui.build.detection import clip_type_for
from comfyui_stagehand.placement.comfyui.models.patcher import StagedPatcher
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.units import KIB
from harness import call
from jobs import DISK, RAM, STOCK, Job, add_config, add_loader, bytes_read, held_bytes, staged_models, vram
from testbed import models
from testbed.graphs import Graph


def test_the_dynamic_vram_switch_reaches_the_loader(comfy, request):
    graph = Graph()
    model = comfy.run(graph, add_loader(graph, [models.WAN])).model.diffusion_model
    # Only the layers that dynamic VRAM builds have this attribute.
    assert hasattr(model.head.head, "comfy_need_lazy_init_bias") == request.config.option.dynamic_vram


def titles(*outputs):
    return [getattr(output, "patcher", output).residency.title for output in outputs]


def test_the_loader_reads_only_headers(comfy, cards):
    graph = Graph()
    loaders = [
        add_loader(graph, files, vram("cuda cuda cuda cuda")) for files in ([models.SD15], [models.FLUX])
    ]
    assert [type(model) for model in comfy.run(graph, *loaders)] == [StagedPatcher] * 2
    assert len(staged_models()) == 4 and held_bytes() == {}
    assert bytes_read() < KIB


@pytest.mark.cpu_only
def test_a_separate_file_replaces_that_part_of_a_checkpoint(comfy):
    graph = Graph()
    loader = add_loader(graph, [models.FLUX_VAE, add_config(graph, models.SD15, label="base")])
    whole = f"base ({models.SD15})"
    assert titles(*comfy.run(graph, loader[0], loader[1], loader[2])) == [whole, whole, models.FLUX_VAE]


@pytest.mark.mainly("cpu")
def test_a_checkpoints_parts_can_wait_in_different_places(comfy):
    job = Job("sd15", STOCK, staged_nodes=True)
    settings = {"diffusion": RAM, "text_encoder": DISK, "vae": DISK}
    parts = [
        add_config(job.graph, models.SD15, each, part=part, label=part) for part, each in settings.items()
    ]
    chained = job.graph.add("StagehandMergeModelConfigs", model_config_8=parts[0], model_config_3=parts[1])
    loader = add_loader(job.graph, [chained, parts[2]])
    job.model, job.clip, job.vae = loader[0], loader[1], loader[2]
    assert comfy.reference(*Job("sd15", STOCK).picture()) == comfy.digest(*job.picture())
    assert held_bytes() == held_bytes("diffusion") != {}


def test_fp8_computation_on_a_checkpoint(comfy, machine, models_dir):
    machine.cards[0].capability = (8, 9)
    shutil.copy(
        models.model_path(models_dir, models.SD15), comfy.scratch("diffusion_models", "unet.safetensors")
    )
    stock, staged = Job("sd15", STOCK), Job("sd15", STOCK)
    stock.model = stock.graph.add("UNETLoader", unet_name="unet.safetensors", weight_dtype="fp8_e4m3fn_fast")[
        0
    ]
    staged.model = staged.load({**DISK, "computation_dtype": "float8_e4m3fn"})[0]
    assert comfy.digest(*staged.latent()) == comfy.digest(*stock.latent())


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("Über sub/模型 1.SAFETENSORS", {}),
        ("Über sub\\模型 1.SAFETENSORS", {}),
        ("diffusion_models/Über sub/模型 1.SAFETENSORS", {}),
        ("Über sub/模型 1.SAFETENSORS", {"folder": "diffusion_models"}),
    ],
)
def test_names_as_people_and_scripts_write_them(comfy, name, inputs):
    models.write_wan(comfy.scratch("diffusion_models", "Über sub/模型 1.SAFETENSORS"), 128, 256, 1)
    graph = Graph()
    assert titles(comfy.run(graph, add_loader(graph, [add_config(graph, name, **inputs)]))) == [name]


@pytest.mark.cpu_only
def test_the_list_has_the_stock_loaders_names(comfy):
    assert {models.SD15, models.FLUX, models.CLIP_L, models.WAN_VAE} <= set(SESSION.folders.file_names())
    assert models.WAN_LORA not in SESSION.folders.file_names()


@pytest.mark.cpu_only
def test_the_role_comes_from_the_header_and_not_the_folder(comfy):
    models.write_wan_vae(comfy.scratch("diffusion_models", "misplaced.safetensors"))
    graph = Graph()
    assert comfy.run(graph, add_loader(graph, ["misplaced.safetensors"])[2]).latent_channels == 16


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("family", "clip_type"),
    [
        ("SD15", "STABLE_DIFFUSION"),
        ("SDXL", "STABLE_DIFFUSION"),
        ("SD3", "SD3"),
        ("Stable_Cascade_B", "STABLE_CASCADE"),
        ("FluxSchnell", "FLUX"),
        ("Chroma", "CHROMA"),
        ("GenmoMochi", "MOCHI"),
        ("WAN21_Vace", "WAN"),
        ("WAN22_T2V", "WAN"),
        ("HunyuanVideoI2V", "HUNYUAN_VIDEO"),
        ("HunyuanVideo15", "HUNYUAN_VIDEO_15"),
        ("HunyuanImage21", "HUNYUAN_IMAGE"),
        ("QwenImage", "QWEN_IMAGE"),
        ("ZImage", "LUMINA2"),
        ("ACEStep", "ACE"),
    ],
)
def test_auto_clip_type_follows_the_diffusion_model(family, clip_type):
    model_config = object.__new__(getattr(comfy.supported_models, family))
    assert clip_type_for("auto", [], model_config) is comfy.sd.CLIPType[clip_type]


@pytest.mark.cpu_only
def test_a_text_encoder_with_its_tokenizer_inside(comfy):
    pieces = Path(hf_hub_download("google-t5/t5-base", "spiece.model")).read_bytes()
    tensors = {
        "spiece_model": torch.frombuffer(bytearray(pieces), dtype=torch.uint8),
        "encoder.block.23.layer.1.DenseReluDense.wi_1.weight": torch.zeros(
            10240, 4096, dtype=torch.float8_e4m3fn
        ),
    }
    safetensors.torch.save_file(tensors, comfy.scratch("text_encoders", "umt5.safetensors"))
    graph = Graph()
    tokens = comfy.run(graph, add_loader(graph, ["umt5.safetensors"])[1]).tokenize("a red fox")
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode("a red fox")
    assert [token for token, _ in tokens["umt5xxl"][0][: len(expected)]] == expected
    assert bytes_read() < 2 * len(pieces)


@pytest.mark.mainly("cpu")
def test_a_file_replaced_between_runs_is_loaded_anew(comfy):
    path = comfy.scratch("diffusion_models", "changing.safetensors")
    for seed, twin in ((3, models.WAN), (4, models.WAN_B)):
        models.write_wan(path, 128, 256, 2, seed)
        found = comfy.digest(*Job("wan", RAM, path.name).latent())
        assert found == comfy.digest(*Job("wan", STOCK, twin).latent())
        comfy.run(*Job("wan", RAM, path.name).latent())  # leaves the Loader's output in the cache


@pytest.mark.cpu_only
def test_the_negative_is_encoded_only_while_it_is_connected(comfy):
    graph, passes = Graph(), []

    def count(clip):
        clip.cond_stage_model.clip_l.register_forward_hook(lambda *_: passes.append(1))
        return clip

    clip = call(graph, add_loader(graph, [models.CLIP_L], RAM)[1], count)
    encoded = graph.add("StagehandTextEncode", clip=clip, positive="a fox", negative="a hen")
    positive = comfy.run(graph, encoded[0])
    assert len(passes) == 1
    again, negative = comfy.run(graph, encoded[0], encoded[1])
    assert torch.equal(again[0][0], positive[0][0]) and not torch.equal(negative[0][0], positive[0][0])

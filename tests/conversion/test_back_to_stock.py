"""From workflows that were made with Stagehand's nodes to stock. test_templates.py has converted ones."""

import pytest

from comfyui_stagehand.placement.comfyui.analysis.install import this_install
from comfyui_stagehand.placement.conversion import api_graph
from jobs import DISK, STOCK, Job, add_config, add_loader, vram
from testbed import models
from testbed.graphs import Graph

pytestmark = pytest.mark.cpu_only


def restored(graph):
    result = Graph()
    result.prompt, *remarks = api_graph.restore(graph.prompt, this_install())
    return result, *({each.node_id: each.reason for each in found} for found in remarks)


def of_class(graph, class_type):
    return [node["inputs"] for node in graph.prompt.values() if node["class_type"] == class_type]


def ours(graph):
    return [
        node["class_type"] for node in graph.prompt.values() if node["class_type"].startswith("Stagehand")
    ]


@pytest.mark.parametrize("family", ["sd15", "wan"])
def test_a_staged_workflow_gives_the_same_picture_without_the_pack(comfy, family):
    job = Job(family, DISK, limit={"ram_gb": 8}, policy={}).with_lora()
    released = job.graph.add("StagehandRelease", value=job.sample())
    picture = job.graph.add("StagehandVAEDecode", samples=released, vae=job.vae)
    stock, skipped, notes = restored(job.graph)
    assert (ours(stock), skipped, notes) == ([], {}, {})
    assert comfy.digest(stock, picture) == comfy.reference(*Job(family, STOCK).with_lora().picture()[::2])


def test_the_parts_of_one_checkpoint_get_one_loader(comfy):
    graph = Graph()
    parts = ("diffusion", "text_encoder", "vae")
    loaders = [add_loader(graph, [add_config(graph, models.SD15, part=part)]) for part in parts]
    user = graph.add("SomePacksNode", **{part: loaders[index][index] for index, part in enumerate(parts)})
    stock, _, _ = restored(graph)
    assert of_class(stock, "CheckpointLoaderSimple") == [{"ckpt_name": models.SD15}]
    assert list(stock.prompt[user.id]["inputs"].values()) == [loaders[0][index] for index in range(3)]


def test_an_automatic_clip_type_is_spelt_out(comfy):
    graph = Graph()
    loader = add_loader(graph, [models.WAN, models.CLIP_L])
    graph.add("SomePacksNode", clip=loader[1])
    assert of_class(restored(graph)[0], "CLIPLoader") == [{"clip_name": models.CLIP_L, "type": "wan"}]


@pytest.mark.parametrize(
    ("dtypes", "weight_dtype", "is_noted"),
    [
        ("float8_e5m2 auto", "fp8_e5m2", False),
        ("float8_e4m3fn float8_e4m3fn", "fp8_e4m3fn_fast", False),
        ("bfloat16 auto", "default", True),
    ],
)
def test_a_dtype_is_kept_or_its_loss_is_told(comfy, dtypes, weight_dtype, is_noted):
    graph = Graph()
    settings = vram("cpu cpu cuda cuda") | dict(
        zip(("onload_dtype", "computation_dtype"), dtypes.split(), strict=True)
    )
    add_loader(graph, [models.WAN], settings)
    stock, _, notes = restored(graph)
    assert of_class(stock, "UNETLoader") == [{"unet_name": models.WAN, "weight_dtype": weight_dtype}]
    assert ["picture can change" in each for each in notes.values()] == [True] * is_noted


def test_changed_tiles_give_the_tiled_node(comfy):
    graph = Graph()
    graph.add("StagehandVAEDecode", samples=["8", 0], vae=["9", 0], overlap=32)
    (inputs,) = of_class(restored(graph)[0], "VAEDecodeTiled")
    assert (inputs["tile_size"], inputs["overlap"], inputs["vae"]) == (512, 32, ["9", 0])


def test_a_file_that_was_changed_after_conversion_decides_the_loader(comfy):
    graph = Graph()
    graph.add("UNETLoader", unet_name=models.WAN, weight_dtype="default")
    graph.prompt, _ = api_graph.convert(graph.prompt, this_install())
    of_class(graph, "StagehandModelConfig")[0]["file"] = "packed.gguf"
    stock, _, notes = restored(graph)
    assert of_class(stock, "UnetLoaderGGUF") == [{"unet_name": "packed.gguf"}]
    assert "ComfyUI-GGUF" in notes["1"]


@pytest.mark.parametrize(
    ("files", "output", "words"),
    [
        (["absent.safetensors"], 0, "Set folder"),
        ([models.WAN], 2, "has no file for"),
        ([models.WAN, models.WAN_B], 0, "several files"),
    ],
)
def test_a_loader_that_stock_has_no_form_for_stays_with_its_settings(comfy, files, output, words):
    graph = Graph()
    loader = add_loader(graph, files, DISK)
    graph.add("SomePacksNode", value=loader[output])
    stock, skipped, _ = restored(graph)
    assert stock.prompt == graph.prompt and words in skipped[loader.id]


def test_loops_end(comfy):
    graph = Graph()
    graph.add("StagehandRelease", value=["2", 0])
    graph.add("StagehandRelease", value=["1", 0])
    graph.add("StagehandMergeModelConfigs", model_config_1=["3", 0])
    loader = graph.add("StagehandLoader", model_configs=["3", 0], clip_type="auto")
    user = graph.add("SomePacksNode", value=["1", 0])
    stock, skipped, _ = restored(graph)
    assert stock.prompt[user.id]["inputs"] == {} and list(skipped) == [loader.id]

"""From stock nodes to Stagehand's. test_templates.py has the official workflows."""

import copy

import nodes
import pytest
import safetensors.torch

from comfyui_stagehand.placement.comfyui.analysis.install import this_install
from comfyui_stagehand.placement.conversion import api_graph, editor_graph, editor_restoring
from comfyui_stagehand.placement.errors import StagehandError
from comfyui_stagehand.placement.stock_loaders import STOCK_LOADERS
from jobs import STOCK, Job
from plans import plan
from testbed import architectures, gguf_files, models
from testbed.graphs import Graph

CPU_ONLY = pytest.mark.cpu_only


def converted(graph):
    result = Graph()
    result.prompt, skipped = api_graph.convert(graph.prompt, this_install())
    return result, {each.node_id: each.reason for each in skipped}


def classes(graph):
    return [node["class_type"] for node in graph.prompt.values()]


def inputs_of(graph, class_type):
    return [node["inputs"] for node in graph.prompt.values() if node["class_type"] == class_type]


@pytest.mark.parametrize(
    ("family", "weight_dtype"),
    [("sd15", "default"), ("wan", "default"), ("wan", "fp8_e5m2"), ("wan", "fp8_e4m3fn_fast")],
)
def test_a_converted_graph_gives_the_stock_picture(comfy, family, weight_dtype):
    graph, _, picture = Job(family, STOCK, weight_dtype=weight_dtype).with_lora().picture()
    staged, skipped = converted(graph)
    stock = {
        name for name in classes(staged) if not name.startswith(("Stagehand", "Empty", "Testbed", "Lora"))
    }
    assert (stock, skipped) == (set(), {})
    assert comfy.digest(staged, picture) == comfy.reference(graph, picture)
    assert converted(staged)[0].prompt == staged.prompt


def test_fast_fp8_is_kept_on_a_card_that_has_it(comfy, card):
    card.capability = (8, 9)
    graph, latent = Job("wan", STOCK, weight_dtype="fp8_e4m3fn_fast").latent()
    staged, _ = converted(graph)
    assert inputs_of(staged, "StagehandVRAMConfig")[0]["computation_dtype"] == "float8_e4m3fn"
    assert comfy.digest(staged, latent) == comfy.digest(graph, latent)


@CPU_ONLY
def test_the_other_staged_nodes_keep_their_results(comfy):
    job = Job("wan", STOCK)
    add, (positive, negative) = job.graph.add, job.conditioning()
    tiles = {"vae": job.vae, "tile_size": 64, "overlap": 32, "temporal_size": 8, "temporal_overlap": 4}
    pixels = add("EmptyImage", width=96, height=96, batch_size=1, color=0x4080C0)
    first = add(
        "KSamplerAdvanced", model=job.model, positive=positive, negative=negative, add_noise="enable",
        latent_image=add("VAEEncodeTiled", pixels=pixels, **tiles), noise_seed=3, steps=3, cfg=2.0,
        sampler_name="euler", scheduler="simple", start_at_step=1, end_at_step=2,
        return_with_leftover_noise="enable",
    )  # fmt: skip
    second = add(
        "SamplerCustomAdvanced", noise=add("RandomNoise", noise_seed=4), latent_image=first,
        guider=add("BasicGuider", model=job.model, conditioning=positive),
        sampler=add("KSamplerSelect", sampler_name="euler"),
        sigmas=add("BasicScheduler", model=job.model, scheduler="simple", steps=1, denoise=0.5),
    )  # fmt: skip
    last = add("VAEEncode", pixels=add("VAEDecodeTiled", samples=second[1], **tiles), vae=job.vae)
    staged, _ = converted(job.graph)
    assert not [name for name in classes(staged) if name.startswith(("VAE", "KSamplerAdv", "SamplerCustom"))]
    assert comfy.digest(staged, last) == comfy.reference(job.graph, last)


@CPU_ONLY
def test_one_choice_changes_a_converted_checkpoint(comfy):
    graph = Graph()
    name = graph.add("SomePacksName")
    loader = graph.add("CheckpointLoaderSimple", ckpt_name=name)
    users = graph.add("SomePacksSampler", model=loader[0], vae=loader[2])
    before = copy.deepcopy(graph.prompt)
    staged, skipped = converted(graph)
    assert graph.prompt == before and not skipped
    found = [(each["file"], each["part"]) for each in inputs_of(staged, "StagehandModelConfig")]
    assert found == [(name[0], "all")]
    assert list(staged.prompt[users.id]["inputs"].values()) == [loader[0], loader[2]]


@CPU_ONLY
def test_a_hidden_folder_keeps_no_listed_file_from_loading(comfy):
    job = Job("wan", STOCK)
    graph, _, picture = job.picture()
    staged, _ = converted(graph)
    config = next(each for each in inputs_of(staged, "StagehandModelConfig") if each["folder"] == "vae")
    config |= {"folder": "checkpoints", "part": "vae"}  # as release 1 converted a checkpoint's VAE
    assert comfy.digest(staged, picture) == comfy.reference(graph, picture)


@CPU_ONLY
@pytest.mark.parametrize("loader", ["CLIPLoader", "DualCLIPLoader"])
def test_every_stock_clip_type_becomes_one_that_the_loader_lists(comfy, loader):
    declared = nodes.NODE_CLASS_MAPPINGS[loader].INPUT_TYPES()["required"]
    listed = nodes.NODE_CLASS_MAPPINGS["StagehandLoader"].INPUT_TYPES()["required"]["clip_type"][1]["options"]
    for kind in declared["type"][0]:
        graph = Graph()
        graph.add(loader, **{**dict.fromkeys(declared, models.CLIP_L), "type": kind}, device="cpu")
        staged, _ = converted(graph)
        assert inputs_of(staged, "StagehandLoader")[0]["clip_type"] in listed
        devices = [each["computation_device"] for each in inputs_of(staged, "StagehandVRAMConfig")]
        assert devices == ["cpu"] * (len(declared) - 1)


@CPU_ONLY
@pytest.mark.parametrize(
    ("class_type", "inputs", "user", "words"),
    [
        ("UNETLoader", {"unet_name": "a.sft", "weight_dtype": ["9", 0]}, "Other", "set from elsewhere"),
        ("UNETLoader", {"unet_name": "a.sft", "weight_dtype": "int3"}, "Other", "nothing like"),
        ("UNETLoader", {"unet_name": "a.sft"}, "TrainLoraNode", "trains a model"),
        ("DiffusionModelLoaderKJ", {"model_name": "a.sft", "sage_attention": "auto"}, "Other", "Manage node"),
        ("DiffusionModelLoaderKJ", {"model_name": "a", "patch_cublaslinear": True}, "Other", "no input for"),
        ("UnetLoaderGGUFAdvanced", {"unet_name": "a.gguf", "patch_dtype": "target"}, "Other", "no input for"),
        ("GLIGENLoader", {"gligen_name": "a.sft"}, "Other", "no loader for this kind"),
        ("VAELoader", {"vae_name": "pixel_space"}, "Other", "is no file"),
        ("UnetLoaderGGUFDisTorch", {"unet_name": "a.gguf"}, "Other", "No rule"),
        ("SamplerCustom", {}, "Other", "no staged form"),
    ],
)
def test_what_cannot_be_converted_stays_with_a_reason(comfy, class_type, inputs, user, words):
    graph = Graph()
    node = graph.add(class_type, **inputs)
    graph.add(user, value=node)
    staged, skipped = converted(graph)
    assert staged.prompt == graph.prompt and list(skipped) == [node.id] and words in skipped[node.id]


@CPU_ONLY
def test_an_input_that_a_newer_comfyui_adds_is_never_dropped(comfy, monkeypatch):
    class Newer(nodes.VAELoader):
        @classmethod
        def INPUT_TYPES(cls):
            return {**super().INPUT_TYPES(), "optional": {"device": (["default", "cpu"], {})}}

    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "VAELoader", Newer)
    graph = Graph()
    graph.add("VAELoader", vae_name="a.sft", device="default")
    changed = graph.add("VAELoader", vae_name="a.sft", device="cpu")
    assert converted(graph)[1] == {changed.id: "VAELoader: Stagehand's node has no input for its device."}


def editor_node(node_id, class_type, values, **more):
    return {"id": node_id, "type": class_type, "pos": [0, 400 * node_id], "widgets_values": values, **more}


PACK_LOADERS = {
    "UnetLoaderGGUF": ({"unet_name": "a.gguf"}, "diffusion_models"),
    "UnetLoaderGGUFAdvanced": (
        {
            "unet_name": "a.gguf", "dequant_dtype": "default", "patch_dtype": "default",
            "patch_on_device": True,
        },
        "diffusion_models",
    ),
    "CLIPLoaderGGUF": ({"clip_name": "a.gguf", "type": "wan"}, "text_encoders"),
    "DualCLIPLoaderGGUF": ({"clip_name1": "a.gguf", "clip_name2": "b.sft", "type": "flux"}, "text_encoders"),
    "TripleCLIPLoaderGGUF": ({f"clip_name{n}": f"{n}.gguf" for n in (1, 2, 3)}, "text_encoders"),
    "QuadrupleCLIPLoaderGGUF": ({f"clip_name{n}": f"{n}.gguf" for n in (1, 2, 3, 4)}, "text_encoders"),
    "DiffusionModelLoaderKJ": (
        {
            "model_name": "a.sft", "weight_dtype": "fp8_e4m3fn", "compute_dtype": "bf16",
            "patch_cublaslinear": False, "sage_attention": "disabled", "enable_fp16_accumulation": False,
        },
        "diffusion_models",
    ),
}  # fmt: skip
LOADERS = PACK_LOADERS | {each.node: ({each.input: "a.sft"}, each.folder) for each in STOCK_LOADERS.values()}


@CPU_ONLY
@pytest.mark.parametrize("class_type", LOADERS)
def test_each_loader_converts_alike_in_both_formats_though_its_pack_is_absent(comfy, class_type):
    inputs, folder = LOADERS[class_type]
    if class_type not in {*PACK_LOADERS, *nodes.NODE_CLASS_MAPPINGS}:
        pytest.skip(f"this ComfyUI has no {class_type}")
    graph, files = Graph(), [each for each in inputs.values() if "." in str(each)]
    graph.add(class_type, **inputs)
    staged, skipped = converted(graph)
    assert not skipped and all(name.startswith("Stagehand") for name in classes(staged))
    configs = [[each["file"], each["folder"]] for each in inputs_of(staged, "StagehandModelConfig")]
    assert configs == [[file, folder] for file in files]
    assert "type" not in inputs or inputs_of(staged, "StagehandLoader")[0]["clip_type"] == inputs["type"]

    drawn, skipped = editor_graph.convert(
        {"nodes": [editor_node(1, class_type, list(inputs.values()))], "links": []}, this_install()
    )
    assert not skipped and sorted(node["type"] for node in drawn["nodes"]) == sorted(classes(staged))
    saved = {
        name: [n["widgets_values"] for n in drawn["nodes"] if n["type"] == name] for name in classes(staged)
    }
    assert [each[:2] for each in saved["StagehandModelConfig"]] == configs
    if class_type == "DiffusionModelLoaderKJ":
        assert saved["StagehandVRAMConfig"] == [["auto", "float8_e4m3fn"] * 3 + ["auto", "bfloat16"]]


@CPU_ONLY
def test_a_gguf_loaders_model_is_counted_and_gives_the_picture_of_its_dequantised_weights(comfy):
    shapes, path = architectures.wan(128, 256, 2), comfy.scratch("diffusion_models", "packed.gguf")
    gguf_files.write_gguf(path, "wan", shapes, "Q8_0")
    safetensors.torch.save_file(gguf_files.dequantised(path, shapes), path.with_suffix(".safetensors"))
    job = Job("wan", STOCK, "packed.safetensors")
    graph, latent = job.with_lora().latent()
    expected = comfy.digest(graph, latent)
    graph.prompt["1"] = {"class_type": "UnetLoaderGGUF", "inputs": {"unet_name": path.name}}
    staged, skipped = converted(graph)
    component = plan(staged, latent)["components"][0]
    assert not skipped and component["managed"]
    assert component["weights_mb"] == pytest.approx(path.stat().st_size / 2**20, rel=0.1)
    assert comfy.digest(staged, latent) == expected


@CPU_ONLY
def test_a_checkpoints_clip_vision_output_gets_a_loader_of_its_own(comfy):
    graph = Graph()
    loader = graph.add("ImageOnlyCheckpointLoader", ckpt_name="svd.safetensors")
    user = graph.add("SomePacksSampler", model=loader[0], clip_vision=loader[1])
    staged, skipped = converted(graph)
    vision = staged.prompt[staged.prompt[user.id]["inputs"]["clip_vision"][0]]
    config = staged.prompt[vision["inputs"]["model_config"][0]]["inputs"]
    assert (vision["class_type"], skipped) == ("StagehandCLIPVisionLoader", {})
    assert (config["file"], config["folder"]) == ("svd.safetensors", "checkpoints")
    assert classes(staged).count("StagehandModelConfig") == 1


@CPU_ONLY
def test_what_names_a_widget_follows_it(comfy):
    promoted = {"proxyWidgets": [["1", "ckpt_name"], ["-1", "width"], ["2", "text"], ["6", "weight_dtype"]]}
    links = [{"id": slot + 1, "origin_id": 1, "origin_slot": slot, "target_id": -20} for slot in (0, 2)]
    nodes = [
        editor_node(1, "CheckpointLoaderSimple", ["a.sft"]),
        editor_node(2, "CLIPTextEncode", ["a fox"]),
        editor_node(6, "UNETLoader", ["b.sft", "default"]),
    ]
    subgraphs = [
        {"id": "inner", "nodes": nodes, "links": links},
        {"id": "outer", "nodes": [editor_node(3, "inner", [], properties=promoted)]},
    ]
    workflow = {
        "nodes": [
            editor_node(4, "outer", [], properties={"proxyWidgets": [["3", "2: text"]]}),
            editor_node(5, "CLIPTextEncode", ["a hen"], title="Subject"),
            editor_node(7, "SaveImage", ["%CheckpointLoaderSimple.ckpt_name%/%Subject.text%_%date:yy%"]),
        ],
        "definitions": {"subgraphs": subgraphs},
        "extra": {"linearData": {"inputs": [["5", "text"]]}},
    }
    result, skipped = editor_graph.convert(workflow, this_install())
    inner, outer = result["definitions"]["subgraphs"]
    (config,) = (str(each["id"]) for each in inner["nodes"] if each["type"] == "StagehandModelConfig")
    assert outer["nodes"][0]["properties"]["proxyWidgets"] == [
        *([config, "file"], ["-1", "width"], ["2", "positive"], ["6", "weight_dtype"])
    ]
    assert result["nodes"][0]["properties"]["proxyWidgets"] == [["3", "2: positive"]]
    assert result["nodes"][2]["widgets_values"] == [
        "%CheckpointLoaderSimple.file%/%Subject.positive%_%date:yy%"
    ]
    assert result["extra"]["linearData"]["inputs"] == [["5", "positive"]]
    assert [each.node_id for each in skipped] == ["4:3:6"]

    back, skipped, notes = editor_restoring.restore(result, this_install())
    assert back["definitions"]["subgraphs"][1]["nodes"][0]["properties"] == promoted
    for key in ("properties", "widgets_values"):
        assert back["nodes"][0].get(key) == workflow["nodes"][0].get(key)
    assert back["nodes"][1]["widgets_values"] == workflow["nodes"][2]["widgets_values"]
    assert (back["extra"], skipped, notes) == (workflow["extra"], [], [])


@CPU_ONLY
@pytest.mark.parametrize("workflow", [[], {"nodes": [7]}, {"nodes": [{}]}, {"nodes": [], "links": [3]}])
def test_a_damaged_workflow_gets_a_clear_error(comfy, workflow):
    with pytest.raises(StagehandError, match="editor"):
        editor_graph.convert(workflow, this_install())
    with pytest.raises(StagehandError, match="editor"):
        editor_restoring.restore(workflow, this_install())

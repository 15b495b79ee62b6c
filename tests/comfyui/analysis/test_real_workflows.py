"""Context windows, and the nodes of other packs. Those here have the packs' sockets and no code."""

import folder_paths
import nodes
import pytest
import torch

from comfyui_stagehand.placement.comfyui.analysis.other_packs import table
from harness import call
from jobs import DISK, Job, add_config
from plans import codes, described, plan, report, stage
from testbed import architectures, gguf_files, models
from testbed.testbed_nodes import AnyType

BY = "\N{MULTIPLICATION SIGN}"
ANY = AnyType("*")
CARD = described("one-24gb")
CONTEXT = {
    "base_ctx": "RGTHREE_CONTEXT", "model": "MODEL", "clip": "CLIP", "vae": "VAE", "positive": "CONDITIONING",
    "negative": "CONDITIONING", "latent": "LATENT", "images": "IMAGE", "seed": "INT",
}  # fmt: skip
RESIZE = {"image": "IMAGE", "width": "INT", "height": "INT", "keep_proportion": ANY, "divisible_by": "INT"}
SOCKETS = {
    "Context (rgthree)": (CONTEXT, CONTEXT.values()),
    "Context Switch (rgthree)": ({}, CONTEXT.values()),
    "Any Switch (rgthree)": ({}, [ANY]),
    "Power Lora Loader (rgthree)": ({"model": "MODEL", "clip": "CLIP"}, ["MODEL", "CLIP"]),
    "Lora Loader Stack (rgthree)": (
        {"model": "MODEL", "lora_01": ANY, "strength_01": "FLOAT"},
        ["MODEL", "CLIP"],
    ),
    "INTConstant": ({"value": "INT"}, ["INT"]),
    "VRAM_Debug": ({"any_input": ANY, "model_pass": "MODEL"}, [ANY, "IMAGE", "MODEL", "INT", "INT"]),
    "GetImageSizeAndCount": ({"image": "IMAGE"}, ["IMAGE", "INT", "INT", "INT"]),
    "ImageResizeKJ": (RESIZE, ["IMAGE", "INT", "INT"]),
    "ImageResizeKJv2": (RESIZE, ["IMAGE", "INT", "INT", "MASK"]),
    "UnetLoaderGGUF": ({"unet_name": ANY}, ["MODEL"]),
    "SomePipe": ({"model": "MODEL", "vae": "VAE"}, ["MODEL", "VAE", "LATENT", "IMAGE"]),
    "SomeLoader": ({"file": "STRING", "latent": "LATENT"}, ["LATENT"]),
    "SomeSwitch": ({"pick": "INT", "latent": "LATENT"}, ["LATENT"]),
}


@pytest.fixture(autouse=True)
def other_packs(monkeypatch):
    ran = []
    for name, (takes, gives) in SOCKETS.items():
        optional = {
            key: (kind, {"lazy": name == "SomeSwitch" and key == "latent"}) for key, kind in takes.items()
        }
        members = {
            "INPUT_TYPES": staticmethod(lambda optional=optional: {"required": {}, "optional": optional}),
            "RETURN_TYPES": tuple(gives),
            "FUNCTION": "work",
            **dict.fromkeys(("__init__", "work", "check_lazy_status"), lambda self, **_: ran.append(self)),
        }
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, name, type("Other", (), members))
    yield
    assert ran == []


def sizes(found):
    return [(each["title"], each["estimate"], each["peak_mb"]) for each in found["stages"]]


@pytest.mark.cpu_only
def test_a_plan_through_bundles_switches_and_constants_is_the_plain_one(comfy):
    job = Job("wan", DISK)
    add, (positive, negative) = job.graph.add, job.conditioning()
    side = add("INTConstant", value=32)
    latent = add("EmptyHunyuanLatentVideo", width=side, height=side, length=5, batch_size=1)
    base = add(
        "Context (rgthree)", model=job.model, vae=job.vae, latent=job.empty_latent(), positive=positive
    )
    both = add("Context (rgthree)", base_ctx=base[0], latent=latent, negative=negative)
    context = add("Context Switch (rgthree)", ctx_02=both[0], ctx_03=base[0])
    job.model = add("VRAM_Debug", model_pass=add("Any Switch (rgthree)", any_02=context[1]))[2]
    job.vae = context[3]
    found = plan(*job.picture(conditioning=(context[4], context[5]), latent=context[6]), machine=CARD)
    assert found["warnings"] == [] and sizes(found) == sizes(plan(*Job("wan", DISK).picture(), machine=CARD))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("node", "width", "height", "mode", "expected"),
    [
        ("ImageResizeKJv2", 130, 70, "crop", (128, 64)),
        ("ImageResizeKJv2", 0, 64, "stretch", (288, 64)),
        ("ImageResizeKJv2", 128, 128, "resize", (128, 80)),
        ("ImageResizeKJv2", 0, 96, "resize", (144, 96)),
        ("ImageResizeKJv2", 128, 128, "pad", (128, 128)),
        ("ImageResizeKJv2", 128, 128, "total_pixels", (144, 96)),
        ("ImageResizeKJ", 128, 128, True, (128, 80)),
        ("ImageResizeKJ", 128, 128, False, (128, 128)),
    ],
)
def test_a_resize_gives_its_size(comfy, node, width, height, mode, expected):
    job = Job("wan", DISK)
    add = job.graph.add
    image = add("EmptyImage", width=300, height=200, batch_size=5, color=0)
    resized = add(node, image=image, width=width, height=height, keep_proportion=mode, divisible_by=16)
    length = add("GetImageSizeAndCount", image=resized[0])[3]
    latent = add("EmptyHunyuanLatentVideo", width=resized[1], height=resized[2], length=length, batch_size=1)
    assert (
        stage(plan(*job.latent(latent=latent)), "sample")["title"]
        == f"Sampling {expected[0]}{BY}{expected[1]}{BY}5"
    )


@pytest.mark.cpu_only
def test_the_loras_of_a_stack_are_counted_and_one_that_is_not_found_is_named(comfy):
    def row(name, on=True):
        return {"on": on, "lora": name, "strength": 1}

    job = Job("wan", DISK).patched("Lora Loader Stack (rgthree)", lora_01=models.WAN_LORA, strength_01=1.0)
    job.patched("Power Lora Loader (rgthree)")
    inputs = job.graph.prompt[job.model[0]]["inputs"]
    inputs |= {
        "lora_1": row(models.WAN_LORA),
        "lora_2": row(models.FLUX_LORA),
        "lora_3": row("off", on=False),
    }
    graph, latent = job.latent()
    found = plan(graph, latent, machine=CARD)
    loras = [each["title"] for each in found["components"] if each["role"] == "lora"]
    assert loras == [models.WAN_LORA, models.WAN_LORA, models.FLUX_LORA] and found["verdict"] == "fits"
    assert len(stage(found, "sample")["components"]) == 4

    inputs["lora_3"] = row("gone.safetensors")
    found = plan(graph, latent, machine=CARD)
    assert (found["verdict"], codes(found["warnings"])) == ("unknown", ["uncounted_model"])


@pytest.mark.cpu_only
def test_a_gguf_loaders_model_counts_as_packed(comfy, monkeypatch):
    path = comfy.scratch("diffusion_models", "packed.gguf")
    gguf_files.write_gguf(path, "wan", architectures.wan(256, 512, 2), "Q8_0")
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "unet_gguf", ([str(path.parent)], {".gguf"}))
    job = Job("wan", DISK)
    job.model = job.graph.add("UnetLoaderGGUF", unet_name=path.name)[0]
    found = plan(*job.latent(), machine=CARD)
    (component,) = found["components"]
    assert component["weights_mb"] == pytest.approx(path.stat().st_size / 2**20, rel=0.2)
    assert not component["managed"] and stage(found, "sample")["estimate"] == "traced"


@pytest.mark.cpu_only
def test_an_unknown_node_that_passes_a_model_on_is_no_stage_and_is_named(comfy):
    job = Job("wan", DISK).patched("SomePipe", vae=None)
    pipe = job.graph.prompt[job.model[0]]
    pipe["inputs"]["vae"], pipe["_meta"] = list(job.vae), {"title": "My pipe"}
    found = plan(*job.latent(), machine=CARD)
    (warning,) = found["warnings"]
    assert [each["estimate"] for each in found["stages"]] == ["traced"]
    assert warning["code"] == "untraced_patch" and f"My pipe (node {job.model[0]})" in warning["message"]


@pytest.mark.cpu_only
def test_a_model_that_an_unknown_node_loads_keeps_the_plan_from_fitting(comfy):
    job = Job("wan", DISK)
    found = plan(job.graph, job.graph.add("SomeLoader", latent=job.sample(), file="sam.pth"), machine=CARD)
    assert (stage(found, "sample")["verdict"], found["verdict"]) == ("fits", "unknown")
    assert "loads sam.pth" in found["warnings"][0]["message"]


@pytest.mark.cpu_only
def test_another_packs_switch_is_not_asked_and_its_branch_is_still_planned(comfy):
    job = Job("wan", DISK)
    assert len(plan(job.graph, job.graph.add("SomeSwitch", pick=1, latent=job.sample()))["stages"]) == 1


@pytest.mark.cpu_only
def test_an_unknown_node_has_the_sizes_of_its_last_run_while_its_inputs_are_the_same(comfy):
    job = Job("wan", None)
    empty = job.empty_latent()
    wider = call(job.graph, empty, lambda latent: {"samples": torch.zeros(1, 16, 2, 4, 8)})
    graph, sampler, frames = job.picture(latent=wider)
    assert plan(graph, frames)["verdict"] == "unknown"
    comfy.run(graph, frames)

    graph.prompt[sampler.id]["inputs"]["steps"] = 7
    found = plan(graph, frames)
    assert stage(found, "decode")["title"] == f"Decoding 64{BY}32{BY}5"
    assert (found["verdict"], codes(found["warnings"])) == ("fits", ["last_run_size"])
    tiny = plan(graph, frames, machine=described("one-24gb", total_mb=0.01, free_mb=0.01))
    assert (tiny["valid"], tiny["verdict"]) == (True, "unlikely")  # a guess refuses nothing

    graph.prompt[empty.id]["inputs"]["length"] = 9
    assert plan(graph, frames)["verdict"] == "unknown"


def windowed(length, window=None):
    job = Job("wan", None)
    if window:
        given = nodes.NODE_CLASS_MAPPINGS["WanContextWindowsManual"].INPUT_TYPES()["required"]
        defaults = {name: spec[1].get("default") for name, spec in given.items() if name != "model"}
        own = {"context_length": window, "context_overlap": 4, "context_schedule": "standard_static"}
        job.patched("WanContextWindowsManual", **{**defaults, **own, "fuse_method": "pyramid"})
    return job.latent(
        latent=job.graph.add("EmptyHunyuanLatentVideo", width=128, height=128, length=length, batch_size=1),
        steps=1,
    )


@pytest.mark.cpu_only
def test_context_windows_are_planned_as_one_window_and_timed_as_all(comfy):
    machine = described("one-24gb", name="GTX 1650")
    one, windows, whole = (
        stage(plan(*windowed(*each), machine=machine), "sample") for each in ([33], [321, 33], [321])
    )
    working = [each["parts_mb"][machine["gpus"][0]["uuid"]]["working"] for each in (one, windows, whole)]
    latent_mb = 16 * 81 * 16 * 16 * 4 / 2**20
    assert working[0] < working[1] <= working[0] + 10 * latent_mb < working[2] / 2
    assert windows["title"] == whole["title"] and windows["seconds"] > 5 * one["seconds"]


def test_a_run_in_context_windows_takes_what_is_planned(comfy, card):
    comfy.run(*windowed(65, 9))
    found = stage(report(comfy), "sample")
    (uuid,) = found["planned_mb"].keys() - {"cpu"}
    planned = stage(plan(*windowed(65, 9)), "sample")["parts_mb"][uuid]
    tensors_mb = planned["working"] + sum(planned["weights"].values())
    # The plan has ten whole latents around the model, for any sampler. Euler's one step holds about half.
    latent_mb = 16 * 17 * 16 * 16 * 4 / 2**20
    assert tensors_mb - 6 * latent_mb <= found["measured_mb"][uuid] <= tensors_mb
    assert found["planned_mb"][uuid] == pytest.approx(tensors_mb + planned["allowance"], abs=2)


@pytest.mark.cpu_only
def test_padding_for_outpainting_gives_its_size_whatever_the_feathering(comfy):
    job = Job("wan", DISK)
    image = job.graph.add("EmptyImage", width=4096, height=4096, batch_size=1, color=0)
    padded = job.graph.add(
        "ImagePadForOutpaint", image=image, left=64, top=0, right=64, bottom=32, feathering=40
    )
    found = plan(job.graph, job.graph.add("StagehandVAEEncode", pixels=padded[0], vae=job.vae), machine=CARD)
    assert stage(found, "vae_encode")["title"] == f"Encoding 4224{BY}4128"


def stitched(direction, match):
    return "ImageStitch", {
        "direction": direction,
        "match_image_size": match,
        "spacing_width": 7,
        "spacing_color": "red",
    }


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        *(stitched(direction, match) for direction in ("right", "up") for match in (True, False)),
        ("Canny", {"low_threshold": 0.4, "high_threshold": 0.8}),
        ("ImageBlur", {"blur_radius": 2, "sigma": 1.0}),
        ("LTXVPreprocess", {"img_compression": 0}),
    ],
)
def test_a_filter_or_a_stitch_has_the_size_that_it_gives(comfy, node, inputs):
    job = Job("wan", DISK)
    first, second = (
        job.graph.add("EmptyImage", width=w, height=h, batch_size=1, color=0) for w, h in ((64, 48), (32, 96))
    )
    images = {"image1": first, "image2": second} if node == "ImageStitch" else {"image": first}
    result = job.graph.add(node, **images, **inputs)
    planned = plan(job.graph, job.graph.add("StagehandVAEEncode", pixels=result, vae=job.vae))
    _, height, width, _ = comfy.run(job.graph, result).shape
    assert stage(planned, "vae_encode")["title"] == f"Encoding {width // 8 * 8}{BY}{height // 8 * 8}"


@pytest.mark.cpu_only
def test_a_diamond_of_merges_holds_each_config_once(comfy):
    job = Job("wan", DISK)
    merged = add_config(job.graph, models.WAN, DISK)
    for _ in range(60):
        merged = job.graph.add("StagehandMergeModelConfigs", model_config_1=merged, model_config_2=merged)
    job.model = job.graph.add("StagehandLoader", model_configs=merged, clip_type="auto")[0]
    assert [each["title"] for each in plan(*job.latent())["components"]] == [models.WAN]


@pytest.mark.cpu_only
def test_every_row_of_the_table_is_in_the_docs(pytestconfig):
    docs = (pytestconfig.rootpath.parent / "docs" / "other-packs.md").read_text(encoding="utf-8")
    assert [name for name in table() if name.removesuffix(" (rgthree)") not in docs] == []

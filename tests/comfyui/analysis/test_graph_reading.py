"""From a graph to stages and components, with sizes followed along its links."""

import random

import folder_paths
import nodes
import pytest
import torch
from PIL import Image

from comfyui_stagehand.placement.comfyui.analysis.analyzer import analyze
from comfyui_stagehand.placement.units import MIB
from harness import call
from jobs import DISK, RAM, STOCK, Job, add_loader, held_bytes, vram
from plans import codes, described, plan, report, stage
from testbed import models
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors

pytestmark = pytest.mark.cpu_only

BY = "\N{MULTIPLICATION SIGN}"


def decoded_size(job, latent):
    found = plan(job.graph, job.graph.add("StagehandVAEDecode", samples=latent, vae=job.vae))
    assert "unknown_size" not in codes(found["warnings"]), found["warnings"]
    return stage(found, "decode")["title"].removeprefix("Decoding ").replace(BY, "x")


def needs(node_type):
    if node_type not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip(f"this ComfyUI has no {node_type}")


def test_a_staged_graph_has_its_stages_and_components(comfy):
    found = plan(*Job("sd15", vram("disk cpu cuda cuda")).picture())
    assert (found["valid"], found["status"], found["summary"]) == (True, "ready", {"staged": True})
    assert [(each["kind"], each["components"], each["estimate"]) for each in found["stages"]] == [
        ("encode", ["4:text_encoder"], "traced"),
        ("sample", ["4:diffusion"], "traced"),
        ("decode", ["4:vae"], "traced"),
    ]
    for component in found["components"]:
        assert component["managed"] and component["device"] == "cpu" and component["reason"]
        assert component["stages"]["offload"] == {"device": "disk", "dtype": "float16"}
        assert component["stages"]["computation"] == {"device": "cpu", "dtype": "float32"}


@pytest.mark.parametrize(
    ("file", "dtype"),
    [(models.WAN, "auto"), (models.WAN, "float8_e4m3fn"), (models.WAN_FP8_SCALED, "float32")],
)
def test_weight_bytes_are_those_that_a_run_holds(comfy, file, dtype):
    graph, latent = Job("wan", vram("cpu cpu cpu cpu", f"{dtype} auto auto auto"), file).latent()
    graph.add("SaveLatent", samples=latent, filename_prefix="unused")
    (component,) = analyze(graph.prompt).plan.components
    del graph.prompt[str(len(graph.prompt))]
    comfy.run(graph, latent)
    assert component.footprint.weight_bytes == held_bytes()["cpu"]


def test_stock_loaders_and_samplers_are_read_and_overlap(comfy):
    found = plan(*Job("flux", STOCK).picture(), machine=described("one-24gb"))
    assert found["summary"] == {"staged": False} and codes(found["warnings"]) == ["loader_overlap"] * 3
    assert [each["kind"] for each in found["stages"]] == ["encode", "encode", "sample", "decode"]
    assert {each["estimate"] for each in found["stages"]} == {"traced"}
    weights = {each["id"]: each["weights_mb"] for each in found["components"] if not each["managed"]}
    assert weights == pytest.approx({"1:diffusion": 731, "2:text_encoder": 236, "3:vae": 160}, abs=1)
    assert stage(found, "decode")["parts_mb"]["cpu"]["weights"] == weights


def write_upscaler(path):
    """Real-ESRGAN's compact network, for three times the size."""
    shapes = {"body.0": (64, 3, 3, 3), "body.2": (64, 64, 3, 3), "body.4": (27, 64, 3, 3)}
    layout = {f"{name}.weight": shape for name, shape in shapes.items()}
    layout |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    layout |= {"body.1.weight": (64,), "body.3.weight": (64,)}
    write_safetensors(path, models.in_dtype(layout, torch.float32))


def test_loras_controlnets_vision_models_and_upscalers_are_counted(comfy, models_dir):
    write_upscaler(upscaler := comfy.scratch("upscale_models", "x3.safetensors"))
    positions = {"vision_model.embeddings.position_embedding.weight": ((257, 1280), torch.float32)}
    write_safetensors(vision := comfy.scratch("clip_vision", "vision.safetensors"), positions)
    job = Job("sd15", DISK).with_lora()
    add = job.graph.add
    image = add("EmptyImage", width=64, height=48, batch_size=1, color=0)
    seen = add(
        "CLIPVisionEncode",
        clip_vision=add("CLIPVisionLoader", clip_name=vision.name),
        image=image,
        crop="none",
    )
    positive, negative = job.conditioning()
    positive = add(
        "unCLIPConditioning", conditioning=positive, clip_vision_output=seen, strength=1, noise_augmentation=0
    )
    control = add("ControlNetLoader", control_net_name=models.SD15_CONTROL)
    positive = add("ControlNetApply", conditioning=positive, control_net=control, image=image, strength=1)
    picture = job.picture(conditioning=(positive, negative))[-1]
    larger = add(
        "ImageUpscaleWithModel",
        upscale_model=add("UpscaleModelLoader", model_name=upscaler.name),
        image=picture,
    )

    found = plan(job.graph, larger)
    files = {"upscaler": upscaler, "clip_vision": vision}
    files |= {"lora": models.model_path(models_dir, models.SD15_LORA)}
    files |= {"controlnet": models.model_path(models_dir, models.SD15_CONTROL)}
    counted = {each["role"]: each["weights_mb"] for each in found["components"] if not each["managed"]}
    assert counted == pytest.approx(
        {role: path.stat().st_size / MIB for role, path in files.items()}, abs=0.1
    )
    assert [name.split(":")[1] for name in stage(found, "sample")["components"]] == [
        "diffusion",
        "controlnet",
        "lora",
    ]
    assert stage(found, "upscale")["title"] == f"Upscaling to 96{BY}96"
    assert [stage(found, kind)["estimate"] for kind in ("vision", "upscale")] == ["unknown", "traced"]


def test_sizes_pass_through_primitives_and_latent_upscales(comfy):
    job = Job("sd15", DISK)
    add = job.graph.add
    latent = add("EmptyLatentImage", width=add("PrimitiveInt", value=64), height=32, batch_size=1)
    larger = add("LatentUpscaleBy", samples=job.sample(latent=latent), upscale_method="bislerp", scale_by=1.5)
    assert decoded_size(job, job.sample(latent=larger)) == "96x48"


def test_sizes_pass_through_maths(comfy):
    needs("ComfyMathExpression")
    job = Job("wan", DISK)
    seconds = job.graph.add("PrimitiveInt", value=2)
    frames = job.graph.add("ComfyMathExpression", expression="a * 4 + 1", **{"values.a": seconds})
    latent = job.graph.add("EmptyHunyuanLatentVideo", width=32, height=32, length=frames[1], batch_size=1)
    assert decoded_size(job, job.sample(latent=latent)) == "32x32x9"


@pytest.fixture
def photo(comfy):
    """Stored as 96 by 64, and turned upright by its EXIF data."""
    exif = Image.Exif()
    exif[0x0112] = 6
    folder = comfy.base_dir / "input"
    folder.mkdir(exist_ok=True)
    Image.new("RGB", (96, 64)).save(folder / "photo.jpg", exif=exif)
    return "photo.jpg"


def test_sizes_come_from_an_input_picture_and_match_the_run(comfy, photo):
    job = Job("wan", DISK)
    add = job.graph.add
    image = add("ImageScaleBy", image=add("LoadImage", image=photo), upscale_method="lanczos", scale_by=0.5)
    size = add("GetImageSize", image=image)
    positive, negative = job.conditioning()
    video = add(
        "WanImageToVideo", positive=positive, negative=negative, vae=job.vae, start_image=image,
        width=size[0], height=size[1], length=9, batch_size=1,
    )  # fmt: skip
    graph, _, frames = job.picture(conditioning=(video[0], video[1]), latent=video[2])
    found = plan(graph, frames)
    assert [each["kind"] for each in found["stages"]] == ["vae_encode", "sample", "decode"]
    assert stage(found, "decode")["title"] == f"Decoding 32{BY}48{BY}9"
    assert comfy.run(graph, frames).shape == (9, 48, 32, 3)


def test_a_picture_outside_the_input_folder_is_not_opened(comfy, photo):
    outside = comfy.base_dir / "secret.jpg"
    Image.new("RGB", (80, 80)).save(outside)
    assert folder_paths.get_input_directory() == str(comfy.base_dir / "input")
    for name in ("../secret.jpg", str(outside)):
        job = Job("wan", DISK)
        encoded = job.graph.add(
            "StagehandVAEEncode", pixels=job.graph.add("LoadImage", image=name), vae=job.vae
        )
        assert stage(plan(job.graph, encoded), "vae_encode")["estimate"] == "unknown"


@pytest.mark.parametrize("switch", ["LazySwitchKJ", "ComfySwitchNode"])
def test_a_branch_that_is_not_selected_never_blocks(comfy, switch):
    needs(switch)

    def choosing(choice):
        job = Job("wan", DISK)
        add = job.graph.add
        too_large = add_loader(job.graph, [models.WAN_MEDIUM], RAM, {"ram_gb": 0.1})
        condition = add("PrimitiveBoolean", value=choice is True)
        if choice == "during the run":
            condition = call(job.graph, condition, bool)
        job.model = add(switch, switch=condition, on_false=job.model, on_true=too_large)[0]
        return job.latent()

    assert codes(plan(*choosing(True))["blockers"]) == ["host_ram"]
    assert [each["title"] for each in plan(*choosing(False))["components"]] == [models.WAN]
    assert comfy.digest(*choosing(False)) == comfy.digest(*choosing("during the run"))


def test_a_missing_file_behind_a_switch_that_is_off_does_not_block(comfy):
    job = Job("wan", DISK)
    absent = add_loader(job.graph, ["absent.safetensors"])
    job.model = job.graph.add("LazySwitchKJ", switch=False, on_false=job.model, on_true=absent)[0]
    assert comfy.digest(*job.latent()) == comfy.reference(*Job("wan", STOCK).latent())


def test_what_cannot_be_known_is_planned_when_its_stage_starts(comfy):
    job = Job("wan", DISK)
    picture = job.picture(latent=call(job.graph, job.empty_latent(), dict))
    found = plan(*picture)
    assert found["valid"] and codes(found["warnings"]).count("unknown_size") == 2
    assert [each["estimate"] for each in found["stages"]] == ["unknown", "unknown"]
    comfy.run(*picture)
    assert [each["estimate"] for each in report(comfy)["stages"]] == ["traced", "traced"]


@pytest.mark.falls_back
def test_a_model_that_cannot_be_traced_gets_comfyuis_formula(comfy, monkeypatch):
    monkeypatch.setattr("comfyui_stagehand.placement.tracing.tracer.MAX_OPERATIONS", 10)
    job = Job("wan", DISK)
    latent = job.graph.add("EmptyHunyuanLatentVideo", width=16, height=208, length=1, batch_size=1)
    picture = job.picture(latent=latent)
    assert [each["estimate"] for each in plan(*picture)["stages"]] == ["formula", "formula"]
    comfy.digest(*picture)


def test_a_release_node_empties_the_plan_too(comfy):
    def held_at_decode(release):
        job = Job("wan", RAM)
        latent = job.graph.add("StagehandRelease", value=job.sample()) if release else job.sample()
        found = plan(job.graph, job.graph.add("StagehandVAEDecode", samples=latent, vae=job.vae))
        return {name.split(":")[1] for name in stage(found, "decode")["parts_mb"]["cpu"]["weights"]}

    assert (held_at_decode(False), held_at_decode(True)) == ({"diffusion", "vae"}, {"vae"})


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_nodes_inputs_and_cards_does_not_matter(comfy, seed):
    rng = random.Random(seed)
    job = Job("wan", rng.choice([None, DISK, vram("second cpu cuda cuda"), STOCK])).with_lora()
    first = job.sample()
    job.model = add_loader(job.graph, [models.WAN_MEDIUM], vram("cpu auto auto second"), {"vram_gb": 0.3})[0]
    for latent in (first, job.sample(latent=first)):
        job.graph.add("PreviewImage", images=job.graph.add("VAEDecode", samples=latent, vae=job.vae))

    def shuffled(table):
        return dict(rng.sample(list(table.items()), len(table)))

    machine, turned, mixed = described("24gb-and-12gb"), described("24gb-and-12gb"), Graph()
    turned["gpus"].reverse()
    mixed.prompt = shuffled(
        {key: {**node, "inputs": shuffled(node["inputs"])} for key, node in job.graph.prompt.items()}
    )
    assert plan(mixed, machine=turned) == plan(job.graph, machine=machine)


def test_analysis_draws_no_random_numbers_and_loads_no_model(comfy):
    import comfy.model_management as management

    job = Job("sd15", vram("cpu cpu cpu cpu", "bfloat16 auto auto auto")).with_lora()
    latent = job.graph.add("EmptyLatentImage", width=40, height=24, batch_size=1)
    state = torch.get_rng_state()
    assert plan(*job.picture(latent=latent))["valid"]
    assert torch.equal(torch.get_rng_state(), state) and management.current_loaded_models == []

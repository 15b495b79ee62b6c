"""Where the weights wait never changes the result: it is stock's, bit for bit."""

import json

import pytest
import safetensors.torch

from jobs import DISK, FAMILIES, PLACEMENTS, RESIDENT, STOCK, Job, add_loader, vram
from testbed import models
from testbed.graphs import Graph

every_placement = pytest.mark.parametrize("settings", PLACEMENTS.values(), ids=PLACEMENTS)


@every_placement
@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_picture_equals_stock(comfy, family, lora, settings):
    expected = comfy.reference(*Job(family, STOCK).with_lora(lora).picture())
    assert comfy.digest(*Job(family, settings).with_lora(lora).picture()) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lora_changes_the_picture(comfy, family):
    base, patched = (comfy.reference(*Job(family, STOCK).with_lora(lora).picture()) for lora in (False, True))
    assert base != patched


def test_the_picture_responds_to_the_weights(comfy):
    one, other = (comfy.digest(*Job("wan", DISK, file).picture()) for file in (models.WAN, models.WAN_B))
    assert one != other


@pytest.fixture(scope="session")
def t5_base():
    import folder_paths
    from huggingface_hub import hf_hub_download

    folder, _, name = (
        hf_hub_download("google-t5/t5-base", "model.safetensors").replace("\\", "/").rpartition("/")
    )
    folder_paths.add_model_folder_path("text_encoders", folder)
    return name


@every_placement
def test_trained_t5_equals_stock(comfy, t5_base, settings):
    text = "Rain on a tin roof, with distant thunder"
    stock, staged = Graph(), Graph()
    clip = stock.add("CLIPLoader", clip_name=t5_base, type="stable_audio")
    expected = comfy.reference(stock, stock.add("CLIPTextEncode", clip=clip, text=text))
    encoded = staged.add(
        "StagehandTextEncode", clip=add_loader(staged, [t5_base], settings)[1], positive=text
    )
    assert comfy.digest(staged, encoded) == expected


@every_placement
@pytest.mark.parametrize(
    ("file", "dtypes", "weight_dtype"),
    [
        (models.WAN_FP8, "auto auto auto auto", "default"),
        (models.WAN_FP8_SCALED, "auto auto auto auto", "default"),
        (models.WAN, "float8_e4m3fn", "fp8_e4m3fn"),
        (models.WAN, "float8_e5m2", "fp8_e5m2"),
    ],
    ids=["fp8_file", "scaled_fp8_file", "to_e4m3fn", "to_e5m2"],
)
@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
@pytest.mark.mainly("gpu")
def test_fp8_and_its_lora_agree_wherever_they_wait(comfy, lora, file, dtypes, weight_dtype, settings):
    if weight_dtype != "default":
        # A stage on disk has the file's dtype, so the fp8 goes on a stage that can hold it.
        settings = {**settings, "offload_device": "cpu", "offload_dtype": dtypes}
    expected = comfy.reference(*Job("wan", STOCK, file, weight_dtype=weight_dtype).with_lora(lora).latent())
    assert comfy.digest(*Job("wan", settings, file).with_lora(lora).latent()) == expected


@every_placement
@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
@pytest.mark.mainly("gpu")
def test_a_mixed_precision_file_agrees_wherever_it_waits(comfy, models_dir, lora, settings):
    scaled = safetensors.torch.load(models.model_path(models_dir, models.WAN_FP8_SCALED).read_bytes())
    del scaled["scaled_fp8"]
    layers = {
        name.removesuffix(".scale_weight"): {"format": "float8_e4m3fn"}
        for name in scaled
        if name.endswith(".scale_weight")
    }
    safetensors.torch.save_file(
        {name.replace("scale_weight", "weight_scale"): tensor for name, tensor in scaled.items()},
        comfy.scratch("diffusion_models", "mixed.safetensors"),
        {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})},
    )
    expected = comfy.reference(*Job("wan", STOCK, "mixed.safetensors").with_lora(lora).latent())
    assert comfy.digest(*Job("wan", settings, "mixed.safetensors").with_lora(lora).latent()) == expected


@every_placement
def test_bfloat16_computation_agrees_wherever_it_waits(comfy, settings, monkeypatch):
    with monkeypatch.context() as flags:
        flags.setattr("comfy.cli_args.args.bf16_unet", True)
        expected = comfy.reference(
            *Job("wan", STOCK).with_lora().patched("ModelComputeDtype", dtype="bf16").latent()
        )
    settings = {**settings, **{name: "bfloat16" for name in settings if name.endswith("dtype")}}
    assert comfy.digest(*Job("wan", settings).with_lora().latent()) == expected


@pytest.mark.cpu_only
def test_the_channels_last_flag_is_followed(comfy, monkeypatch):
    monkeypatch.setattr("comfy.cli_args.args.force_channels_last", True)
    assert comfy.digest(*Job("sd15", STOCK).latent()) == comfy.digest(*Job("sd15", DISK).latent())


def test_fp8_computation_is_stocks_fast_path(comfy, machine):
    machine.cards[0].capability = (8, 9)
    fast, plain = (
        comfy.digest(*Job("wan", STOCK, weight_dtype=name).latent())
        for name in ("fp8_e4m3fn_fast", "fp8_e4m3fn")
    )
    settings = vram("disk disk disk cuda", "disk disk disk float8_e4m3fn")
    assert comfy.digest(*Job("wan", settings).latent()) == fast != plain


@pytest.mark.parametrize("gib", [0.05, 0.15, 0.25])
@pytest.mark.mainly("gpu")
def test_a_partial_budget_changes_nothing(comfy, cards, gib):
    expected = comfy.reference(*Job("wan", STOCK, models.WAN_MEDIUM).latent())
    limit = {"vram_gb": 0.15 + gib, "ram_gb": 0.05} if cards else {"ram_gb": 0.2 + gib}
    assert comfy.digest(*Job("wan", None, models.WAN_MEDIUM, limit).latent()) == expected


@every_placement
@pytest.mark.parametrize("staged_nodes", [True, False], ids=["staged_nodes", "stock_nodes"])
@pytest.mark.mainly("cpu")
def test_a_lora_is_never_applied_twice_or_left_on(comfy, settings, staged_nodes):
    strengths = (0, 1.0, 1.0, 0.5, 0)
    expected = [
        comfy.reference(*Job("wan", STOCK).with_lora(bool(each), each).latent()) for each in strengths
    ]
    # A step hook makes each graph new to the cache, while the Loader's output stays the same object.
    found = [
        comfy.digest(
            *Job("wan", settings, staged_nodes=staged_nodes)
            .with_lora(bool(each), each)
            .each_step(int)
            .latent()
        )
        for each in strengths
    ]
    assert found == expected


@pytest.mark.parametrize("settings", [RESIDENT, DISK], ids=["resident", "disk"])
@pytest.mark.mainly("cpu")
def test_a_sampling_patch_does_not_leak_into_later_runs(comfy, settings):
    plain = comfy.reference(*Job("wan", STOCK).latent())
    shifted = comfy.reference(*Job("wan", STOCK).patched("ModelSamplingSD3", shift=2.0).latent())
    assert (
        comfy.digest(*Job("wan", settings).patched("ModelSamplingSD3", shift=2.0).latent())
        == shifted
        != plain
    )
    assert comfy.digest(*Job("wan", settings).latent()) == plain

"""The eight settings: each combination runs as it says, or is refused before a weight is read."""

import itertools
import random

import comfy.model_management as management
import pytest
import safetensors.torch
import torch

from comfyui_stagehand.placement.config import DEVICE_NAMES, DTYPES, Keyword
from comfyui_stagehand.placement.units import GIB, MIB
from harness import Refused
from jobs import (
    DISK,
    RAM,
    STOCK,
    Job,
    add_config,
    add_loader,
    held_bytes,
    staged_models,
    vram,
)
from testbed import models
from testbed.graphs import Graph
from testbed.workflows import STAGES


def draw(rng, devices):
    return vram(" ".join(rng.choices(devices, k=4)), " ".join(rng.choices(list(DTYPES), k=4)))


def impossible(settings):
    device, dtype = settings["computation_device"], settings["computation_dtype"]
    if dtype == "float8_e4m3fn" and device not in ("disk", "cpu"):  # which newer real cards can do
        return management.cpu_mode() or not management.supports_fp8_compute()
    return device == "disk" or dtype.startswith("float8")


def rearranged(rng, settings, devices):
    """The same dtypes and computation, with the weights waiting elsewhere."""
    moved = dict(settings)
    for stage in STAGES[:3]:
        if settings[f"{stage}_device"] == "disk":
            moved[f"{stage}_dtype"] = "disk"  # which it was in effect
        choices = (
            devices if moved[f"{stage}_dtype"] in ("disk", "auto") else [d for d in devices if d != "disk"]
        )
        moved[f"{stage}_device"] = rng.choice(choices)
    return moved


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.mainly("cpu" if seed % 2 else "gpu")) for seed in range(24)]
)
def test_every_combination_runs_or_is_refused_up_front(comfy, cards, seed):
    rng = random.Random(seed)
    devices = [*DEVICE_NAMES, *(card.uuid for card in cards.cards)] if cards else list(DEVICE_NAMES)
    settings = draw(rng, devices)
    while seed >= 10 and impossible(settings):  # most draws should run
        settings = draw(rng, devices)
    file, lora = (
        rng.choice([models.WAN, models.WAN, models.WAN_FP8, models.WAN_FP8_SCALED]),
        rng.random() < 0.5,
    )

    def run(settings):
        job = Job("wan", settings, file, staged_nodes=rng.random() < 0.7).with_lora(lora)
        return comfy.digest(*job.picture(steps=1))

    if impossible(settings):
        with pytest.raises(Refused, match="computation_d"):
            run(settings)
        assert not staged_models()
    else:
        assert run(settings) == run(rearranged(rng, settings, devices))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.mainly("cpu")
def test_text_encoders_take_any_combination_too(comfy, seed):
    rng = random.Random(100 + seed)
    while impossible(settings := draw(rng, DEVICE_NAMES)):
        pass

    def run(settings):
        graph = Graph()
        clip = add_loader(graph, [models.CLIP_L], settings)[1]
        return comfy.digest(graph, graph.add("StagehandTextEncode", clip=clip, positive="a fox"))

    assert run(settings) == run(rearranged(rng, settings, DEVICE_NAMES))


@pytest.mark.parametrize(
    "holding", list(itertools.permutations(["float16", "bfloat16", "float32"])), ids="-".join
)
@pytest.mark.mainly("cpu")
def test_weights_are_rounded_through_the_dtypes_in_order(comfy, holding, monkeypatch, caplog):
    source = comfy.scratch("diffusion_models", "wide.safetensors")
    models.write_wan(source, 128, 256, 1, dtype=torch.float32)
    weights = safetensors.torch.load(source.read_bytes())
    for dtype in holding:
        weights = {name: weight.to(DTYPES[dtype]) for name, weight in weights.items()}
    rounded = {name: weight.float() for name, weight in weights.items()}
    safetensors.torch.save_file(rounded, comfy.scratch("diffusion_models", "rounded.safetensors"))

    staged = Job("wan", vram("cpu cpu cuda cuda", f"{' '.join(holding)} float32"), "wide.safetensors")
    found = comfy.digest(*staged.latent())
    assert sum(held_bytes("wide").values()) < 0.51 * source.stat().st_size
    assert "rounds the file's float32 values" in caplog.text
    monkeypatch.setattr("comfy.cli_args.args.fp32_unet", True)
    assert found == comfy.digest(*Job("wan", STOCK, "rounded.safetensors").latent())
    assert found != comfy.digest(*Job("wan", STOCK, "wide.safetensors").latent())


@pytest.mark.parametrize("file", [models.WAN, models.WAN_FP8, models.WAN_FP8_SCALED])
@pytest.mark.mainly("cpu")
def test_a_held_weight_never_outgrows_its_file(comfy, models_dir, file):
    comfy.run(*Job("wan", vram("cpu cpu disk cuda", "float32 float32 float32 float32"), file).latent())
    assert 0.9 < held_bytes()["cpu"] / models.model_path(models_dir, file).stat().st_size <= 1


def test_fp8_halves_what_is_held(comfy, models_dir):
    comfy.run(*Job("wan", vram("cpu cpu disk cuda", "float8_e4m3fn auto auto auto")).latent())
    assert 0.45 < held_bytes()["cpu"] / models.model_path(models_dir, models.WAN).stat().st_size < 0.55


@pytest.mark.parametrize(
    ("devices", "limit", "during", "afterwards"),
    [
        # Shares of the model on (card 0, card 1, RAM).
        ("cuda cuda cuda cuda", None, (1, 0, 0), (1, 0, 0)),
        ("cpu cpu cuda cuda", None, (1, 0, 1), (0, 0, 1)),
        ("disk cpu cuda cuda", None, (1, 0, 0), (0, 0, 0)),
        ("cpu cpu disk cuda", None, (0, 0, 1), (0, 0, 1)),
        ("cpu disk disk cuda", None, (0, 0, 0), (0, 0, 1)),
        ("disk disk disk cuda", None, (0, 0, 0), (0, 0, 0)),
        ("second second disk cuda", None, (0, 1, 0), (0, 1, 0)),
        ("cuda second second second", None, (1, 1, 0), (1, 0, 0)),
        ("disk cpu cuda cuda", {"vram_gb": 0.25}, (0.45, 0, 0.55), (0, 0, 0)),
        ("auto auto auto auto", None, (1, 0, 0), (1, 0, 0)),
    ],
)
def test_each_device_holds_what_the_plan_says(comfy, machine, models_dir, devices, limit, during, afterwards):
    model_bytes = models.model_path(models_dir, models.WAN_MEDIUM).stat().st_size
    idle = [card.used for card in machine.cards]
    places = [torch.device(name) for name in ("cuda:0", "cuda:1", "cpu")]
    seen = []

    def measure():
        (model,) = staged_models(models.WAN_MEDIUM)
        on_cards = [card.used - before for card, before in zip(machine.cards, idle, strict=True)]
        copies = [
            copy for layer in model.layers for slot in layer.slots for copy in slot.copies.get(places[2], ())
        ]
        seen.append((model.plan, [*on_cards, sum(copy.untyped_storage().nbytes() for copy in copies)]))

    job = Job("wan", vram(devices, "disk disk disk bfloat16"), models.WAN_MEDIUM, limit)
    comfy.run(*job.each_step(measure).latent(steps=2))
    plan, measured = seen[-1]
    for place, share, size in zip(places, during, measured, strict=True):
        assert plan.weight_bytes.get(place, 0) / model_bytes == pytest.approx(share, abs=0.05)
        arena = plan.arena_bytes if place == staged_models(models.WAN_MEDIUM)[0].device else 0
        assert size == pytest.approx(plan.weight_bytes.get(place, 0) + arena, abs=2 * MIB)
    measure()
    assert [size / model_bytes for size in seen[-1][1]] == pytest.approx(afterwards, abs=0.01)


def test_a_model_larger_than_its_card_runs(comfy, machine):
    expected = comfy.reference(*Job("wan", STOCK, models.WAN_MEDIUM).latent())
    card = machine.cards[0]
    card.capacity = card.used + 100 * MIB
    assert comfy.digest(*Job("wan", vram("cpu cpu cuda cuda"), models.WAN_MEDIUM).latent()) == expected
    card.capacity = 4 * GIB
    assert (
        comfy.digest(*Job("wan", vram("cpu cpu cuda cuda"), models.WAN_MEDIUM).each_step(int).latent())
        == expected
    )


def test_two_stages_on_the_cpu_share_one_copy(comfy, models_dir):
    def weights():
        seen.append({**held_bytes(), "cpu": held_bytes()["cpu"] - staged_models()[-1].plan.cast_buffer_bytes})

    seen = []
    comfy.run(*Job("wan", vram("cpu cpu cpu cpu")).each_step(weights).latent())
    assert seen[-1] == held_bytes()
    assert 0.9 < seen[-1]["cpu"] / models.model_path(models_dir, models.WAN).stat().st_size <= 1


@pytest.mark.parametrize("spelling", ["main", " GPU ", "CUDA", "cuda:0", "Gpu:0", "uuid", "bare uuid"])
def test_a_card_can_be_named_in_several_ways(comfy, machine, spelling, caplog):
    uuid = machine.cards[0].uuid
    name = {"uuid": uuid.lower(), "bare uuid": uuid.removeprefix("GPU-").upper()}.get(spelling, spelling)
    comfy.run(*Job("wan", {**DISK, "offload_device": name}).latent())
    assert set(held_bytes()) == {"cuda:0"}
    assert ("card numbers can change" in caplog.text) == (":" in spelling)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        (
            {"offload_dtype": "float8_e5m2"},
            "offload is on disk, so it has the file's dtype and not float8_e5m2",
        ),
        ({"onload_device": "cpu", "onload_dtype": "float16"}, "float16 rounds the file's bfloat16 values"),
        ({"onload_device": "cpu", "onload_dtype": "float8_e5m2"}, "ComfyUI has no fp8 for VAEs"),
    ],
)
def test_an_adjusted_setting_is_logged(comfy, changes, note, caplog):
    comfy.run(*Job("wan", {**DISK, **changes}).latent())
    assert note in caplog.text


@pytest.mark.cpu_only
def test_without_a_gpu_the_log_says_what_cuda_and_second_mean(comfy, caplog):
    comfy.run(*Job("wan", vram("second cuda cuda cuda")).latent())
    assert "cuda is the CPU" in caplog.text and "there is no second GPU" in caplog.text


@pytest.mark.cpu_only
def test_a_note_that_a_checkpoints_models_share_is_logged_once(comfy, caplog):
    graph = Graph()
    comfy.run(graph, add_loader(graph, [models.SD15], vram("cuda cuda cuda cuda"))[0])
    assert caplog.text.count("cuda is the CPU") == 1


@pytest.mark.cpu_only
def test_a_dtype_that_the_model_cannot_compute_in_becomes_comfyuis_choice(comfy, caplog):
    graph = Graph()
    vae = comfy.run(graph, add_loader(graph, [models.FLUX_VAE], {**DISK, "computation_dtype": "float16"})[2])
    assert vae.vae_dtype == torch.float32
    assert "this VAE cannot compute in float16" in caplog.text


def test_a_dtype_that_the_card_lacks_becomes_comfyuis_choice(comfy, machine, caplog):
    machine.cards[0].capability = (7, 5)
    expected = comfy.digest(*Job("wan", STOCK).latent())
    assert comfy.digest(*Job("wan", {**DISK, "computation_dtype": "bfloat16"}).latent()) == expected
    assert "does not compute in bfloat16" in caplog.text


@pytest.mark.cpu_only
def test_each_text_encoder_file_has_its_own_stages(comfy):
    from testbed.random_weights import write_safetensors

    # One weight of a T5 is enough to load beside CLIP-L.
    shapes = {"encoder.block.0.layer.0.SelfAttention.k.weight": ((4096, 4096), torch.float16)}
    write_safetensors(comfy.scratch("text_encoders", "t5.safetensors"), shapes, 1)
    graph = Graph()
    files = [
        add_config(graph, models.CLIP_L, RAM),
        add_config(graph, "t5.safetensors", vram("cpu disk disk cuda", "float8_e4m3fn disk disk auto")),
    ]
    model = comfy.run(graph, add_loader(graph, files, clip_type="flux")[1]).cond_stage_model
    assert model.clip_l.transformer.text_model.encoder.layers[0].mlp.fc1.weight.dtype == torch.float16
    assert (
        model.t5xxl.transformer.encoder.block[0].layer[0].SelfAttention.k.weight.dtype == torch.float8_e4m3fn
    )
    components = {
        layer.name.split(".")[0]: layer.file
        for layer in staged_models()[0].layers
        if layer.borrows and layer.all_slots[0].weights[0].held.file
    }
    assert components["clip_l"].devices.onload == torch.device("cpu")
    assert components["t5xxl"].devices.onload is Keyword.DISK

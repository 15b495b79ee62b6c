"""LoRAs merged a few rows at a time give the plain way's bytes. Their speed is the benchmark's business."""

import pytest

from comfyui_stagehand.placement.caches import CacheId
from comfyui_stagehand.placement.comfyui.models import low_rank
from jobs import DISK, RAM, RESIDENT, STOCK, Job
from plans import report, stage
from testbed import models


@pytest.fixture
def merged_in_pieces(monkeypatch):
    """For each such merge, whether it was in place. The small models' weights take several pieces."""
    calls, in_pieces = [], low_rank._in_pieces
    monkeypatch.setattr(low_rank, "_AGREES", CacheId(256))
    monkeypatch.setattr(low_rank, "_MIN_VALUES", 1)
    monkeypatch.setattr(low_rank, "_PIECE_VALUES", 48 * 128)

    def spy(weight, terms, out):
        calls.append(out is weight)
        return in_pieces(weight, terms, out)

    monkeypatch.setattr(low_rank, "_in_pieces", spy)
    return calls


def with_two_loras(settings, first=0.7):
    return Job("wan", settings).with_lora(strength=first).with_lora(strength=4.0).latent()


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("settings", [DISK, RAM, RESIDENT], ids=["disk", "ram", "resident"])
def test_loras_merged_in_pieces_give_stocks_bits(comfy, merged_in_pieces, monkeypatch, settings, dtype):
    monkeypatch.setattr(f"comfy.cli_args.args.{dtype}_unet", True)
    expected = comfy.digest(*with_two_loras(STOCK))
    assert comfy.digest(*with_two_loras(settings)) == expected and any(merged_in_pieces)


def test_convolutions_are_merged_in_pieces_too(comfy, monkeypatch):
    in_place, in_pieces = set(), low_rank._in_pieces

    def spy(weight, terms, out):
        in_place.update([weight.shape[2:]] * (out is weight))
        return in_pieces(weight, terms, out)

    monkeypatch.setattr(low_rank, "_in_pieces", spy)
    monkeypatch.setattr(low_rank, "_PIECE_VALUES", 1 << 18)
    expected = comfy.reference(*Job("sd15", STOCK).with_lora(strength=0.7).latent())
    assert comfy.digest(*Job("sd15", None).with_lora(strength=0.7).latent()) == expected
    assert (3, 3) in in_place


def test_a_kept_copy_is_never_merged_into(comfy, merged_in_pieces, monkeypatch):
    monkeypatch.setattr("comfy.cli_args.args.bf16_unet", True)  # so that the layer computes with that copy
    base = comfy.digest(*Job("wan", RAM).latent())
    patched = comfy.digest(*with_two_loras(RAM))
    assert merged_in_pieces and comfy.digest(*Job("wan", RAM).latent()) == base != patched


@pytest.mark.usefixtures("merging_order")
def test_on_a_card_a_new_strength_takes_less_than_one_more_copy_of_a_weight(comfy, machine, card):
    """ComfyUI's way takes five or more."""
    name, shapes = "one_wide_layer.safetensors", {"diffusion_model.blocks.0.ffn.0": (16384, 1024)}
    models.write_wan(comfy.scratch("diffusion_models", name), 1024, 16384, 1)
    models.write_lora(comfy.scratch("loras", name), shapes)

    def build(settings, strength):
        job = Job("wan", settings, name)
        job.patched("LoraLoaderModelOnly", lora_name=name, strength_model=strength)
        return job.latent(steps=1)

    expected = comfy.reference(*build(STOCK, 0.5))
    comfy.run(*build(None, 1.0))
    assert comfy.digest(*build(None, 0.5)) == expected
    sampling = stage(report(comfy), "sample")
    assert sampling["measured_mb"][card.uuid] - sampling["weights_mb"][card.uuid] < 32


def test_comfyuis_merge_wins_where_the_bits_differ(comfy, merged_in_pieces, monkeypatch):
    import comfy.lora as stock_lora

    calculate = stock_lora.calculate_weight
    monkeypatch.setattr(
        stock_lora, "calculate_weight", lambda *args, **kwargs: calculate(*args, **kwargs) * 1.01
    )
    expected = comfy.digest(*with_two_loras(STOCK))
    assert comfy.digest(*with_two_loras(DISK)) == expected and merged_in_pieces and not any(merged_in_pieces)

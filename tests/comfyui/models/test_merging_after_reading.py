"""Patches are merged beside the reading, or after it where the readers take every core."""

import comfy.model_management as management
import pytest
import torch

from comfyui_stagehand.placement.runtime import moving
from comfyui_stagehand.placement.runtime.slot import Slot
from comfyui_stagehand.placement.units import MIB
from harness import Failed
from jobs import STOCK, Job, bytes_read, held_bytes, vram
from testbed import architectures, models

NAME = "many_batches.safetensors"
SIZES = 256, 1024, 5
MERGES = 50


@pytest.fixture
def read_at_merges(comfy, monkeypatch):
    """The bytes that had been read as each patch was merged."""
    models.write_wan(comfy.scratch("diffusion_models", NAME), *SIZES, dtype=torch.float32)
    models.write_wan_lora(comfy.scratch("loras", NAME), architectures.wan(*SIZES))
    monkeypatch.setattr("comfy.cli_args.args.fp32_unet", True)
    monkeypatch.setattr(moving, "_BATCH_BYTES", MIB)
    monkeypatch.setattr(moving, "_MAX_BYTES_UNDER_WAY", 2 * MIB)
    sizes, merge_of = [], Slot._merge_of
    monkeypatch.setattr(Slot, "_merge_of", lambda *args: sizes.append(bytes_read()) or merge_of(*args))
    return sizes


def build(settings, strength=0.7):
    job = Job("wan", settings, NAME)
    return job.patched("LoraLoaderModelOnly", lora_name=NAME, strength_model=strength).latent()


def test_either_order_gives_stocks_bits_from_the_same_reads_and_memory(comfy, read_at_merges, merging_order):
    expected = comfy.reference(*build(STOCK))
    assert comfy.digest(*build(None)) == expected
    size_bytes = comfy.scratch("diffusion_models", NAME).stat().st_size
    assert bytes_read() == pytest.approx(size_bytes, rel=0.01)
    assert sum(held_bytes().values()) == pytest.approx(size_bytes, rel=0.01)
    assert len(read_at_merges) == MERGES
    assert (read_at_merges[0] == read_at_merges[-1]) == (merging_order == "after_reading")


@pytest.mark.parametrize("before", [None, 1.0], ids=["first_load", "new_strength"])
def test_a_cancel_stops_the_merges_and_the_next_run_makes_only_the_rest(
    comfy, read_at_merges, merging_order, monkeypatch, before
):
    def cancel_at_the_third(*args):
        if len(read_at_merges) == 2:
            management.interrupt_current_processing()
        return merge_of(*args)

    expected, merge_of = comfy.reference(*build(STOCK)), Slot._merge_of
    if before:
        comfy.run(*build(None, before))
        read_at_merges.clear()
    monkeypatch.setattr(Slot, "_merge_of", cancel_at_the_third)
    with pytest.raises(Failed) as failure:
        comfy.run(*build(None))
    assert failure.value.cancelled and len(read_at_merges) < MERGES / 2  # the batches under way are finished
    read = bytes_read()
    assert comfy.digest(*build(None)) == expected and len(read_at_merges) == MERGES
    assert (bytes_read() == read) == (merging_order == "after_reading")


@pytest.mark.parametrize("merging_order", ["after_reading"], indirect=True)
def test_a_merge_that_needs_other_memory_than_its_weight_does_not_wait(comfy, read_at_merges, merging_order):
    models.write_wan(comfy.scratch("diffusion_models", NAME), *SIZES, dtype=torch.bfloat16)
    comfy.run(*build(vram("cuda cuda cuda cuda", "bfloat16 bfloat16 bfloat16 float32")))
    assert read_at_merges[0] < read_at_merges[-1]

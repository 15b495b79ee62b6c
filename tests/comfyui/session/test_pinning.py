"""Weights that wait in RAM are page-locked by default, within the allowance that ComfyUI has."""

import comfy.model_management as management
import pytest
import torch

from comfyui_stagehand.placement.runtime.transfer import CudaLink
from comfyui_stagehand.placement.transfer_sizes import STAGING_BYTES
from comfyui_stagehand.placement.units import GIB, MIB
from comfyui_stagehand.placement.weights.source import Held
from jobs import RAM, STOCK, Job, add_loader, held_bytes, vram
from testbed import models


def medium(settings, **arguments):
    return Job("wan", settings, models.WAN_MEDIUM, **arguments)


@pytest.fixture
def through_ring(monkeypatch):
    """The size of each piece of a copy in RAM that took that way."""
    sizes, stage = [], CudaLink._stage

    def spy(link, pieces, *others):
        sizes.extend(piece.out.nbytes for piece in pieces if isinstance(piece.source, Held))
        return stage(link, pieces, *others)

    monkeypatch.setattr(CudaLink, "_stage", spy)
    return sizes


@pytest.mark.parametrize(
    ("settings", "lora"),
    [(RAM, False), (RAM, True), (vram("cpu cpu cuda cuda"), False), (None, False)],
    ids=["streamed", "lora", "balanced", "automatic"],
)
def test_by_default_no_byte_from_ram_passes_through_the_ring(
    comfy, machine, card, through_ring, settings, lora
):
    def build(settings):
        return (Job("wan", settings).with_lora() if lora else medium(settings)).latent(steps=2)

    expected = comfy.reference(*build(STOCK))
    card.capacity, machine.pageable_upload_bytes = card.used + GIB + 250 * MIB, 0
    assert comfy.digest(*build(settings)) == expected
    assert through_ring == []
    assert machine.pageable_upload_bytes < 2 * MIB  # the latent, the prompts and the LoRA
    assert machine.pinned_bytes == management.TOTAL_PINNED_MEMORY == held_bytes()["cpu"]
    assert machine.pinned_bytes > (MIB if lora else 150 * MIB)


def test_the_allowance_is_shared_with_comfyui_and_the_rest_takes_the_ring(
    comfy, machine, through_ring, monkeypatch
):
    expected = comfy.reference(*medium(STOCK).latent())
    monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 250 * MIB)
    theirs = torch.nn.Parameter(torch.empty(50 * MIB, dtype=torch.uint8), requires_grad=False)
    assert management.pin_memory(theirs)
    try:
        machine.peak_pinned_bytes = 0
        assert comfy.digest(*medium(RAM).latent()) == expected
    finally:
        management.unpin_memory(theirs)
    assert 240 * MIB < machine.peak_pinned_bytes <= 250 * MIB
    assert sum(through_ring) >= held_bytes()["cpu"] - machine.pinned_bytes - MIB > 100 * MIB


def test_a_resting_model_gives_its_share_to_the_one_that_streams(comfy, machine, through_ring, monkeypatch):
    monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 400 * MIB)
    job = medium(RAM)
    first = job.sample()
    job.model = add_loader(job.graph, [models.WAN_MEDIUM], vram("cpu cpu cpu cuda"))[0]
    comfy.run(job.graph, job.sample(latent=first))
    assert held_bytes()["cpu"] > 550 * MIB and through_ring == []


def test_a_lowered_limit_unlocks_what_an_earlier_run_locked(comfy, machine):
    job = medium(RAM)
    latent = job.sample()
    comfy.run(job.graph, latent)
    assert machine.pinned_bytes > 250 * MIB
    job.model = add_loader(job.graph, [models.WAN], RAM, {"pinned_gb": 0})[0]
    comfy.run(job.graph, job.sample(latent=latent))
    assert machine.pinned_bytes == 0 < held_bytes(models.WAN_MEDIUM)["cpu"]


def test_the_ring_is_locked_even_if_the_drivers_own_limit_is_lower(comfy, machine, caplog, monkeypatch):
    expected = comfy.reference(*medium(STOCK).latent())
    monkeypatch.setattr(machine, "pinning_limit_bytes", 2 * STAGING_BYTES)
    machine.pageable_upload_bytes = 0
    assert comfy.digest(*medium(RAM).latent()) == expected
    assert caplog.text.count("refused page-locked memory") == 1
    assert machine.pageable_upload_bytes < 2 * MIB


def test_unloading_all_models_returns_the_allowance(comfy, machine):
    comfy.run(*Job("wan", RAM).latent())
    assert machine.pinned_bytes
    with torch.inference_mode():
        management.unload_all_models()
    assert machine.pinned_bytes == management.TOTAL_PINNED_MEMORY == 0 < held_bytes()["cpu"]

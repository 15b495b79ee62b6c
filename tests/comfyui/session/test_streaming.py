"""The stream runs ahead in the layers' real order, in bounded memory, with every wait that CUDA needs."""

import pytest
import torch

from comfyui_stagehand.placement.runtime.stream import Stream
from comfyui_stagehand.placement.runtime.transfer import CudaLink
from comfyui_stagehand.placement.units import MIB
from jobs import DISK, Job, bytes_read, held_bytes, staged_models
from testbed import models


@pytest.fixture
def misses(monkeypatch):
    """The layers that were not on their way when they were needed."""
    names, demand = [], Stream._demand
    monkeypatch.setattr(Stream, "_demand", lambda self, name: names.append(name) or demand(self, name))
    return names


def test_layers_are_on_their_way_before_they_are_needed(comfy, misses, models_dir):
    missed_so_far = []
    comfy.run(
        *Job("wan", DISK, models.WAN_MEDIUM)
        .each_step(lambda: missed_so_far.append(len(misses)))
        .latent(steps=3)
    )
    assert sum(layer.borrows for layer in staged_models(models.WAN_MEDIUM)[0].layers) > 80
    assert missed_so_far[1] == 1  # the very first layer: the trace gave the order of the rest
    assert len(misses) <= 2  # and the jump back to it
    # Three passes, and one arena read ahead for a fourth.
    assert bytes_read() < 3 * models.model_path(models_dir, models.WAN_MEDIUM).stat().st_size + 65 * MIB


@pytest.mark.cpu_only
def test_the_buffers_are_smaller_than_one_flux_block(comfy):
    sizes = []
    job = Job("flux", DISK)
    job.each_step(lambda: sizes.append(staged_models(models.FLUX)[0].plan.arena_bytes))
    comfy.run(*job.latent(steps=1))
    assert 2 * 108 * MIB < sizes[0] < 648 * MIB / 2  # two of its largest layers, and half a block


def skip_compute_wait(monkeypatch):
    monkeypatch.setattr(CudaLink, "wait", lambda self, filled: None)


def skip_fence(monkeypatch):
    monkeypatch.setattr(CudaLink, "fence", lambda self: torch.cuda.Event())


def skip_slot_wait(monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda self: None)


@pytest.mark.parametrize("plant", [skip_compute_wait, skip_fence, skip_slot_wait])
def test_the_checker_catches_each_missing_wait(comfy, machine, monkeypatch, plant):
    if plant is skip_compute_wait:
        # A worker that is far ahead has waited for the copy itself, to reuse its slot. Then there is no race.
        monkeypatch.setattr(Stream, "_look_ahead", lambda self: None)
    comfy.run(*Job("wan", DISK).latent(seed=1))
    assert machine.races == []
    plant(monkeypatch)
    comfy.run(*Job("wan", DISK).latent(seed=2))
    assert machine.races
    machine.races.clear()


def test_ten_times_the_layers_hold_no_more(comfy, monkeypatch):
    monkeypatch.setattr("comfyui_stagehand.placement.planning.streaming._MIN_ARENA_BYTES", 2 * MIB)
    peaks = []
    for blocks in (3, 30):
        models.write_wan(
            comfy.scratch("diffusion_models", name := f"{blocks}.safetensors"), 128, 2048, blocks
        )
        job, seen = Job("wan", DISK, name), []
        comfy.run(
            *job.each_step(lambda seen=seen, name=name: seen.append(sum(held_bytes(name).values()))).latent()
        )
        peaks.append(max(seen))
    assert 2 * MIB <= peaks[0] <= peaks[1] < peaks[0] * 1.1  # norms stay resident

"""How weights first get to their device, and what is read before it is needed."""

import os
import threading

import pytest
import torch

from comfyui_stagehand.placement.runtime import read_ahead, transfer
from comfyui_stagehand.placement.runtime.arena import ALIGNMENT
from comfyui_stagehand.placement.runtime.read_ahead import ReadAhead
from comfyui_stagehand.placement.units import GIB, MIB
from comfyui_stagehand.placement.weights.file import WeightFile
from comfyui_stagehand.placement.weights.source import Held
from jobs import DISK, RAM, RESIDENT, STOCK, Job, add_loader, staged_models, vram
from plans import report, stage
from testbed import models


@pytest.mark.skipif(transfer.READERS < 2, reason="one core gets one reader")
@pytest.mark.parametrize("settings", [RESIDENT, vram("cpu cpu cuda cuda")], ids=["direct", "by_way_of_ram"])
def test_a_first_load_is_read_by_several_threads_and_never_blocks_on_a_copy(
    comfy, cards, monkeypatch, settings
):
    expected = comfy.reference(*Job("wan", STOCK, models.WAN_MEDIUM).latent())
    both, read_into = threading.Barrier(2, timeout=60), WeightFile.read_into
    met = threading.Event()

    def meet(file, tensor, buffer, offset):
        if len(buffer) > MIB and not met.is_set():
            both.wait()  # breaks unless two reads are under way at once
            met.set()
        read_into(file, tensor, buffer, offset)

    monkeypatch.setattr(WeightFile, "read_into", meet)
    if cards:
        cards.blocking_upload_bytes = 0
    assert comfy.digest(*Job("wan", settings, models.WAN_MEDIUM).latent()) == expected and met.is_set()
    assert not cards or cards.blocking_upload_bytes < 2 * MIB  # the latent and the prompts


@pytest.fixture
def read_early(monkeypatch):
    """The bytes by file name. A stage waits for the reading, as if it computed for long enough."""
    sizes, stop = {}, ReadAhead.stop

    def note(path, offset, scratch):
        name = os.path.basename(path)
        sizes[name] = sizes.get(name, 0) + len(scratch)

    monkeypatch.setattr(read_ahead, "bring_into_cache", note)
    monkeypatch.setattr(ReadAhead, "stop", lambda self: self._thread.join() or stop(self))
    return sizes


def two_samplers(first_settings, limit=None, seed=1):
    job = Job("wan", first_settings, limit=limit)
    first = job.sample(seed)
    job.model = add_loader(job.graph, [models.WAN_MEDIUM], RAM)[0]
    return job.latent(latent=first)


@pytest.mark.mainly("cpu")
def test_the_next_stages_file_is_read_ahead_unless_its_weights_are_held(comfy, read_early, models_dir):
    comfy.run(*two_samplers(RESIDENT))
    size_bytes = models.model_path(models_dir, models.WAN_MEDIUM).stat().st_size
    assert read_early == {models.WAN_MEDIUM: pytest.approx(size_bytes, rel=0.001)}
    read_early.clear()
    comfy.run(*two_samplers(RESIDENT, seed=2))
    assert read_early == {}


@pytest.mark.cpu_only
def test_reading_ahead_keeps_to_the_limit_and_leaves_the_drive_to_a_stage_that_streams(comfy, read_early):
    def second_from_disk(settings, limit):
        job = Job("wan", settings, limit=limit)
        first = job.sample()
        job.model = add_loader(job.graph, [models.WAN_MEDIUM], DISK)[0]
        return job.latent(latent=first)

    comfy.run(*second_from_disk(DISK, None))
    assert read_early == {}
    comfy.reset()
    comfy.run(*second_from_disk(RESIDENT, {"ram_gb": 0.25}))
    assert 0 < read_early[models.WAN_MEDIUM] < 0.25 * GIB - 56 * MIB


@pytest.mark.cpu_only
def test_of_a_checkpoint_only_the_later_models_are_read_ahead(comfy, read_early):
    job = Job("sd15", RESIDENT)
    comfy.run(*job.latent())  # with no decode
    assert read_early == {
        models.SD15: pytest.approx(stage(report(comfy), "sample")["read_mb"] * MIB, rel=0.01)
    }


@pytest.mark.cpu_only
@pytest.mark.parametrize(("settings", "share"), [(None, 0.59), (DISK, 0.59), (RAM, 1)])
def test_an_idle_half_is_read_ahead_only_if_it_will_be_loaded(comfy, read_early, models_dir, settings, share):
    job = Job("flux", RESIDENT)
    job.vae = add_loader(job.graph, [models.FLUX_VAE], settings)[2]
    comfy.run(*job.picture())
    size_bytes = models.model_path(models_dir, models.FLUX_VAE).stat().st_size
    # The text stage and the sampler each go through it.
    assert read_early[models.FLUX_VAE] / size_bytes == pytest.approx(2 * share, abs=0.02)


def test_a_first_load_opens_its_file_far_less_often_than_it_has_tensors(comfy, monkeypatch):
    openings, opened = [], WeightFile._opened
    monkeypatch.setattr(
        WeightFile, "_opened", lambda *args, **kwargs: openings.append(args) or opened(*args, **kwargs)
    )
    comfy.run(*Job("wan", RESIDENT).latent())
    tensors = sum(len(layer.slots) for layer in staged_models(models.WAN)[0].layers)
    assert 0 < sum(file.name == models.WAN for file, *_ in openings) < tensors / 5


def test_small_tensors_reach_a_card_together_each_aligned_and_with_its_own_bytes(machine):
    values = [torch.tensor(2.5), torch.arange(7, dtype=torch.bfloat16), torch.ones(0, 3), torch.eye(3) > 0]
    sources = [*map(Held, values), twice := Held(torch.arange(6.0).view(2, 3)), twice]
    copies = transfer.copy_together(sources, torch.device("cuda", 0))
    assert len({each.untyped_storage().data_ptr() for each in copies}) == 1
    assert all(each.storage_offset() * each.itemsize % ALIGNMENT == 0 for each in copies)
    copies.pop().zero_()
    for source, copy in zip(sources[:-1], copies, strict=True):
        torch.testing.assert_close(copy.cpu(), source.tensor, rtol=0, atol=0)

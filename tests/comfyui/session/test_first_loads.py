"""How weights first get to their device, and what is read before it is needed."""

import os
import threading

import pytest

from comfyui_stagehand.placement.runtime import read_ahead, transfer
from comfyui_stagehand.placement.runtime.read_ahead import ReadAhead
from comfyui_stagehand.placement.units import GIB, MIB
from comfyui_stagehand.placement.weights.file import WeightFile
from jobs import DISK, RAM, RESIDENT, STOCK, Job, add_loader, vram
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

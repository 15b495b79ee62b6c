"""A run's report gives each stage's real peaks, reads and times."""

import logging
import time

import pytest
import torch

from comfyui_stagehand.placement.runtime.stream import Stream
from comfyui_stagehand.placement.units import MIB
from comfyui_stagehand.placement.weights.file import WeightFile
from harness import Failed, call
from jobs import DISK, RAM, RESIDENT, Job
from plans import report, stage
from testbed import models

HOUR = 3600


def medium(settings, limit=None, **arguments):
    return Job("wan", settings, models.WAN_MEDIUM, limit, **arguments)


@pytest.mark.parametrize("staged_nodes", [True, False], ids=["staged", "stock"])
def test_the_report_has_each_stages_peaks_reads_and_times(comfy, cards, staged_nodes, caplog):
    caplog.set_level(logging.INFO, "comfyui_stagehand")
    graph, sampler, decode = medium(DISK, staged_nodes=staged_nodes).picture(steps=3)
    comfy.run(graph, decode)
    sampling, decoding = report(comfy)["stages"]
    assert [(each["node_id"], each["kind"]) for each in (sampling, decoding)] == [
        (sampler.id, "sample"),
        (decode.id, "decode"),
    ]
    device = cards.cards[0].uuid if cards else "cpu"
    assert sampling["planned_mb"].keys() == sampling["measured_mb"].keys() == {device, "cpu"}
    assert 50 < sampling["measured_mb"][device] < 280
    assert 3 * 280 < sampling["read_mb"] < 3.5 * 280  # the stream reads ahead into a step that never comes
    assert 0 < sampling["waited_s"] <= sampling["seconds"] and not decoding["tiled"]
    assert "planned  measured" in caplog.text.split(f"peak memory of run {comfy.prompt_id}")[1]


@pytest.mark.cpu_only
def test_the_report_shows_an_overrun_and_a_stage_that_stopped(comfy):
    def take_memory_and_fail():
        ballast = b"x" * (400 * MIB)
        raise ValueError(len(ballast))

    with pytest.raises(Failed):
        comfy.run(*Job("wan", RAM, limit={"ram_gb": 0.25}).each_step(take_memory_and_fail).latent())
    (sampling,) = report(comfy)["stages"]
    assert not sampling["finished"] and sampling["overrun_mb"]["cpu"] > 100


@pytest.mark.cpu_only
@pytest.mark.parametrize("settings", [DISK, RESIDENT], ids=["disk", "resident"])
def test_the_time_waited_is_that_of_the_reads_and_none_of_the_compute(comfy, monkeypatch, settings):
    """Each read and each pass puts the clock an hour on, beside which the machine's own time is nothing."""
    reads, passes, clock, read_into = [], [], time.perf_counter, WeightFile.read_into
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + HOUR * (len(reads) + len(passes)))
    monkeypatch.setattr(WeightFile, "read_into", lambda *args: reads.append(1) or read_into(*args))
    monkeypatch.setattr(Stream, "_look_ahead", lambda self: None)  # so that no read hides behind compute
    job, before = Job("wan", settings).each_step(lambda: passes.append(1)), []

    def sample(seed):
        # After the Loader, whose own reads are no part of a stage.
        latent = call(
            job.graph, job.empty_latent(), lambda each: before.append(len(reads)) or each, after=job.model
        )
        passes.clear()
        comfy.run(*job.latent(seed=seed, latent=latent))
        sampling, count = stage(report(comfy), "sample"), len(reads) - before[-1]
        assert sampling["waited_s"] // HOUR == count
        assert passes and sampling["seconds"] // HOUR == count + len(passes)
        return count

    assert sample(seed=1) > 40
    again = sample(seed=2)
    assert again > 40 if settings == DISK else again == 0


def test_waiting_on_a_card_is_timed_by_its_events(comfy, machine, monkeypatch):
    pairs, elapsed_time = [], torch.cuda.Event.elapsed_time
    monkeypatch.setattr(
        torch.cuda.Event, "elapsed_time", lambda start, end: pairs.append(elapsed_time(start, end)) or 1e6
    )
    comfy.run(*Job("wan", RAM).latent())
    assert len(pairs) > 40 and stage(report(comfy), "sample")["waited_s"] // 1000 == len(pairs)
    pairs.clear()
    comfy.run(*Job("wan", RESIDENT).latent())
    assert len(pairs) <= 2  # one layer, which is cast for each step

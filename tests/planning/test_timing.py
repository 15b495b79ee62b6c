"""A stage's time from rates, and rates from a stage's time."""

from dataclasses import replace

import pytest
import torch

from comfyui_stagehand.placement.config import Keyword
from comfyui_stagehand.placement.devices.machine import CPU, Card, Host, Machine
from comfyui_stagehand.placement.measures import Call
from comfyui_stagehand.placement.planning.budget import Budget
from comfyui_stagehand.placement.planning.footprints import (
    Estimate,
    LayerFootprint,
    TierDevices,
    WorkingMemory,
)
from comfyui_stagehand.placement.planning.published_rates import published_for
from comfyui_stagehand.placement.planning.rates import RateBook, RateSource, Sample, bus_key, compute_key
from comfyui_stagehand.placement.planning.stage_plan import plan_stage
from comfyui_stagehand.placement.planning.timing import (
    Bottleneck,
    Duration,
    Observed,
    duration_of,
    samples_of,
    total_of,
)
from comfyui_stagehand.placement.units import GIB, MIB

CARD = torch.device("cuda:0")
KEY = compute_key("GPU-1", "float16", "sample")


def machine(name="Some card"):
    return Machine((Card("GPU-1", name, CARD, 12 * GIB, 12 * GIB),), Host(64 * GIB, 64 * GIB), CARD)


def rates(book=None, name="Some card"):
    return (book or RateBook()).for_stage(machine(name), CARD, "float16", "sample")


def book_of(compute, bus=None, disk=None):
    given = {KEY: compute, bus_key("GPU-1"): bus, "disk": disk}
    return RateBook({key: Sample(rate, 1) for key, rate in given.items() if rate})


def planned(onload, operations):
    """A hundred layers of 100 MiB, which do that many operations in all."""
    tiers = TierDevices(Keyword.DISK, onload, Keyword.DISK)
    layers = [LayerFootprint(str(each), "model", tiers, 100 * MIB, 100 * MIB) for each in range(100)]
    calls = [Call(layer.name, int(operations / 100)) for layer in layers]
    working = WorkingMemory(Estimate.TRACED, calls=calls, operations=operations)
    return plan_stage(layers, CARD, dict.fromkeys((CARD, CPU), Budget(*[64 * GIB] * 4)), [working])


@pytest.mark.parametrize(
    ("onload", "operations", "pass_s", "bottleneck"),
    [
        (CARD, 50e12, 1, Bottleneck.COMPUTE),
        (CPU, 500e12, 10, Bottleneck.COMPUTE),
        (CPU, 5e12, 10000 * MIB / 10e9, Bottleneck.BUS),
        (Keyword.DISK, 5e12, 10000 * MIB / 2e9, Bottleneck.DISK),
    ],
)
def test_the_slowest_of_compute_bus_and_disk_sets_the_time(onload, operations, pass_s, bottleneck):
    found = duration_of(planned(onload, operations), 20, 2e9, 0, rates(book_of(50e12, 10e9, 2e9)))
    assert found.seconds == pytest.approx(20 * pass_s + 1, rel=0.03) and found.bottleneck is bottleneck


@pytest.mark.parametrize("onload", [CARD, CPU, Keyword.DISK], ids=str)
@pytest.mark.parametrize("factor", [0.3, 4, 40])
def test_one_run_teaches_the_time_of_another_size(onload, factor):
    true, first, second = (
        rates(book_of(30e12, 7e9, 1.2e9)),
        planned(onload, 1e13),
        planned(onload, 1e13 * factor),
    )
    running_s = duration_of(first, 10, 0, 0, true).seconds
    seen = Observed(steps=10, running_s=running_s, waited_s=running_s - 10 * 1e13 / 30e12)
    learnt = rates(RateBook().with_samples(samples_of(first, seen, rates(), "GPU-1", KEY)))
    expected = duration_of(second, 10, 0, 0, true).seconds
    assert duration_of(second, 10, 0, 0, learnt).seconds == pytest.approx(expected, rel=0.05)


def test_a_run_too_short_to_show_a_rate_teaches_nothing():
    assert samples_of(planned(CARD, 1e9), Observed(steps=1, running_s=0.05), rates(), "GPU-1", KEY) == {}


def test_a_short_run_does_not_outweigh_a_long_one():
    book = RateBook({KEY: Sample(50e12 * 600, 600)}).with_samples({KEY: Sample(1e12, 1)})
    assert rates(book).streaming.compute == pytest.approx(50e12, rel=0.01)


def test_rates_are_measured_else_published_else_not_known():
    assert rates(book_of(1e12), "NVIDIA GeForce RTX 4070").source is RateSource.MEASURED
    assert rates(None, "NVIDIA GeForce RTX 4070").source is RateSource.PUBLISHED
    assert duration_of(planned(CARD, 1e12), 1, 0, 0, rates()) is None
    assert published_for("NVIDIA GeForce RTX 4070 Ti SUPER") != published_for("RTX 4070")
    assert published_for("NVIDIA L40S") is None


def test_a_total_is_known_only_if_every_part_is():
    measured = Duration(1, 2, 0, RateSource.MEASURED)
    total = total_of([replace(measured, source=RateSource.PUBLISHED), measured, Duration()])
    assert (total.seconds, total.bottleneck, total.source) == (6, Bottleneck.BUS, RateSource.PUBLISHED)
    assert total_of([measured, None]) is None

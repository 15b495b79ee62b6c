"""The cost model, and what the planner chooses by it. Its times are simulated."""

from dataclasses import replace

import pytest
import torch

from comfyui_stagehand.placement.config import Keyword
from comfyui_stagehand.placement.measures import Call
from comfyui_stagehand.placement.planning.budget import Budget
from comfyui_stagehand.placement.planning.cost import Fetch, Rates, Route, Traffic, pass_time
from comfyui_stagehand.placement.planning.footprints import LayerFootprint, TierDevices, WorkingMemory
from comfyui_stagehand.placement.planning.stage_plan import plan_stage
from comfyui_stagehand.placement.planning.streaming import TYPICAL_RATES
from comfyui_stagehand.placement.transfer_sizes import STAGING_BYTES
from comfyui_stagehand.placement.units import GIB, MIB

CPU, CARD = torch.device("cpu"), torch.device("cuda:0")
RATES = Rates(disk=GIB / 4, host_copy=GIB / 2, bus=GIB, compute=100)
CARD_RATES = [replace(TYPICAL_RATES, bus=bus) for bus in (24e9, 12e9)]


@pytest.mark.parametrize(
    ("operations", "arena_gib", "route", "once", "seconds"),
    [
        (200, 2, Route.PINNED, False, 20),  # compute hides the bus
        (200, 2, Route.PINNED, True, 21),  # but for the first layer
        (50, 2, Route.PINNED, False, 10),  # the bus hides compute
        (200, 1, Route.PINNED, False, 30),  # with room for one layer they take turns
        (200, 0, Route.PINNED, False, 30),
        (50, 4, Route.PAGEABLE, False, 20),
        (50, 4, Route.DISK, False, 40),
    ],
)
def test_ten_like_layers(operations, arena_gib, route, once, seconds):
    fetches = [Fetch(GIB, route, index * operations, (index + 1) * operations) for index in range(10)]
    traffic = Traffic(10 * operations, fetches, arena_gib * GIB, once)
    assert pass_time(traffic, RATES).seconds == pytest.approx(seconds)


def card_plan(tiers, card_gib, ram_gib=64):
    """Blocks of a large layer that does next to nothing, a burst of quick ones, and a long attention."""
    sizes, calls = {}, []
    for block in range(20):
        burst = [(str(number), 64, 1e10, 0) for number in range(8)]
        for name, size, work, after in (("idle", 96, 0, 0), *burst, ("last", 64, 1e10, 2.5e12)):
            sizes[f"{block}.{name}"] = size * MIB
            calls.append(Call(f"{block}.{name}", int(work), int(after)))
    layers = [LayerFootprint(name, "model", tiers, size, size) for name, size in sizes.items()]
    rooms = {CARD: Budget(*[int(card_gib * GIB)] * 4), CPU: Budget(*[int(ram_gib * GIB)] * 4)}
    return plan_stage(layers, CARD, rooms, [WorkingMemory(calls=calls)])


@pytest.mark.parametrize("card_gib", [1.5, 3, 6])
def test_the_choice_is_near_perfect_overlap_and_within_the_budget(card_gib):
    plan = card_plan(TierDevices(*[Keyword.AUTO] * 3), card_gib)
    assert plan.needed_bytes[CARD] <= card_gib * GIB
    for time in (pass_time(plan.traffic, rates) for rates in CARD_RATES):
        assert time.least_s <= time.seconds * 1.0001 <= time.least_s * 1.04
    with_least_arena = replace(plan.traffic, arena_bytes=240 * MIB)
    assert pass_time(with_least_arena, CARD_RATES[1]).seconds > 1.05 * time.seconds


def test_layers_with_nothing_to_hide_behind_stay_resident():
    plan = card_plan(TierDevices(*[Keyword.AUTO] * 3), 3)
    assert {fetch.size_bytes for fetch in plan.traffic.fetches} == {64 * MIB}


def test_a_larger_arena_never_crowds_an_onload_device():
    roomy = card_plan(TierDevices(CPU, CPU, CARD), 3)
    streamed_bytes = roomy.streamed_bytes + STAGING_BYTES
    tight = card_plan(TierDevices(CPU, CPU, CARD), 3, (streamed_bytes - 100 * MIB) / GIB)
    assert not tight.shortfalls and tight.arena_bytes < roomy.arena_bytes


def test_an_empty_layer_needs_no_arena():
    rates = Rates(disk=1e9, host_copy=1e9, bus=1e9, compute=1e9)
    assert pass_time(Traffic(10**9, [Fetch(0, Route.DISK, 0, 0)], 0), rates).seconds == 1

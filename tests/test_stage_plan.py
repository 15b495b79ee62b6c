"""The stage plan as a pure function."""

import random
from itertools import pairwise

import pytest
import torch

from comfyui_stagehand.placement.config import Keyword
from comfyui_stagehand.placement.errors import StagehandError
from comfyui_stagehand.placement.planning.stage_plan import LayerFootprint, Places, Room, plan_stage
from comfyui_stagehand.placement.units import GIB, MIB

pytestmark = pytest.mark.cpu_only

CPU, CARD, OTHER = (torch.device(name) for name in ("cpu", "cuda:0", "cuda:1"))
PLACES = [CPU, CARD, OTHER, Keyword.DISK, Keyword.AUTO]


def blocks(count, places):
    return [LayerFootprint("model", places, 50 * MIB, 50 * MIB)] * count


def room(size):
    return Room(size, size, size)


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_stays_within_what_each_device_has(seed):
    rng, planned = random.Random(seed), 0
    for _ in range(200):
        places = Places(*rng.choices(PLACES, k=3))
        layers = blocks(rng.randint(1, 40), places)
        rooms = {device: room(rng.randint(300, 3000) * MIB) for device in (CPU, CARD, OTHER)}
        try:
            plan = plan_stage(layers, CARD, rooms)
        except StagehandError as error:
            assert isinstance(places.onload, torch.device) and "onload_device" in str(error)
            continue
        planned += 1
        for device, each in rooms.items():
            held = sum(50 * MIB for holders in plan.holders if device in holders)
            assert held == plan.weight_bytes.get(device, 0)
            assert held + (plan.arena_bytes if device == CARD else 0) <= each.capacity_bytes
        assert not (plan.disk_bytes and isinstance(places.onload, torch.device))
    assert planned > 100


def test_a_partial_budget_is_spread_and_a_larger_one_keeps_its_layers():
    layers = blocks(100, Places(Keyword.DISK, Keyword.DISK, CARD))
    smaller, larger = (
        [
            index
            for index, holders in enumerate(
                plan_stage(layers, CARD, {CARD: room(size), CPU: room(GIB)}).holders
            )
            if holders
        ]
        for size in (GIB, 2 * GIB)
    )
    assert set(smaller) < set(larger)
    assert max(after - before for before, after in pairwise(larger)) <= 5


def test_ten_times_the_layers_need_the_same_buffers():
    places, rooms = Places(*[Keyword.DISK] * 3), {CARD: room(8 * GIB), CPU: room(GIB)}
    assert (
        plan_stage(blocks(10, places), CARD, rooms).arena_bytes
        == plan_stage(blocks(100, places), CARD, rooms).arena_bytes
    )


def test_an_estimate_of_working_memory_never_refuses():
    rooms = {CARD: Room(-GIB, -GIB, GIB), CPU: room(GIB)}
    assert plan_stage(blocks(10, Places(CARD, CARD, CARD)), CARD, rooms).weight_bytes == {CARD: 500 * MIB}

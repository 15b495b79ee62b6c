"""The planner as pure functions."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from comfyui_stagehand.placement.config import Keyword, Limit
from comfyui_stagehand.placement.devices.machine import Card, Host, Machine
from comfyui_stagehand.placement.measures import Peak
from comfyui_stagehand.placement.planning.budget import Budget
from comfyui_stagehand.placement.planning.footprints import (
    ComponentFootprint,
    Estimate,
    LayerFootprint,
    ReleaseStep,
    StageFootprint,
    TierDevices,
    Way,
    WorkingMemory,
    Workload,
)
from comfyui_stagehand.placement.planning.run_plan import plan_run
from comfyui_stagehand.placement.planning.stage_plan import plan_stage
from comfyui_stagehand.placement.units import GIB, MIB

CPU, CARD, OTHER = (torch.device(name) for name in ("cpu", "cuda:0", "cuda:1"))
TIER_DEVICES = [CPU, CARD, OTHER, Keyword.DISK, Keyword.AUTO, Keyword.AUTO]


def blocks(count, tiers):
    return [LayerFootprint(str(index), "model", tiers, 50 * MIB, 50 * MIB) for index in range(count)]


def on_card(layers, size, working=None):
    rooms = {CARD: Budget(size, size, size, size), CPU: Budget(GIB, GIB, GIB, GIB)}
    return plan_stage(layers, CARD, rooms, [working or WorkingMemory()])


def test_a_partial_budget_is_spread_and_a_larger_one_keeps_its_layers():
    layers = blocks(100, TierDevices(Keyword.DISK, Keyword.DISK, CARD))
    smaller, larger = (
        [index for index, copy_devices in enumerate(on_card(layers, size).copy_devices) if copy_devices]
        for size in (GIB, 2 * GIB)
    )
    assert set(smaller) < set(larger)
    assert max(after - before for before, after in pairwise(larger)) <= 5


def test_ten_times_the_layers_need_the_same_buffers():
    few, many = (on_card(blocks(count, TierDevices(*[Keyword.DISK] * 3)), 8 * GIB) for count in (10, 100))
    assert few.arena_bytes == many.arena_bytes > 0


def patched(sizes_mib):
    tiers = TierDevices(*[Keyword.AUTO] * 3)
    return [
        LayerFootprint(str(index), "model", tiers, size, size, merge_bytes=6 * size, waits_merged=True)
        for index, size in enumerate(each * MIB for each in sizes_mib)
    ]


def test_large_merges_borrow_the_room_of_layers_that_come_last():
    layers = patched([20, 20, 20, 20, 100] * 10)
    plan = on_card(layers, 1400 * MIB)
    plain = on_card([replace(layer, merge_bytes=0, waits_merged=False) for layer in layers], 1400 * MIB)
    assert plan.weight_bytes == plain.weight_bytes and plan.streamed_bytes
    assert plan.merged_first == {layer.name for layer in layers[4::5]}
    assert not plan.loaded_last & plan.merged_first
    assert 0 <= plan.working_bytes[CARD] + 20 * MIB * len(plan.loaded_last) - 700 * MIB < 20 * MIB


def test_with_no_smaller_layer_to_come_last_a_merge_keeps_room_of_its_own():
    plan = on_card(patched([100] * 14), 1400 * MIB)
    assert plan.working_bytes[CARD] >= 700 * MIB and plan.needed_bytes[CARD] <= 1400 * MIB


def test_an_estimate_warns_and_only_a_lower_bound_refuses():
    layers, estimate = blocks(10, TierDevices(CARD, CARD, CARD)), WorkingMemory(peak=Peak(2 * GIB, 2 * GIB))
    warned = on_card(layers, GIB, estimate)
    assert warned.shortfalls and not warned.refusal and warned.weight_bytes == {CARD: 500 * MIB}
    assert on_card(layers, GIB, replace(estimate, least_bytes=525 * MIB)).refusal.needed_bytes == 1025 * MIB


def test_a_shortage_of_ram_does_not_hide_one_on_the_card():
    whole = WorkingMemory(peak=Peak(GIB, GIB), host_bytes=40 * GIB)
    split = WorkingMemory(way=Way.SPLIT, peak=Peak(GIB // 2, GIB // 2), host_bytes=40 * GIB)
    rooms = dict.fromkeys((CARD, CPU), Budget(GIB, GIB, GIB, GIB))
    assert plan_stage([], CARD, rooms, [whole, split]).working == split


def draw_working(rng, way, most_mib):
    size, result = rng.randint(1, most_mib) * MIB, rng.choice([1, 1, 50, 900]) * MIB
    least = int(size * rng.choice([0, 0.7, 1]))
    return WorkingMemory(Estimate.TRACED, way, Peak(size, size * 5 // 4), None, least, result, 2 * result)


def draw_workload(rng):
    components, layers = {}, {}
    for name in "abcd"[: rng.randint(1, 4)]:
        tiers, managed = TierDevices(*rng.choices(TIER_DEVICES, k=3)), rng.random() < 0.8
        sizes = rng.choices([1, 20, 20, 90, 300], k=rng.randint(1, 30 if managed else 6))
        layers[name] = tuple(
            LayerFootprint(str(index), name, tiers, size * MIB, size * MIB, fixture=size == 1)
            for index, size in enumerate(sizes)
            if managed
        )
        device = rng.choice([CARD, CARD, OTHER, CPU])
        components[name] = ComponentFootprint(
            name, "diffusion", name, name, sum(sizes) * MIB, managed, device, tiers if managed else None
        )
    steps = []
    for number in range(rng.randint(1, 6)):
        name = rng.choice(list(components))
        ways = [draw_working(rng, Way.WHOLE, 4000), draw_working(rng, Way.SPLIT, 500)][: rng.randint(1, 2)]
        ways = [
            replace(way, result_bytes=ways[0].result_bytes, host_bytes=ways[0].host_bytes) for way in ways
        ]
        device, staged = components[name].device, rng.random() < 0.7
        steps.append(
            StageFootprint(str(number), "sample", "It", device, ways, (name,), layers[name], staged=staged)
        )
        if rng.random() < 0.1:
            steps.append(ReleaseStep(frozenset(name)))
    limits = (rng.choice([None, None, rng.randint(500, 8000) * MIB]) for _ in range(2))
    return Workload(components, tuple(steps), Limit(*limits))


def machine_of(card_mib, other_mib, ram_mib):
    cards = tuple(
        Card(f"GPU-{device.index}", str(device), device, size * MIB, size * MIB)
        for device, size in ((CARD, card_mib), (OTHER, other_mib))
    )
    return Machine(cards, Host(ram_mib * MIB, ram_mib * MIB), CARD)


def draws(seed):
    rng = random.Random(seed)
    for _ in range(150):
        yield (
            rng,
            draw_workload(rng),
            [rng.randint(600, 12000), rng.randint(600, 8000), rng.randint(2000, 20000)],
        )


@pytest.mark.parametrize("seed", range(4))
def test_no_valid_plan_exceeds_a_budget(seed):
    """An estimate may, and then the plan says so."""
    checked = 0
    for _, workload, sizes in draws(seed):
        plan = plan_run(workload, machine_of(*sizes))
        busy = {each.node_id for each in plan.warnings if each.code == "busy"}
        tight = busy | {each.node_id for each in plan.warnings if each.code == "tight"}
        for stage in plan.stages if plan.valid else ():
            footprint = stage.footprint
            for device, usage in stage.usage.items():
                budget = dict(zip((CARD, OTHER, CPU), sizes, strict=True))[device] * MIB
                if footprint.layers or footprint.staged:
                    budget = min(budget, workload.limit.on(device, device == CPU) or budget)
                own = usage.weight_bytes.get(footprint.components[0], 0) if footprint.layers else 0
                assert own <= budget or footprint.node_id in busy
                assert (stage.verdict.value == "unlikely") == (footprint.node_id in tight)
                if footprint.node_id not in tight:
                    assert usage.peak_bytes <= budget
                    checked += 1
    assert checked > 150


@pytest.mark.parametrize("seed", range(4))
def test_more_memory_never_blocks_a_valid_plan(seed):
    turned_valid = 0
    for rng, workload, sizes in draws(seed):
        verdicts = []
        for _ in range(6):
            verdicts.append(plan_run(workload, machine_of(*sizes)).valid)
            sizes[rng.randrange(3)] += rng.choice([1, 30, 400, 3000])
            looser = (size and size + rng.choice([0, 100 * MIB]) for size in vars(workload.limit).values())
            workload = replace(workload, limit=Limit(*looser))
        assert verdicts == sorted(verdicts)
        turned_valid += verdicts[0] != verdicts[-1]
    assert turned_valid > 3


@pytest.mark.parametrize("seed", range(2))
def test_the_order_of_cards_does_not_matter(seed):
    for _, workload, sizes in draws(seed):
        machine = machine_of(*sizes)
        turned = replace(machine, cards=machine.cards[::-1])
        assert plan_run(workload, machine).to_json() == plan_run(workload, turned).to_json()

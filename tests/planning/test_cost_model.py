"""The cost model, and what the planner chooses by it. Its times are simulated."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_stagehand.placement.comfyui.analysis.analyzer import analyze
from comfyui_stagehand.placement.config import Keyword
from comfyui_stagehand.placement.devices import machine_json
from comfyui_stagehand.placement.planning.budget import STAGING_BYTES, Room
from comfyui_stagehand.placement.planning.cost import Fetch, Rates, Route, Traffic, pass_time
from comfyui_stagehand.placement.planning.footprints import LayerFootprint, Places, Working
from comfyui_stagehand.placement.planning.stage_plan import plan_stage
from comfyui_stagehand.placement.planning.streaming import TYPICAL_RATES
from comfyui_stagehand.placement.planning.visits import Call
from comfyui_stagehand.placement.runtime.order import LayerOrder
from comfyui_stagehand.placement.runtime.stream import Stream
from comfyui_stagehand.placement.units import GIB, MIB
from comfyui_stagehand.placement.weights.source import Zeros
from plans import described
from testbed import architectures, full_size, models
from testbed.random_weights import write_sparse

pytestmark = pytest.mark.cpu_only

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


def card_plan(places, card_gib, ram_gib=64):
    """Blocks of a large layer that does next to nothing, a burst of quick ones, and a long attention."""
    sizes, calls = {}, []
    for block in range(20):
        burst = [(str(number), 64, 1e10, 0) for number in range(8)]
        for name, size, work, after in (("idle", 96, 0, 0), *burst, ("last", 64, 1e10, 2.5e12)):
            sizes[f"{block}.{name}"] = size * MIB
            calls.append(Call(f"{block}.{name}", int(work), int(after)))
    layers = [LayerFootprint(name, "model", places, size, size) for name, size in sizes.items()]
    rooms = {CARD: Room(*[int(card_gib * GIB)] * 4), CPU: Room(*[int(ram_gib * GIB)] * 4)}
    return plan_stage(layers, CARD, rooms, [Working(calls=calls)])


@pytest.mark.parametrize("card_gib", [1.5, 3, 6])
def test_the_choice_is_near_perfect_overlap_and_within_the_budget(card_gib):
    plan = card_plan(Places(*[Keyword.AUTO] * 3), card_gib)
    assert plan.needed_bytes[CARD] <= card_gib * GIB
    for time in (pass_time(plan.traffic, rates) for rates in CARD_RATES):
        assert time.least_s <= time.seconds * 1.0001 <= time.least_s * 1.04
    with_least_arena = replace(plan.traffic, arena_bytes=240 * MIB)
    assert pass_time(with_least_arena, CARD_RATES[1]).seconds > 1.05 * time.seconds


def test_layers_with_nothing_to_hide_behind_stay_resident():
    plan = card_plan(Places(*[Keyword.AUTO] * 3), 3)
    assert {fetch.size_bytes for fetch in plan.traffic.fetches} == {64 * MIB}


def test_a_larger_arena_never_crowds_an_onload_device():
    roomy = card_plan(Places(CPU, CPU, CARD), 3)
    streamed_bytes = roomy.streamed_bytes + STAGING_BYTES
    tight = card_plan(Places(CPU, CPU, CARD), 3, (streamed_bytes - 100 * MIB) / GIB)
    assert not tight.shortfalls and tight.arena_bytes < roomy.arena_bytes


def sampling(graph):
    machine = machine_json.from_json(described("one-24gb", total_mb=12282, free_mb=11600))
    stages = analyze(graph.prompt, machine).plan.stages
    return next(stage for stage in stages if stage.footprint.kind == "sample")


class TimedLink:
    """A card and its bus as two clocks, for the real stream to schedule."""

    def __init__(self, rates):
        self.rates, self.compute_at, self.bus_at = rates, 0.0, 0.0

    def empty(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8, device="meta")

    def fill(self, copies):
        size_bytes = sum(source.size_bytes for source, _ in copies)
        self.bus_at = max(self.bus_at, self.compute_at) + size_bytes / self.rates.bus
        return SimpleNamespace(tasks=[], at=self.bus_at)

    def wait(self, fill):
        self.compute_at = max(self.compute_at, fill.at)


class Stub:
    def __init__(self, size_bytes):
        self.weights = [SimpleNamespace(held=Zeros((size_bytes,), torch.uint8))]

    def supply(self):
        return [self.weights[0].held], None


def third_step_of_the_real_stream(traffic, rates):
    missing = {str(index): [Stub(fetch.size_bytes)] for index, fetch in enumerate(traffic.fetches)}
    link, order, done, ends = TimedLink(rates), LayerOrder(missing), 0, []
    stream = Stream(missing, traffic.arena_bytes, link, order)
    for step in range(3):
        for name, fetch in zip(missing, traffic.fetches, strict=True):
            start, end = (step * traffic.operations + each for each in (fetch.start, fetch.end))
            link.compute_at += (start - done) / rates.compute
            order.ran(name)
            stream.acquire(name)
            link.compute_at += (end - start) / rates.compute
            stream.release(name)
            done = end
        ends.append(link.compute_at)
    return ends[2] - ends[1]


@pytest.mark.parametrize(
    ("write", "size", "tera_operations"),
    [
        # Two for each weight and token, and four for each pair of tokens and channel.
        (full_size.write_flux, (1024, 1024), 69.5),
        (full_size.write_wan, (832, 480, 1), 42.3),
        (full_size.write_wan, (832, 480, 81), 3357),
    ],
    ids=["flux", "wan_1", "wan_81"],
)
def test_full_size_models_on_12_gb_take_the_larger_of_compute_and_bus(comfy, write, size, tera_operations):
    stage = sampling(full_size.graph(write(comfy.base_dir / "models"), *size, holding=None))
    assert stage.traffic.operations == pytest.approx(tera_operations * 1e12, rel=0.02)
    assert {fetch.route for fetch in stage.traffic.fetches} == {Route.PINNED}
    for rates in CARD_RATES:
        time = pass_time(stage.traffic, rates)
        assert time.bus_s == pytest.approx(stage.streamed_bytes / rates.bus, rel=0.01)
        assert time.seconds <= 1.02 * max(time.compute_s, time.bus_s)
        assert third_step_of_the_real_stream(stage.traffic, rates) == pytest.approx(time.seconds, rel=0.01)


@pytest.mark.parametrize("frames", [1, 81])
def test_a_rank_32_lora_costs_a_streamed_step_nothing(comfy, frames):
    files = full_size.write_wan(comfy.base_dir / "models")
    layers = {name: shape for name, shape in architectures.wan(5120, 13824, 40).items() if len(shape) == 2}
    shapes = {}
    for name, (outputs, inputs) in layers.items():
        prefix = f"diffusion_model.{name.removesuffix('.weight')}"
        shapes |= {f"{prefix}.lora_down.weight": (32, inputs), f"{prefix}.lora_up.weight": (outputs, 32)}
    write_sparse(comfy.scratch("loras", "full.safetensors"), models.in_dtype(shapes, torch.float16))

    graph = full_size.graph(files, 832, 480, frames, holding=None)
    plain = sampling(graph)
    inputs = next(
        node["inputs"] for node in graph.prompt.values() if node["class_type"] == "StagehandSampler"
    )
    lora = graph.add(
        "LoraLoaderModelOnly", model=inputs["model"], lora_name="full.safetensors", strength_model=1.0
    )
    inputs["model"] = lora[0]
    patched = sampling(graph)
    assert sum(layer.waits_merged for layer in patched.footprint.layers) == len(layers)
    for rates in CARD_RATES:
        assert pass_time(patched.traffic, rates).seconds <= 1.03 * pass_time(plain.traffic, rates).seconds

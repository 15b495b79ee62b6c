"""The traced work of full-size models, and the simulated time of a streamed step."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_stagehand.placement.comfyui.analysis.analyzer import analyze
from comfyui_stagehand.placement.devices import machine_json
from comfyui_stagehand.placement.planning.cost import Route, pass_time
from comfyui_stagehand.placement.planning.streaming import TYPICAL_RATES
from comfyui_stagehand.placement.runtime.order import LayerOrder
from comfyui_stagehand.placement.runtime.stream import Stream
from comfyui_stagehand.placement.weights.source import Zeros
from plans import described
from testbed import architectures, full_size, models
from testbed.random_weights import write_sparse

pytestmark = pytest.mark.cpu_only


CARD_RATES = [replace(TYPICAL_RATES, bus=bus) for bus in (24e9, 12e9)]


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

"""What all passes have in common."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ...config import dtype_name
from ...errors import StagehandError
from ...measures import Peak
from ...pacing import current_pace
from ...planning.footprints import Estimate, Way, WorkingMemory
from ...planning.visits import operations_of
from ...tracing.tracer import Trace
from ...units import TIB
from ..build.adoption import plain_name
from ..build.twins import Twin

# No machine holds a pass whose input or output alone is this large, so it is not worth a trace.
ABSURD_BYTES = TIB // 4


@dataclass(frozen=True)
class Ways:
    """Each way is traced when the planner first gets to it, however often they are gone through."""

    generate: Callable[[], Iterator[WorkingMemory]]

    def __iter__(self) -> Iterator[WorkingMemory]:
        return self.generate()


@dataclass(frozen=True)
class PassFootprint:
    kind: str
    title: str
    ways: Ways | Sequence[WorkingMemory]
    advice: str = ""
    result: Hashable = None  # the outline of a text encoder's, or the shape of a VAE's, if it is known
    has_last_resort: bool = False  # ComfyUI may tile it after running out of memory
    dtype: str = ""  # that it computes in
    windows: int = 1  # that each step of a sampler takes in turn
    parallel_obstacle: str = "it has no two conditions"  # to running those side by side
    idle_layers: frozenset[str] = frozenset()  # that it does not run, or only looks rows up in


def describe_pass(twin: Twin, device: torch.device, work: object) -> PassFootprint:
    """Estimates a pass of any kind of model. `work` is a `Sampling`, an `Encoding` or a `VaePass`."""
    footprint: PassFootprint = twin.recipe.kind.describe(twin, device, work)
    _refuse_lacking_weights(twin, footprint)
    ways = Ways(lambda: _marked_if_late(footprint.ways))
    return replace(footprint, ways=ways, dtype=dtype_name(twin.built.compute_dtype))


def _refuse_lacking_weights(twin: Twin, footprint: PassFootprint) -> None:
    """Of a GGUF file, if the pass uses them. Published safetensors files lack some that do no harm."""
    for built, file in zip(twin.built.files, twin.recipe.files, strict=True):
        if built.lacking and file.weights.header.is_gguf and not twin.recipe.is_stock:
            used = next(iter(footprint.ways)).layers
            if name := next(
                (each for each in built.lacking if each.rpartition(".")[0] in (used or ())), None
            ):
                cause = f"{file.title} lacks the weight {plain_name(name)}, which its model needs."
                raise StagehandError(f"{cause} Download it again, or get another build.", "bad_file")


def _marked_if_late(ways: Iterable[WorkingMemory]) -> Iterator[WorkingMemory]:
    """Once a trace has been given up, a way by formula is the last, and no ladder is known to be complete."""
    pace, way = current_pace(), WorkingMemory()
    for way in ways:
        is_last_resort = way.obstacle or (way.way is Way.TILED and way.is_forced)
        if pace.is_late and (way.estimate is not Estimate.TRACED or is_last_resort):
            break
        yield way
    if pace.is_late:
        yield replace(way, estimate=Estimate.FORMULA, least_bytes=0, obstacle="", is_late=True)


def idle_layers(twin: Twin, working: WorkingMemory) -> frozenset[str]:
    """Not for samplers: a layer that only some steps run would be read from its file for each of them."""
    running = working.layers
    return frozenset(each.name for each in twin.built.layers if running and each.name not in running)


def traced(trace: Trace, way: Way, least_bytes: int, result_bytes: int, host_bytes: int) -> WorkingMemory:
    memory = WorkingMemory(
        Estimate.TRACED, way, trace.peak, trace.layers, least_bytes, result_bytes, host_bytes
    )
    timed = replace(memory, calls=trace.calls, spills=trace.spills, operations=operations_of(trace.calls))
    return repeated(timed, trace.passes)


def repeated(working: WorkingMemory, times: float) -> WorkingMemory:
    return replace(working, operations=working.operations * times, passes=working.passes * times)


def by_formula(size_bytes: float, way: Way, result_bytes: int, host_bytes: int) -> WorkingMemory:
    peak = Peak(int(size_bytes), int(size_bytes))
    return WorkingMemory(Estimate.FORMULA, way, peak, None, 0, result_bytes, host_bytes)


def float_bytes(shape: Sequence[int]) -> int:
    return torch.Size(shape).numel() * 4

"""What all passes have in common."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ...measures import Peak
from ...planning.footprints import Estimate, Way, WorkingMemory
from ...tracing.tracer import Trace
from ...units import TIB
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


def describe_pass(twin: Twin, device: torch.device, work: object) -> PassFootprint:
    """Estimates a pass of any kind of model. `work` is a `Sampling`, an `Encoding` or a `VaePass`."""
    footprint: PassFootprint = twin.recipe.kind.describe(twin, device, work)
    return footprint


def traced(trace: Trace, way: Way, sure_share: float, result_bytes: int, host_bytes: int) -> WorkingMemory:
    """The working memory of a trace, `sure_share` of whose tensors are needed whichever kernels run."""
    least = int(trace.least_bytes * sure_share)
    sizes = least, result_bytes, host_bytes
    return WorkingMemory(Estimate.TRACED, way, trace.peak, trace.layers, *sizes, calls=trace.calls)


def by_formula(size_bytes: float, way: Way, result_bytes: int, host_bytes: int) -> WorkingMemory:
    peak = Peak(int(size_bytes), int(size_bytes))
    return WorkingMemory(Estimate.FORMULA, way, peak, None, 0, result_bytes, host_bytes)


def float_bytes(shape: Sequence[int]) -> int:
    return torch.Size(shape).numel() * 4

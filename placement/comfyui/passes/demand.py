"""What all passes have in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ...planning.footprints import Estimate, Moment, Way, Working
from ...tracing.tracer import Trace
from ...units import TIB

# No machine holds a pass whose input or output alone is this large, so it is not worth a trace.
ABSURD_BYTES = TIB // 4


@dataclass(frozen=True)
class Ways:
    """Each way is traced when the planner first gets to it, however often they are gone through."""

    generate: Callable[[], Iterator[Working]]

    def __iter__(self) -> Iterator[Working]:
        return self.generate()


@dataclass(frozen=True)
class Demand:
    kind: str
    title: str
    ways: Ways | Sequence[Working]
    advice: str = ""


def traced(trace: Trace, way: Way, sure_share: float, result_bytes: int, host_bytes: int) -> Working:
    """`sure_share` of the traced tensors are needed whichever kernels really run."""
    least = int(trace.least_bytes * sure_share)
    return Working(
        Estimate.TRACED, way, trace.peak, trace.layers, least, result_bytes, host_bytes, calls=trace.calls
    )


def by_formula(size_bytes: float, way: Way, result_bytes: int, host_bytes: int) -> Working:
    peak = Moment(int(size_bytes), int(size_bytes))
    return Working(Estimate.FORMULA, way, peak, None, 0, result_bytes, host_bytes)


def float_bytes(shape: Sequence[int]) -> int:
    return torch.Size(shape).numel() * 4

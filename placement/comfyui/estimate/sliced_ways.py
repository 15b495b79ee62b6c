"""The ways to sample in slices, with the largest slices first."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...devices.machine import CPU
from ...measures import Spill
from ...planning.footprints import Estimate, Way, WorkingMemory
from ...slices.evaluator import Caller, Evaluator, Slices
from ...slices.expression import CannotSlice
from ...slices.shelf import Shelf
from ...slices.sliced_pass import SlicedPass
from ...tracing.outline import filled
from ...tracing.replaced_calls import calls_replaced
from ...tracing.tracer import Trace, Tracer
from ..build.twins import Twin
from .sliced_calls import call_in_slices, obstacle_of, sliced_layers

# Wraps a traced step, and gives a dict for what the trace should remember.
Around = Callable[[Any, Tracer], AbstractContextManager[Any]]

# With 32, a slice's own tensors are a tenth of the hidden state, keys and values, so more would gain little.
_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SPILLED = (Slices(32, True), Slices(32, True, 2), Slices(32, True, 8))
_WORTH_SLICING = 0.9  # of the peak
_STOCK = "its model is not from a Stagehand Loader"
_UNTRACED = "its pass cannot be worked out in advance"


def sliced_ways(
    twins: Sequence[Twin],
    device: torch.device,
    uncut: WorkingMemory,
    has_foreign_attention: bool,
    measured: Callable[[Hashable, Around], Trace | None],
    working: Callable[[Way, Trace], WorkingMemory],
) -> Iterator[WorkingMemory]:
    """If slicing is no help, the only way is `uncut` with the reason. The diffusion model's twin is first."""
    twin = twins[0]

    def way_of(slices: Slices) -> WorkingMemory:
        around = partial(_rehearsed, twins, slices, has_foreign_attention)
        found = measured((slices, has_foreign_attention), around)
        if found is None:
            return replace(uncut, obstacle=_UNTRACED)
        findings = filled(found.result)
        if "failure" in findings:
            return replace(uncut, obstacle=findings["failure"])
        plain, shelf_bytes = (
            working(Way.SPILLED if slices.in_ram else Way.SLICED, found),
            findings["shelf_bytes"],
        )
        return replace(
            plain,
            host_bytes=plain.host_bytes + shelf_bytes,
            filling_bytes=shelf_bytes,
            piece=slices,
            slice_tokens=findings["tokens"],
            obstacle=findings["obstacle"],
        )

    def cut(way: WorkingMemory, slices: Slices) -> WorkingMemory:
        return replace(way, piece=slices, slice_tokens=-(-(way.slice_tokens or 0) // slices.count))

    if twin.recipe.is_stock or uncut.estimate is not Estimate.TRACED:
        yield replace(uncut, obstacle=_STOCK if twin.recipe.is_stock else _UNTRACED)
        return
    finest = way_of(Slices(_COUNTS[-1]))
    if not finest.piece or (finest.obstacle and not _is_less(finest, uncut)):
        yield replace(uncut, obstacle=finest.obstacle)
        return
    coarsest = way_of(Slices(_COUNTS[0]))
    for count in _COUNTS if coarsest.piece else _COUNTS[-1:]:
        share = (1 / count - 1 / _COUNTS[-1]) / (1 / _COUNTS[0] - 1 / _COUNTS[-1])
        yield cut(_between(finest, coarsest, share), Slices(count))

    last = finest
    for slices in _SPILLED if device.type not in ("cpu", "mps") else ():
        if (way := way_of(slices)).piece and way.peak.tensor_bytes < last.peak.tensor_bytes:
            yield cut(last := way, slices)


def _is_less(way: WorkingMemory, other: WorkingMemory) -> bool:
    return way.peak.tensor_bytes < _WORTH_SLICING * other.peak.tensor_bytes


def _between(finest: WorkingMemory, coarsest: WorkingMemory, share: float) -> WorkingMemory:
    """The peak is the largest of terms that each grow evenly with a slice's length. So it lies on or under
    the line between two traces, and the sizes between need none of their own."""
    far = coarsest.layers or {}
    layers = {name: peak.towards(far.get(name, peak), share) for name, peak in (finest.layers or {}).items()}
    return replace(finest, peak=finest.peak.towards(coarsest.peak, share), layers=layers)


@contextmanager
def _rehearsed(
    twins: Sequence[Twin], slices: Slices, has_foreign_attention: bool, patcher: Any, tracer: Tracer
) -> Iterator[dict[str, Any]]:
    shelf, models = _TracedShelf(tracer), {"": twins[0], **{each.prefix: each for each in twins[1:]}}
    layers = sliced_layers({prefix: each.built.layers for prefix, each in models.items()}, is_twin=True)
    caller = _Rehearsal(tracer, shelf)
    findings: dict[str, Any] = {"tokens": 0, "obstacle": ""}

    def call(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        sliced = SlicedPass(Evaluator(slices, CPU, caller, shelf if slices.in_ram else None), layers)
        result = call_in_slices(sliced, has_foreign_attention, model, args, kwargs)
        findings["tokens"] = max(findings["tokens"], sliced.recorder.tokens)
        findings["obstacle"] = findings["obstacle"] or obstacle_of(sliced)
        return result

    try:
        with calls_replaced(patcher.model.diffusion_model, call):
            yield findings
    except CannotSlice as error:
        findings["failure"] = str(error)
    findings["shelf_bytes"] = shelf.size_bytes


class _TracedShelf(Shelf):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(CPU)
        self._tracer = tracer
        self.copied_bytes = 0.0

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return self._tracer.mode.uncounted([size_bytes], torch.uint8)

    def download(self, tensor: torch.Tensor, in_ram: torch.Tensor) -> None:
        self.wait(in_ram.numel() * in_ram.itemsize)

    def upload(self, in_ram: torch.Tensor) -> tuple[torch.Tensor, int]:
        return torch.empty(in_ram.shape, dtype=in_ram.dtype), in_ram.numel() * in_ram.itemsize

    def wait(self, copy: int | None) -> None:
        self.copied_bytes += (copy or 0) * self._tracer.repeats


class _Rehearsal(Caller):
    is_rehearsal = True

    def __init__(self, tracer: Tracer, shelf: _TracedShelf) -> None:
        self._tracer, self._shelf = tracer, shelf

    def hold(self, layer: str) -> None:
        self._tracer.hold(layer)

    def let_go(self, layer: str) -> None:
        self._tracer.let_go(layer)

    @contextmanager
    def phase(self, slices: int) -> Iterator[None]:
        operations, copied_bytes = self._tracer.operations, self._shelf.copied_bytes
        yield
        if size_bytes := int(self._shelf.copied_bytes - copied_bytes):
            self._tracer.spills.append(Spill(self._tracer.operations - operations, size_bytes, slices))

    def standing_for(self, slices: float) -> AbstractContextManager[None]:
        return self._tracer.repeated(slices)

"""Running a schedule on real tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..devices import host
from ..devices.machine import CPU
from ..runtime.host_memory import empty_like
from . import operations
from .schedule import Phase, Schedule, Spans
from .tape import Filled, NamedWeight, Step, Value


@dataclass(frozen=True)
class Bands:
    rows: int  # where the picture is tallest
    in_ram: bool = False  # where tensors wait between phases, when a GPU computes


@dataclass(frozen=True)
class Ends:
    """What the player needs from its caller."""

    source: Callable[[int | None, range], torch.Tensor]  # rows of the input along an axis; all of it for None
    weight: Callable[[str], torch.Tensor]
    emit: Callable[[int, int, torch.Tensor], None]  # an output's number, the first row, and the rows
    on_step: Callable[[Step], None]
    on_band: Callable[[float], None]  # the share of the work that is done


class _Kept:
    """A value between phases, in the strips that it was made in."""

    def __init__(self, axis: int | None) -> None:
        self._axis = axis
        self._strips: dict[range, torch.Tensor] = {}

    def add(self, rows: range, tensor: torch.Tensor, device: torch.device) -> None:
        if device == CPU:  # so that the system gets each strip back as it is dropped
            copy = empty_like(tensor)
        else:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        self._strips[rows] = copy.copy_(tensor)

    def read(self, axis: int | None, rows: range) -> torch.Tensor:
        if self._axis is None:
            (whole,) = self._strips.values()
            return whole if axis is None else _cut(whole, axis, 0, rows)
        parts = [
            strip if axis is None else _cut(strip, axis, held.start, shared)
            for held, strip in self._strips.items()
            if (shared := range(max(held.start, rows.start), min(held.stop, rows.stop))) or axis is None
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self._axis)

    def drop_above(self, row: int) -> None:
        if self._axis is not None:
            self._strips = {held: strip for held, strip in self._strips.items() if held.stop > row}


def _cut(tensor: torch.Tensor, axis: int, first: int, rows: range) -> torch.Tensor:
    return tensor.narrow(axis, rows.start - first, len(rows))


class Player:
    def __init__(self, schedule: Schedule, bands: Bands, device: torch.device, ends: Ends) -> None:
        self._schedule, self._bands, self._device, self._ends = schedule, bands, device, ends
        self._kept: dict[Value, _Kept] = {}
        self._outputs = {value: number for number, value in enumerate(schedule.tape.outputs)}

    def play(self) -> None:
        phases, last_reads = self._schedule.phases, self._schedule.last_reads
        for number, phase in enumerate(phases):
            count = phase.band_count(self._bands.rows)
            finished = [value for value in phase.reads if last_reads[value] is phase and value in self._kept]
            steps = (step for step in phase.rules if step.name == "group_norm")
            norms = {step: self._statistics(phase, step, count) for step in steps}
            for index in range(count):
                band = phase.band(index, count) if phase.rules else {}
                self._run(phase, band, norms)
                if index + 1 < count:
                    following = phase.spans(phase.band(index + 1, count))
                    for value in filter(following.__contains__, finished):
                        self._kept[value].drop_above(following[value].start)
                if self._device == CPU:
                    host.trim()
                self._ends.on_band((number + (index + 1) / count) / len(phases))
            for value in finished:
                del self._kept[value]

    def _statistics(self, phase: Phase, step: Step, count: int) -> operations.Statistics:
        (x,) = step.operands
        height = phase.height_of(x)
        spans = (range(height * index // count, height * (index + 1) // count) for index in range(count))
        bands = (self._read(x, phase.axes[x], rows) for rows in spans if rows)
        return operations.statistics(bands, step.get("num_groups"))

    def _run(self, phase: Phase, band: Spans, norms: dict[Step, operations.Statistics]) -> None:
        spans, makes = phase.spans(band) if band else {}, set(phase.makes)
        live: dict[Value, torch.Tensor] = {}
        for index, step in enumerate(phase.steps):
            self._ends.on_step(step)
            for value in step.operands:
                if value not in live:
                    live[value] = self._read(value, phase.axes.get(value), spans.get(value, range(0)))
            if band:
                live[step.results[0]] = self._in_band(phase, step, live, spans, norms)
            else:
                live.update(zip(step.results, self._whole(step, live), strict=True))
            for value in makes.intersection(step.results):
                axis, rows = phase.axes.get(value), band.get(value, range(0))
                made = live[value] if axis is None else _cut(live[value], axis, spans[value].start, rows)
                self._keep(value, axis, rows, made)
            for value in (*step.operands, *step.results):
                if phase.last_uses[value] == index:
                    del live[value]

    def _whole(self, step: Step, live: dict[Value, torch.Tensor]) -> list[torch.Tensor]:
        arguments = _with_tensors(step, lambda value: live[value] if value in live else self._made(value))
        func = step.func
        if step.name == "view":  # its operand may lie differently in memory than when it was recorded
            arguments["self"] = arguments["self"].contiguous()
        made = operations.run(step, func, arguments, self._device)
        made = made if isinstance(made, list | tuple) else [made]
        return [tensor.to(value.dtype) for tensor, value in zip(made, step.results, strict=True)]

    def _in_band(
        self, phase: Phase, step: Step, live: dict[Value, torch.Tensor], spans: Spans, norms: dict[Step, Any]
    ) -> torch.Tensor:
        rule, (result,) = phase.rules[step], step.results
        given = rule.needs(spans[result])

        def tensor_of(value: Value) -> torch.Tensor:
            tensor, first = (
                (live[value], spans.get(value, given).start) if value in live else (self._made(value), 0)
            )
            return _cut(tensor, rule.cut[value], first, given) if value in rule.cut else tensor

        func, arguments, first = rule.call(step, _with_tensors(step, tensor_of), given)
        if step in norms:
            made = operations.group_norm(step, arguments, norms[step])
        else:
            made = operations.run(step, func, arguments, self._device)
        return _cut(made, rule.axis, first, spans[result]).to(result.dtype)

    def _made(self, value: Value) -> torch.Tensor:
        """A value that does not depend on the input."""
        recipe = value.recipe
        if isinstance(recipe, NamedWeight):
            return self._ends.weight(recipe.name)
        if isinstance(recipe, Filled):
            return torch.full((), recipe.number, dtype=value.dtype, device=self._device).expand(value.shape)
        if isinstance(recipe, Step):
            return self._whole(recipe, {})[0]
        assert recipe is not None
        return recipe.to(self._device)

    def _read(self, value: Value, axis: int | None, rows: range) -> torch.Tensor:
        read = self._ends.source if value is self._schedule.tape.source else self._kept[value].read
        return read(axis, rows).to(self._device)

    def _keep(self, value: Value, axis: int | None, rows: range, tensor: torch.Tensor) -> None:
        if value in self._outputs:
            self._ends.emit(self._outputs[value], rows.start, tensor)
        if value in self._schedule.last_reads:
            kept = self._kept.setdefault(value, _Kept(axis))
            kept.add(rows, tensor, CPU if self._bands.in_ram else self._device)


def _with_tensors(step: Step, tensor_of: Callable[[Value], torch.Tensor]) -> dict[str, Any]:
    def convert(argument: Any) -> Any:
        if isinstance(argument, list):
            return [convert(each) for each in argument]
        return tensor_of(argument) if isinstance(argument, Value) else argument

    return {name: convert(argument) for name, argument in step.arguments.items()}

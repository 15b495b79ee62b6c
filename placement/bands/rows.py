"""Which rows of its operands an operation needs for some rows of its result.

An operation with no rule here runs whole, so a gap costs memory and never changes the picture.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .tape import Step, Value

aten = torch.ops.aten

BandCall = tuple[Any, dict[str, Any], int]  # the function, its arguments, and the first row that it gives

CONVOLUTIONS = ("conv2d", "conv3d")
RESHAPES = ("reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
_MAX_PATCH = 4  # a reshape that changes the number of rows by more makes tokens of a picture
_ELEMENTWISE = ("to", "_to_copy", "type_as", "contiguous", "clone", "detach", "alias", "expand_as", "silu")


@dataclass(frozen=True)
class RowRule:
    """Each row comes from the same row of the operands."""

    axis: int  # of the result's rows
    cut: Mapping[Value, int]  # the operands that have rows, each with their axis
    height: int  # of those

    def needs(self, rows: range) -> range:
        return rows

    def call(self, step: Step, arguments: dict[str, Any], given: range) -> BandCall:
        """Rewrites the step for operands that hold only the `given` rows."""
        return step.func, arguments, given.start


@dataclass(frozen=True)
class _Scaled(RowRule):
    """The result has a whole multiple, or a whole fraction, of the operand's rows."""

    result_height: int

    def needs(self, rows: range) -> range:
        start, stop = rows.start * self.height, rows.stop * self.height
        return range(start // self.result_height, -(-stop // self.result_height))

    def call(self, step: Step, arguments: dict[str, Any], given: range) -> BandCall:
        shape = list(step.results[0].shape)
        shape[self.axis] = len(given) * self.result_height // self.height
        x, first = next(iter(arguments.values())), given.start * self.result_height // self.height
        if step.name in RESHAPES:
            return aten.reshape.default, {"self": x, "shape": shape}, first
        if step.name == "expand":
            return step.func, {"self": x, "size": shape}, first
        if step.get("output_size"):
            arguments["output_size"] = shape[2:]
        return step.func, arguments, first


@dataclass(frozen=True)
class _Convolved(RowRule):
    span: int
    stride: int
    padding: tuple[int, ...]

    def needs(self, rows: range) -> range:
        start = rows.start * self.stride - self.padding[-2]
        stop = start + (len(rows) - 1) * self.stride + self.span
        return range(max(0, start // self.stride * self.stride), min(self.height, stop))

    def call(self, step: Step, arguments: dict[str, Any], given: range) -> BandCall:
        if self.stride == 1 and given.start > 0 and given.stop < self.height:
            *depth, rows, columns = self.padding
            return step.func, arguments | {"padding": [*depth, 0, columns]}, given.start + rows
        # Rows that this pads wrongly lie outside those that were asked for.
        return step.func, arguments, given.start // self.stride


@dataclass(frozen=True)
class _Padded(RowRule):
    pad: tuple[int, ...]
    place: int  # of the top's amount in `pad`

    def needs(self, rows: range) -> range:
        top = self.pad[self.place]
        start = min(max(rows.start - top, 0), self.height - 1)
        return range(start, max(min(rows.stop - top, self.height), start + 1))

    def call(self, step: Step, arguments: dict[str, Any], given: range) -> BandCall:
        pad, top = list(self.pad), self.pad[self.place]
        pad[self.place] *= given.start == 0
        pad[self.place + 1] *= given.stop == self.height
        return step.func, arguments | {"pad": pad}, given.start + top - pad[self.place]


def rule_for(step: Step, axes: Mapping[Value, int]) -> RowRule | None:
    """Finds how a step maps rows. `axes` has the axis of rows for each earlier value, where known."""
    if len(step.results) != 1 or not step.operands:
        return None
    if spatial := _SPATIAL.get(step.name):
        x = next(step.values())
        rule = spatial(step, x) if len(x.shape) >= 4 else None
    elif x := next((each for each in step.operands if each in axes), None):  # type: ignore[assignment]
        is_elementwise = step.name in _ELEMENTWISE or torch.Tag.pointwise in step.func.tags
        find = _elementwise if is_elementwise else _BY_AXIS.get(step.name)
        rule = find(step, x, axes[x]) if find else None
    else:
        return None
    if rule is None or rule.height < 2:
        return None
    agrees = all(rule.cut.get(each) == axes[each] for each in step.operands if each in axes)
    return rule if agrees else None


def _same(x: Value, axis: int, result_axis: int) -> RowRule:
    return RowRule(result_axis, {x: axis}, x.shape[axis])


def _elementwise(step: Step, x: Value, axis: int) -> RowRule | None:
    from_end, height, shape = axis - len(x.shape), x.shape[axis], step.results[0].shape
    if len(shape) < -from_end or shape[from_end] != height:
        return None
    wide = (each for each in step.values() if len(each.shape) >= -from_end and each.shape[from_end] == height)
    return RowRule(len(shape) + from_end, {each: len(each.shape) + from_end for each in wide}, height)


def _reshaped(step: Step, x: Value, axis: int) -> RowRule | None:
    """Rows stay rows where the dimensions before them hold as many items as before."""
    shape, height, outer = step.results[0].shape, x.shape[axis], math.prod(x.shape[:axis])
    for place, size in enumerate(shape):
        if size > 1 and math.prod(shape[:place]) == outer:
            factor, rest = divmod(max(size, height), min(size, height))
            is_rows = not rest and factor <= _MAX_PATCH and x.dtype == step.results[0].dtype
            return _Scaled(place, {x: axis}, height, size) if is_rows else None
    return None


def _expanded(step: Step, x: Value, axis: int) -> RowRule | None:
    place = axis + len(step.results[0].shape) - len(x.shape)
    return _Scaled(place, {x: axis}, x.shape[axis], x.shape[axis])


def _reordered(step: Step, x: Value, axis: int) -> RowRule | None:
    # Done to a tensor whose every size names its dimension.
    probe = torch.empty(tuple(range(1, len(x.shape) + 1)), device="meta")
    return _same(x, axis, step.func(**step.arguments | {"self": probe}).shape.index(axis + 1))


def _along_other_dimensions(step: Step, x: Value, axis: int) -> RowRule | None:
    """For an operation on the dimensions in `dim`, which it may remove."""
    shape, dims = step.results[0].shape, step.get("dim")
    if step.name == "slice" and shape == x.shape:
        return _same(x, axis, axis)
    if dims in (None, []):
        return None
    dims = [dim % len(x.shape) for dim in (dims if isinstance(dims, list) else [dims])]
    removed = sum(dim < axis for dim in dims) if len(shape) < len(x.shape) else 0
    return None if axis in dims else _same(x, axis, axis - removed)


def _normed_over_last_dimensions(step: Step, x: Value, axis: int) -> RowRule | None:
    return _same(x, axis, axis) if axis < len(x.shape) - len(step.get("normalized_shape")) else None


def _joined(step: Step, x: Value, axis: int) -> RowRule | None:
    dim, is_stack = step.get("dim") % len(step.results[0].shape), step.name == "stack"
    if dim == axis and not is_stack:
        return None
    cut = {each: axis for each in step.values() if len(each.shape) == len(x.shape)}
    return RowRule(axis + (is_stack and dim <= axis), cut, x.shape[axis])


def _convolved(step: Step, x: Value) -> RowRule | None:
    axis, kernel = len(x.shape) - 2, step.get("weight").shape[2:]
    if isinstance(step.get("padding"), str) or step.operands != (x,):
        return None
    stride, padding, dilation = (
        tuple(sizes) * (len(kernel) // len(sizes))
        for sizes in map(step.get, ("stride", "padding", "dilation"))
    )
    span = (kernel[-2] - 1) * dilation[-2] + 1
    rule = _Convolved(axis, {x: axis}, x.shape[axis], span, stride[-2], padding)
    return rule if padding[-2] < span else None


def _padded(step: Step, x: Value) -> RowRule | None:
    axis, pad = len(x.shape) - 2, tuple(step.get("pad"))
    if len(pad) < 4 or not any(pad[2:4]):
        return _same(x, axis, axis)
    is_local = step.get("mode") in (None, "constant", "replicate") and min(pad) >= 0
    return _Padded(axis, {x: axis}, x.shape[axis], pad, 2) if is_local else None


def _upsampled(step: Step, x: Value) -> RowRule | None:
    axis, height = len(x.shape) - 2, step.results[0].shape[-2]
    factors = step.get("scale_factors")
    if height % x.shape[axis] or (factors and factors[-2] != height // x.shape[axis]):
        return None
    return _Scaled(axis, {x: axis}, x.shape[axis], height) if step.func._overloadname == "vec" else None


def _group_normed(step: Step, x: Value) -> RowRule | None:
    """Its statistics are those of the whole picture, which the player gathers first."""
    return _same(x, len(x.shape) - 2, len(x.shape) - 2) if step.operands == (x,) else None


# These have their rows where a picture has them.
_SPATIAL: dict[str, Callable[[Step, Value], RowRule | None]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolved),
    **dict.fromkeys(("pad", "constant_pad_nd"), _padded),
    **dict.fromkeys((f"upsample_nearest{n}d" for n in (2, 3)), _upsampled),
    **dict.fromkeys((f"_upsample_nearest_exact{n}d" for n in (2, 3)), _upsampled),
    "group_norm": _group_normed,
}
_BY_AXIS: dict[str, Callable[[Step, Value, int], RowRule | None]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(("permute", "transpose", "movedim"), _reordered),
    **dict.fromkeys(("slice", "narrow", "select", "repeat_interleave"), _along_other_dimensions),
    **dict.fromkeys(("mean", "sum", "linalg_vector_norm"), _along_other_dimensions),
    **dict.fromkeys(("layer_norm", "rms_norm"), _normed_over_last_dimensions),
    **dict.fromkeys(("cat", "stack"), _joined),
    "expand": _expanded,
}

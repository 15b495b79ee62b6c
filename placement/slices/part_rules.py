"""The rules of operations that keep their operands' axes, cut them or join them."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from .boxes import Box, shape_of, with_range
from .expression import Expression, Needs, Rule

Axes = Sequence[int | None]  # for each axis of an operand, the result's axis that it goes along with


@dataclass(eq=False)
class _Aligned(Rule):
    function: Callable[..., torch.Tensor]
    shape: tuple[int, ...]
    followed: set[int]  # the result's axes that can be cut
    operands: list[list[int | range]]  # for each axis, the result's axis or else all its indices

    def widened(self, box: Box) -> Box:
        return tuple(box[axis] if axis in self.followed else range(n) for axis, n in enumerate(self.shape))

    def needs(self, box: Box) -> Needs:
        return [
            (position, tuple(box[each] if isinstance(each, int) else each for each in axes))
            for position, axes in enumerate(self.operands)
        ]

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        result, shape = self.function(*parts), shape_of(box)
        return result if result.shape == shape else result.expand(shape)


def aligned(
    function: Callable[..., torch.Tensor],
    operands: Sequence[Expression],
    shape: Sequence[int],
    dtype: torch.dtype,
    whole: Container[int] = (),
    axes: Sequence[Axes] | None = None,
) -> Expression:
    """An operation that treats each index by itself, but on the result's `whole` axes.

    Without `axes`, the operands are broadcast. An operand's axis that goes along with none is needed whole.
    """
    followed = {axis for axis in range(len(shape)) if axis not in whole}
    axes = axes or [range(len(shape) - len(each.shape), len(shape)) for each in operands]
    maps = [
        [
            axis if axis is not None and axis in followed and size > 1 else range(size)
            for size, axis in zip(operand.shape, own, strict=True)
        ]
        for operand, own in zip(operands, axes, strict=True)
    ]
    return Expression(shape, dtype, _Aligned(function, tuple(shape), followed, maps), operands)


def broadcast(source: Expression, shape: Sequence[int], dtype: torch.dtype | None = None) -> Expression:
    """The same values, repeated to that shape and cast to that dtype."""
    wanted = dtype or source.dtype
    return aligned(lambda part: part.to(wanted), [source], shape, wanted)


def permuted(source: Expression, order: Sequence[int]) -> Expression:
    shape = [source.shape[axis] for axis in order]
    axes = [list(order).index(axis) for axis in range(len(order))]
    return aligned(lambda part: part.permute(*order), [source], shape, source.dtype, axes=[axes])


@dataclass(eq=False)
class _Cut(Rule):
    axis: int
    indices: range

    def needs(self, box: Box) -> Needs:
        wanted = self.indices[box[self.axis].start : box[self.axis].stop]
        return [(0, with_range(box, self.axis, range(wanted[0], wanted[-1] + 1)))]

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        step = self.indices.step
        return parts[0] if step == 1 else parts[0][(slice(None),) * self.axis + (slice(None, None, step),)]


def cut(source: Expression, axis: int, indices: range) -> Expression:
    if indices == range(source.shape[axis]):
        return source
    shape = (*source.shape[:axis], len(indices), *source.shape[axis + 1 :])
    return Expression(shape, source.dtype, _Cut(axis, indices), [source])


@dataclass(eq=False)
class _Joined(Rule):
    axis: int
    borders: list[int]
    dtype: torch.dtype

    def needs(self, box: Box) -> Needs:
        wanted = box[self.axis]
        return [
            (position, with_range(box, self.axis, shared))
            for position, (start, stop) in enumerate(pairwise(self.borders))
            if (shared := range(max(start, wanted.start) - start, min(stop, wanted.stop) - start))
        ]

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        return (parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)).to(self.dtype)


def joined(sources: Sequence[Expression], axis: int, dtype: torch.dtype) -> Expression:
    borders = [0, *accumulate(each.shape[axis] for each in sources)]
    shape = (*sources[0].shape[:axis], borders[-1], *sources[0].shape[axis + 1 :])
    return Expression(shape, dtype, _Joined(axis, borders, dtype), sources)

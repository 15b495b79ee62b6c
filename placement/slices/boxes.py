"""A part of a tensor: one range of indices for each axis."""

import math
from collections.abc import Iterable, Sequence

import torch

Box = tuple[range, ...]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def with_range(box: Box, axis: int, indices: range) -> Box:
    return (*box[:axis], indices, *box[axis + 1 :])


def overlap(one: Box, other: Box) -> Box | None:
    shared = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return shared if all(shared) else None


def contains(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def merged(boxes: Iterable[Box]) -> list[Box]:
    """Boxes that hold the given ones and do not overlap. Neighbours that make a box together become one."""
    found: list[Box] = []
    for box in dict.fromkeys(boxes):
        while (other := next((each for each in found if _belong_together(each, box)), None)) is not None:
            found.remove(other)
            box = _around(box, other)
        found.append(box)
    return found


def part_of(tensor: torch.Tensor, held: Box, wanted: Box) -> torch.Tensor:
    """A view of the `wanted` part, where `tensor` is the `held` part."""
    for axis, (outer, inner) in enumerate(zip(held, wanted, strict=True)):
        if outer != inner:
            tensor = tensor.narrow(axis, inner.start - outer.start, len(inner))
    return tensor


def _around(one: Box, other: Box) -> Box:
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def _belong_together(one: Box, other: Box) -> bool:
    return overlap(one, other) is not None or volume(_around(one, other)) == volume(one) + volume(other)

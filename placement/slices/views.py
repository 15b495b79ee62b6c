"""Views as steps that can be taken both ways: to read through them, and to write through them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .expression import CannotSlice, Expression
from .part_rules import aligned, broadcast, cut, joined, permuted
from .reshaping import reshaped

_SAME = {"alias", "detach", "lift_fresh"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}


class View(NamedTuple):
    read: Callable[[Expression], Expression]
    # From the viewed expression and the view's new values, to the viewed expression's new values.
    write: Callable[[Expression, Expression], Expression]


def views_of(
    name: str, given: dict[str, Any], base: torch.Tensor, made: Sequence[torch.Tensor]
) -> list[View]:
    """The view that leads from `base` to each result of an operation."""
    first = made[0]
    if name in _SAME:
        return [View(lambda source: source, lambda _, new: new)]
    if name in _RESHAPES and first.dtype == base.dtype:
        return [_reshape(first.shape)]
    if name == "expand":
        return [_reshape(first.shape) if first.numel() == base.numel() else _expand(first.shape)]
    if name in ("view_as_complex", "view_as_real"):
        return [View(_complex_or_real, lambda _, new: _complex_or_real(new))]
    if name in ("permute", "transpose", "t"):
        return [_permute(_order(given, base.ndim))]
    if name not in ("slice", "select", "split", "split_with_sizes", "unbind"):
        raise CannotSlice(f"it takes a view with {name}")

    axis = given["dim"] % base.ndim
    indices = range(base.shape[axis])
    if name == "slice":
        return [_cut(axis, indices[given["start"] : given["end"] : given["step"]], first.shape)]
    start = indices[given["index"]] if name == "select" else 0
    views = []
    for each in made:
        length = each.shape[axis] if each.ndim == base.ndim else 1
        views.append(_cut(axis, range(start, start + length), each.shape))
        start += length
    return views


def _reshape(shape: Sequence[int]) -> View:
    return View(partial(reshaped, shape=shape), lambda old, new: reshaped(new, old.shape))


def _expand(shape: Sequence[int]) -> View:
    def write(old: Expression, new: Expression) -> Expression:
        raise CannotSlice("it writes to an expanded tensor")

    return View(partial(broadcast, shape=shape), write)


def _order(given: dict[str, Any], ndim: int) -> list[int]:
    if "dims" in given:
        return [axis % ndim for axis in given["dims"]]
    order = list(range(ndim))
    if order:
        one, other = given.get("dim0", 0), given.get("dim1", -1)
        order[one], order[other] = order[other], order[one]
    return order


def _permute(order: list[int]) -> View:
    back = [order.index(axis) for axis in range(len(order))]
    return View(partial(permuted, order=order), lambda _, new: permuted(new, back))


def _cut(axis: int, indices: range, shape: Sequence[int]) -> View:
    def write(old: Expression, new: Expression) -> Expression:
        if indices.step > 1:
            raise CannotSlice("it writes to a view with gaps")
        new = reshaped(new, cut(old, axis, indices).shape)
        before, after = range(indices.start), range(indices.stop, old.shape[axis])
        pieces = [cut(old, axis, before)] * bool(before) + [new] + [cut(old, axis, after)] * bool(after)
        return joined(pieces, axis, old.dtype)

    return View(lambda source: reshaped(cut(source, axis, indices), shape), write)


def _complex_or_real(source: Expression) -> Expression:
    shape, dtype = source.shape, source.dtype
    if dtype.is_complex:
        axes: list[int | None] = list(range(len(shape)))
        return aligned(torch.view_as_real, [source], (*shape, 2), dtype.to_real(), [len(shape)], [axes])
    axes = [*range(len(shape) - 1), None]
    return aligned(_as_complex, [source], shape[:-1], dtype.to_complex(), axes=[axes])


def _as_complex(part: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(part.contiguous())

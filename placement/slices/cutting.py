"""Choosing the slices that an expression is computed in."""

from collections.abc import Sequence
from dataclasses import dataclass

from .boxes import Box, overlap, volume, whole_box, with_range
from .demand import Demand, demand_of
from .expression import Expression
from .leaves import InStrips

_MAX_ITEMS = 16  # a longer first axis is no batch


@dataclass(frozen=True)
class Cut:
    boxes: list[Box]
    shared: Expression | None = None  # that every slice needs all over again, unless it is stored first


def choose_cut(targets: Sequence[Expression], count: int, state_values: int) -> Cut:
    """Cuts targets of one shape along the axis on which a slice needs the least, which is that of the tokens.

    Each item of a batch gets `count` slices, or fewer if all its tensors are smaller than the hidden state.
    """
    shape = targets[0].shape
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not axes:
        return Cut([whole_box(shape)])

    def items(axis: int) -> list[Box]:
        box, is_batch = whole_box(shape), axis > 0 and shape[0] <= _MAX_ITEMS
        return [with_range(box, 0, range(n, n + 1)) for n in range(shape[0])] if is_batch else [box]

    def demand(axis: int, indices: range) -> Demand:
        return demand_of(targets, with_range(items(axis)[0], axis, indices))

    def volumes(found: Demand) -> list[int]:
        return [sum(map(volume, parts)) for each, parts in found.items() if each.is_pending]

    # From the end, since text comes before the picture's tokens and takes another path.
    lengths = {axis: -(-shape[axis] // count) for axis in axes}
    probes = {axis: demand(axis, range(shape[axis] - lengths[axis], shape[axis])) for axis in axes}
    axis = min(axes, key=lambda each: sum(volumes(probes[each])) + _strips_volume(probes[each]))
    size, last = shape[axis], probes[axis]

    widest = max(volumes(last)) * size * len(items(axis)) // lengths[axis]
    pieces = min(count, -(-count * widest // state_values))
    shared = _latest_shared(demand(axis, range(1)), last) if pieces > 1 else None
    if shared in targets:
        pieces, shared = 1, None
    length = -(-size // pieces)
    spans = [range(start, min(start + length, size)) for start in range(0, size, length)]
    return Cut([with_range(item, axis, span) for item in items(axis) for span in spans], shared)


def _strips_volume(demand: Demand) -> int:
    """A strip comes from RAM whole, however little of it is needed."""
    read = ((each.rule, part) for each, parts in demand.items() for part in parts)
    return sum(
        volume(held)
        for rule, part in read
        if isinstance(rule, InStrips)
        for held, _ in rule.around(part).strips
    )


def _latest_shared(first: Demand, last: Demand) -> Expression | None:
    for expression, parts in first.items():
        pairs = ((one, other) for one in parts for other in last.get(expression, ()))
        if expression.is_pending and any(overlap(*pair) is not None for pair in pairs):
            return expression
    return None

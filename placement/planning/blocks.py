"""A model's blocks, and how many of them each card gets when they are shared out."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from ..measures import Call

_IN_BLOCK = re.compile(r"(.*?\.\d+)\.")


def blocks_of(layers: Sequence[str], calls: Iterable[Call] = ()) -> dict[str, list[int]]:
    """The indices of each block's layers, in the order in which the blocks run.

    A block is a numbered module with layers inside, and inside no other such module.
    """
    names = [found[1] if (found := _IN_BLOCK.match(layer)) else layer for layer in layers]
    blocks: dict[str, list[int]] = {
        name: [] for name, layer in zip(names, layers, strict=True) if name != layer
    }
    for index, name in enumerate(names):
        if name in blocks:
            blocks[name].append(index)
    block_of = dict(zip(layers, names, strict=True))
    called = (block_of.get(call.layer, "") for call in calls)
    return {name: blocks[name] for name in dict.fromkeys((*called, *blocks)) if name in blocks}


def block_counts(sizes: Sequence[int], rooms: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """How many blocks each card takes in turn. None gets more than it has room for, unless one must."""
    counts, left = [], list(sizes)
    targets = _targets(sum(sizes), rooms, speeds)
    for index, room in enumerate(rooms[:-1]):
        later, ends = rooms[index + 1 :], [0, *accumulate(left)]
        wanted = sum(targets[: index + 1]) - sum(sizes) + ends[-1]
        resident = [n for n, end in enumerate(ends) if end <= room and _fit(left[n:], later)]
        count = min(resident or range(len(ends)), key=lambda n: abs(ends[n] - wanted))
        counts.append(count)
        left = left[count:]
    return [*counts, len(left)]


def _targets(total: int, rooms: Sequence[int], speeds: Sequence[float]) -> list[float]:
    """Bytes for each card, by its room times its speed. What fits nowhere goes by speed."""
    if total >= sum(rooms):
        return [
            room + (total - sum(rooms)) * speed / sum(speeds)
            for room, speed in zip(rooms, speeds, strict=True)
        ]
    targets, left = [0.0] * len(rooms), float(total)
    waiting = sorted((index for index, room in enumerate(rooms) if room), key=speeds.__getitem__)
    while waiting:  # the fastest is the first to be full
        weight = sum(rooms[index] * speeds[index] for index in waiting)
        index = waiting.pop()
        targets[index] = min(rooms[index], left * rooms[index] * speeds[index] / weight)
        left -= targets[index]
    return targets


def _fit(sizes: Sequence[int], rooms: Sequence[int]) -> bool:
    start = 0
    for room in rooms:
        start += sum(end <= room for end in accumulate(sizes[start:]))
    return start == len(sizes)

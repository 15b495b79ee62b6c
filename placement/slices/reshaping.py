"""The rule of a reshape, which merges and splits axes.

Axes fall into groups that hold the same values on both sides. Within a group, a part is a run of values in
row-major order, which both sides can name.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from .boxes import Box, shape_of
from .expression import Expression, Needs, Rule

Sizes = tuple[int, ...]
Runs = list[range]  # one for each group


def reshaped(source: Expression, shape: Sequence[int]) -> Expression:
    if tuple(shape) == source.shape:
        return source
    before, after = zip(*_groups(source.shape, tuple(shape)), strict=True)
    return Expression(shape, source.dtype, _Reshaped(before, after), [source])


@dataclass(eq=False)
class _Reshaped(Rule):
    before: Sequence[Sizes]
    after: Sequence[Sizes]

    def widened(self, box: Box) -> Box:
        return _box_around(self.after, _runs(self.after, box))

    def needs(self, box: Box) -> Needs:
        return [(0, _box_around(self.before, runs)) for runs in self._pieces(box)[1]]

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        shape = shape_of(box)
        if len(parts) == 1 and parts[0].numel() == math.prod(shape):
            return parts[0].reshape(shape)
        group, pieces = self._pieces(box)
        exact = []
        for part, runs in zip(parts, pieces, strict=True):
            held = _runs(self.before, _box_around(self.before, runs))
            part = part.reshape([len(run) for run in held])
            for axis, (outer, inner) in enumerate(zip(held, runs, strict=True)):
                part = part.narrow(axis, inner.start - outer.start, len(inner))
            exact.append(part)
        return (exact[0] if len(exact) == 1 else torch.cat(exact, group)).reshape(shape)

    def _pieces(self, box: Box) -> tuple[int, list[Runs]]:
        """Cuts a run where the operand's rows end, so that a few tokens across two frames need not both."""
        runs = _runs(self.after, box)
        for group, (sizes, run) in enumerate(zip(self.before, runs, strict=True)):
            rows = (math.prod(sizes[axis:]) for axis in range(1, len(sizes)))
            row = next((row for row in rows if run.start // row != (run.stop - 1) // row), 1)
            borders = sorted({run.start, -(-run.start // row) * row, run.stop // row * row, run.stop})
            if len(borders) > 2:
                return group, [
                    [*runs[:group], range(*ends), *runs[group + 1 :]] for ends in pairwise(borders)
                ]
        return 0, [runs]


def _groups(before: Sizes, after: Sizes) -> Iterator[tuple[Sizes, Sizes]]:
    while math.prod(before) > 1:
        left = right = 1
        while (size := math.prod(before[:left])) != (other := math.prod(after[:right])):
            left, right = (left + 1, right) if size < other else (left, right + 1)
        yield before[:left], after[:right]
        before, after = before[left:], after[right:]
    yield before, after  # axes of length 1


def _runs(groups: Sequence[Sizes], box: Box) -> Runs:
    """From the box's first value to its last."""
    runs, ranges = [], iter(box)
    for sizes in groups:
        first = last = 0
        for size, indices in zip(sizes, ranges, strict=False):
            first, last = first * size + indices.start, last * size + indices.stop - 1
        runs.append(range(first, last + 1))
    return runs


def _box_around(groups: Sequence[Sizes], runs: Runs) -> Box:
    """The least box that holds the runs and is made of runs itself."""
    box = []
    for sizes, run in zip(groups, runs, strict=True):
        first, last, row = run.start, run.stop - 1, math.prod(sizes)
        for size in sizes:
            row //= size
            box.append(range(first // row, last // row + 1))
            first, last = (first % row, last % row) if first // row == last // row else (0, row - 1)
    return tuple(box)

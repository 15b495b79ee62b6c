"""Blended tiles, for a pass that bands cannot split. Sizes are the latent's, with any time first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

_WORTH_IT = 0.98  # a split must save at least the rest


@dataclass(frozen=True)
class Axis:
    size: int
    is_time: bool
    count: int = 1

    @property
    def side(self) -> int:
        least, most = (1, 2) if self.is_time else (2, 8)
        overlap = min(most, max(least, self.size // self.count // 3))
        return min(self.size, -(-(self.size - overlap) // self.count) + overlap)

    def spans(self) -> list[range]:
        """Equal tiles, evenly spread."""
        starts = ((self.size - self.side) * index // max(1, self.count - 1) for index in range(self.count))
        return [range(start, start + self.side) for start in starts]

    def finer(self) -> Axis | None:
        tries = (replace(self, count=count) for count in range(self.count + 1, self.size))
        finer = next((each for each in tries if each.side < self.side), None)
        return finer if finer and finer.side >= (3 if self.is_time else 6) else None


Grid = tuple[Axis, ...]


def grids(sizes: Sequence[int], cost: Callable[[Sequence[int]], float]) -> Iterator[Grid]:
    """Ever smaller tiles. Each step makes the cut that saves the most memory for the work that it adds."""
    grid = tuple(Axis(size, is_time=index < len(sizes) - 2) for index, size in enumerate(sizes))

    def saving(finer: Grid) -> float:
        return cost([axis.side for axis in finer]) / cost([axis.side for axis in grid])

    def merit(finer: Grid) -> float:
        added = math.prod(a.side * a.count / (b.side * b.count) for a, b in zip(finer, grid, strict=True))
        return -math.log(saving(finer)) / (max(math.log(added), 0) + 0.01)

    while True:
        finer_axes = enumerate(axis.finer() for axis in grid)
        cuts = ((*grid[:index], finer, *grid[index + 1 :]) for index, finer in finer_axes if finer)
        if not (worthwhile := [each for each in cuts if saving(each) < _WORTH_IT]):
            return
        grid = max(worthwhile, key=merit)
        yield grid


def blend_weights(spans: Sequence[range]) -> list[torch.Tensor]:
    """Along one axis, ramps that add up to one everywhere. So do their products over several axes."""
    total, weights = torch.zeros(spans[-1].stop), []
    for index, span in enumerate(spans):
        rising, weight = torch.arange(1, len(span) + 1), torch.ones(len(span))
        if index:
            weight *= (rising / (spans[index - 1].stop - span.start + 1)).clamp(max=1)
        if index + 1 < len(spans):
            weight *= (rising.flip(0) / (span.stop - spans[index + 1].start + 1)).clamp(max=1)
        total[span.start : span.stop] += weight
        weights.append(weight)
    return [weight / total[span.start : span.stop] for weight, span in zip(weights, spans, strict=True)]

"""Expressions that have their values: real tensors, and results that wait in strips."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .boxes import Box, contains, overlap, part_of, shape_of, volume, whole_box
from .expression import CannotSlice, Expression, Rule
from .shelf import Shelved

Strip = torch.Tensor | Shelved


@dataclass(eq=False)
class Given(Rule):
    """A tensor that the model made for real, and may still write to."""

    tensor: torch.Tensor

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        return part_of(self.tensor, whole_box(self.tensor.shape), box)


@dataclass(eq=False)
class InStrips(Rule):
    strips: list[tuple[Box, Strip]] = field(default_factory=list)

    def around(self, box: Box) -> "InStrips":
        """Only the strips that the box needs, so that the others can go before it is read."""
        return InStrips([each for each in self.strips if overlap(each[0], box) is not None])

    def send_for(self) -> None:
        for _, strip in self.strips:
            if isinstance(strip, Shelved):
                strip.send_for()

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        strips = [(held, each.take() if isinstance(each, Shelved) else each) for held, each in self.strips]
        if len(strips) == 1 and contains(strips[0][0], box):
            return part_of(strips[0][1], strips[0][0], box)
        shared = [overlap(held, box) or () for held, _ in strips]
        if sum(map(volume, shared)) != volume(box):
            raise CannotSlice("it uses a tensor from a step that did not finish")
        result = strips[0][1].new_empty(shape_of(box))
        for (held, strip), part in zip(strips, shared, strict=True):
            part_of(result, box, part).copy_(part_of(strip, held, part))
        return result


def stored(tensor: torch.Tensor) -> Expression:
    """A tensor that nothing else will write to."""
    return Expression(tensor.shape, tensor.dtype, InStrips([(whole_box(tensor.shape), tensor)]))


def tensor_of(expression: Expression) -> torch.Tensor | None:
    """Its values, if they are in one piece on the compute device."""
    rule = expression.rule
    if isinstance(rule, Given):
        return rule.tensor
    strips: Sequence[tuple[Box, Strip]] = rule.strips if isinstance(rule, InStrips) else ()
    if len(strips) == 1 and isinstance(strip := strips[0][1], torch.Tensor):
        return strip if strip.shape == expression.shape else None
    return None

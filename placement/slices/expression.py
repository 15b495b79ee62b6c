"""A tensor that has not been computed: a rule and its operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence

import torch

from .boxes import Box

Needs = list[tuple[int, Box]]  # by the operand's position

_SERIALS = itertools.count()


class CannotSlice(Exception):
    """The pass does something for which its tensors must be real."""


class Rule:
    """How to compute any part of a result from parts of its operands.

    A rule holds no operand, so a slice that waits for its turn keeps alive only the parts that it reads.
    """

    def widened(self, box: Box) -> Box:
        """The least part around `box` that can be computed by itself."""
        return box

    def needs(self, box: Box) -> Needs:
        return []

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        raise NotImplementedError


class Expression:
    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, rule: Rule, operands: Sequence[Expression] = ()
    ) -> None:
        self.shape, self.dtype, self.rule, self.operands = tuple(shape), dtype, rule, tuple(operands)
        self.serial = next(_SERIALS)  # above those of its operands

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_pending(self) -> bool:
        return bool(self.operands)


def upstream(starts: Iterable[Expression], stops: Container[Expression] = ()) -> Iterator[Expression]:
    """The expressions and all that they are computed from, each once, without going into `stops`."""
    waiting = list(starts)
    seen = set(waiting)
    while waiting:
        yield (expression := waiting.pop())
        for operand in expression.operands:
            if operand not in seen and operand not in stops:
                seen.add(operand)
                waiting.append(operand)

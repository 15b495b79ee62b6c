"""Attention: any slice of the queries, against all keys and values of their heads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from .evaluator import Evaluator
from .expression import Expression
from .part_rules import Axes, aligned, cut, joined

# Takes queries, keys, values, the number of heads and a mask or None.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor | None], torch.Tensor]

# With three axes a tensor is (batch, tokens, heads and features), with four (batch, heads, tokens, features).
_TOKENS = {3: 1, 4: 2}
_HEADS = {3: 2, 4: 1}


@dataclass(frozen=True)
class Attention:
    kernel: Kernel
    q: Expression
    k: Expression
    v: Expression
    heads: int
    mask: Expression | None
    joins_heads: bool  # so that its result has three axes

    @property
    def tokens(self) -> int:
        return self.q.shape[_TOKENS[len(self.q.shape)]]

    @property
    def can_be_sliced(self) -> bool:
        q, k, v = self.q.shape, self.k.shape, self.v.shape
        if len(q) not in _TOKENS or not (len(q) == len(k) == len(v) and q[0] == k[0] == v[0]):
            return False
        if len(q) == 4 and q[1] != self.heads:
            return False
        if self.mask is None:
            return True
        # Back ends disagree on a mask of batch by keys, and on one with the heads in its first axis.
        mask = self.mask.shape
        if len(mask) == 2:
            return mask[0] == 1 or mask[0] == self.tokens != q[0]
        return len(mask) in (3, 4) and mask[0] in (1, q[0]) and mask[-2] in (1, self.tokens)

    def result(self, evaluator: Evaluator) -> Expression:
        """Computes the keys and values. The queries wait until a slice of the result is needed."""
        groups = self._groups(evaluator.slices.head_groups)
        if groups == 1 or not self.k.is_pending or not evaluator.is_large(self.k):
            return self._against_whole_keys(evaluator)
        waiting = [self._group(number, groups) for number in range(groups)]
        evaluator.store([each for group in waiting for each in (group.q, group.k, group.v)])
        results = []
        while waiting:
            results.append(waiting.pop(0)._against_whole_keys(evaluator))
            evaluator.store(results[-1:])
        return joined(results, _HEADS[len(results[0].shape)], self.q.dtype)

    @property
    def _key_heads(self) -> int:
        q, k = self.q.shape, self.k.shape
        return k[1] if len(k) == 4 else k[2] * self.heads // q[2]

    def _groups(self, wanted: int) -> int:
        """The fewest that are at least so many and divide the heads evenly."""
        heads = math.gcd(self.heads, self._key_heads)
        return next((groups for groups in range(wanted, heads) if not heads % groups), heads)

    def _group(self, number: int, groups: int) -> "Attention":
        def share(source: Expression, axis: int) -> Expression:
            size = source.shape[axis] // groups
            return cut(source, axis, range(number * size, (number + 1) * size))

        q, k, v = (share(each, _HEADS[len(each.shape)]) for each in (self.q, self.k, self.v))
        mask = self.mask
        if mask and len(mask.shape) == 4 and mask.shape[1] > 1:
            mask = share(mask, 1)
        return replace(self, q=q, k=k, v=v, heads=self.heads // groups, mask=mask)

    def _against_whole_keys(self, evaluator: Evaluator) -> Expression:
        k, v = evaluator.whole([self.k, self.v])
        ndim, heads, kernel = len(k.shape), self.heads, self.kernel
        width = v.shape[3] if ndim == 4 else v.shape[2] // self._key_heads
        batch, tokens = self.q.shape[0], self.tokens
        shape = (batch, tokens, heads * width) if self.joins_heads else (batch, heads, tokens, width)
        along = _TOKENS[len(shape)]

        keys: Axes = [0, *[None] * (ndim - 1)]
        axes: list[Axes] = [[0, along, None] if ndim == 3 else [0, None, along, None], keys, keys]
        operands = [self.q, k, v]
        if self.mask:
            operands.append(self.mask)
            axes.append([*[0, None][: len(self.mask.shape) - 2], along, None])

        def function(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *mask: torch.Tensor) -> torch.Tensor:
            return kernel(q, k, v, heads, mask[0] if mask else None)

        whole = [axis for axis in range(1, len(shape)) if axis != along]
        return aligned(function, operands, shape, self.q.dtype, whole, axes)

"""Sparing a trace most of a row of like blocks.

Once two blocks in turn have made the same calls and left the same memory, the rest are taken to do so too.
Each of them hands on the last result, and the trace gets copies of that block's calls.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils._pytree import tree_leaves

from ..measures import Call
from .replaced_calls import calls_replaced

_LEAST_BLOCKS = 6
_SETTINGS = (int, float, str)


class NotRepeating(Exception):
    """Something happened between two blocks that were left out, so the trace must be made in full."""


class Progress(NamedTuple):
    calls: int
    spills: int
    live_bytes: int


class Account(Protocol):
    """The trace that is being made."""

    calls: list[Call]
    renamed: dict[str, str]  # layers that stand for others in the calls to come

    def progress(self) -> Progress: ...

    def repeat(self, start: Progress, end: Progress, names: Mapping[str, str]) -> None:
        """Adds what happened between those points once more, for layers of other names."""


class _Entry(NamedTuple):
    number: int
    progress: Progress
    shapes: list[Hashable]


class _Row:
    def __init__(self, account: Account, layers: Sequence[Sequence[str]]) -> None:
        """`layers` has the names of each block's layers, in the same order."""
        self._account, self._layers = account, layers
        self._entries: list[_Entry] = []
        self._result: Any = None
        self.is_skipping = False

    def call(self, index: int, block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        entry = _Entry(index, self._account.progress(), [(each.shape, each.dtype) for each in tensors])
        is_next = bool(self._entries) and self._entries[-1].number == index - 1
        is_last = index == len(self._layers) - 1
        if self.is_skipping and not (is_next and entry[1:] == self._entries[-1][1:]):
            raise NotRepeating
        if not is_next:
            self._entries = []
            for name in self._shifted(0):
                self._account.renamed.pop(name, None)
        self._entries.append(entry)
        if not self.is_skipping and self._is_steady():
            self._skip_from(index)
        if not self.is_skipping:
            self._result = None
            self._result = block(*args, **kwargs)
        result = self._result
        if is_last:
            self._result, self.is_skipping = None, False
        return result

    def _is_steady(self) -> bool:
        if len(self._entries) < 3:
            return False
        first, second, third = self._entries[-3:]
        if (second.shapes, second.progress.live_bytes) != (third.shapes, third.progress.live_bytes):
            return False
        calls, names = self._account.calls, self._shifted(1)
        before = calls[first.progress.calls : second.progress.calls]
        expected = [call._replace(layer=names.get(call.layer, call.layer)) for call in before]
        return bool(expected) and expected == calls[second.progress.calls :]

    def _skip_from(self, index: int) -> None:
        account, left = self._account, len(self._layers) - index
        start, end = (entry.progress for entry in self._entries[-2:])
        for distance in range(1, left + 1):
            account.repeat(start, end, self._shifted(distance))
        # A sliced pass has yet to compute the last block that it was given.
        account.renamed |= self._shifted(left)
        self._entries[-1] = self._entries[-1]._replace(progress=account.progress())
        self.is_skipping = True

    def _shifted(self, distance: int) -> dict[str, str]:
        pairs = zip(self._layers, self._layers[distance:], strict=False)
        return {old: new for block, later in pairs for old, new in zip(block, later, strict=True)}


@contextmanager
def repeats_skipped(
    model: torch.nn.Module, layers: Mapping[str, torch.nn.Module], account: Account
) -> Iterator[None]:
    names = {module: name for name, module in layers.items()}
    rows = []
    with ExitStack() as stack:
        for blocks in _like_blocks(model):
            named = [[names[each] for each in block.modules() if each in names] for block in blocks]
            rows.append(row := _Row(account, named))
            for index, block in enumerate(blocks):
                stack.enter_context(calls_replaced(block, partial(row.call, index)))
        yield
    if any(row.is_skipping for row in rows):
        raise NotRepeating


def _like_blocks(model: torch.nn.Module) -> Iterator[list[torch.nn.Module]]:
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(set(module)) == len(module) >= _LEAST_BLOCKS:
            for _, numbered in groupby(enumerate(module), lambda each: _structure(*each)):
                blocks = [block for _, block in numbered]
                if len(blocks) >= _LEAST_BLOCKS and any(blocks[0].children()):
                    yield blocks


def _structure(index: int, block: torch.nn.Module) -> Hashable:
    """Equal for blocks that differ only in their weights' values, and in knowing their own number."""

    def settings(module: torch.nn.Module) -> Iterator[Hashable]:
        for name, value in vars(module).items():
            if isinstance(value, _SETTINGS) and not (value == index and ("id" in name or "index" in name)):
                yield name, value
        for name, weight in module._parameters.items():
            yield name, weight is not None and (type(weight), weight.shape, weight.dtype)

    return tuple((type(module), *settings(module)) for module in block.modules())

"""Running a model whose layers are on several cards. Tensors go to the card of the layer that runs."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _python_dispatch as modes

from ..tracing.replaced_calls import calls_replaced

_TAKE_ANY_DEVICE = (torch.ops.aten.copy_.default, torch.ops.aten.is_set_to.default)


class Crossing(modes.TorchDispatchMode):
    """A module gets its arguments on its own card, and its result stays there. An operation that then meets
    tensors of two cards, as between blocks, has them brought together. So no model needs to know."""

    def __init__(self, home: torch.device) -> None:
        super().__init__()
        self._card = home  # of the last module that was called
        # By the original's storage. What every block takes, such as the text, crosses once.
        self._copies: dict[int, dict[Hashable, torch.Tensor]] = {}
        self._originals: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._written: dict[
            int, bool
        ] = {}  # by storage, for the copies that are a running module's arguments

    @contextmanager
    def on(self, cards: Mapping[torch.nn.Module, torch.device]) -> Iterator[None]:
        with ExitStack() as stack:
            for module, card in cards.items():
                stack.enter_context(calls_replaced(module, partial(self._call, card)))
            # Not `with self`, which also sets globals that an analysis on another thread sets and restores.
            modes._push_mode(self)
            stack.callback(modes._pop_mode)
            stack.callback(self._copies.clear)
            stack.callback(self._originals.clear)
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = _written_by(func, args, kwargs)
        cards = {each.device for each in _on_cards((*args, *kwargs.values()))}
        if len(cards) > 1 and func not in _TAKE_ANY_DEVICE:
            card = written[0].device if written else self._card
            args, kwargs = _moved_arguments(partial(self._copy_on, card), args, kwargs)
        for storage in map(_storage, written):
            self._forget(storage)
        return func(*args, **kwargs)

    def _call(self, card: torch.device, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._card, pairs = card, []

        def bring(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == card or type(tensor) is not torch.Tensor:  # a lazy one crosses slice by slice
                return tensor
            pairs.append((tensor, copy := self._copy_on(card, tensor)))
            self._written[_storage(copy)] = False
            return copy

        args, kwargs = _moved_arguments(bring, args, kwargs)
        with torch.cuda.device(card):  # for kernels from outside torch
            result = call(*args, **kwargs)
        for original, copy in pairs:
            if self._written.pop(_storage(copy), False):  # the caller may count on that
                original.copy_(copy)
        return result

    def _copy_on(self, card: torch.device, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == card or type(tensor) is not torch.Tensor:
            return tensor.to(card)
        storage = _storage(tensor)
        if storage not in self._originals:
            self._originals[storage] = weakref.ref(tensor.untyped_storage(), partial(self._drop, storage))
        copies = self._copies.setdefault(storage, {})
        key = card, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        if key not in copies:
            copies[key] = tensor.to(card)
        return copies[key]

    def _drop(self, storage: int, gone: object) -> None:
        self._copies.pop(storage, None)
        self._originals.pop(storage, None)

    def _forget(self, storage: int) -> None:
        """A write parts an original from its copies, whichever of them gets it."""
        self._copies.pop(storage, None)
        if storage in self._written:
            self._written[storage] = True
            for copies in list(self._copies.values()):
                for key in [key for key, each in copies.items() if _storage(each) == storage]:
                    del copies[key]


def _on_cards(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                yield value
        elif type(value) in (list, tuple):
            yield from _on_cards(value)


def _moved(move: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A container stays the same object unless it holds a tensor that moves, since callees may add to it."""
    if isinstance(value, torch.Tensor):
        return move(value) if value.is_cuda else value
    if type(value) in (list, tuple):
        items = [_moved(move, each) for each in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return value


def _moved_arguments(
    move: Callable[[torch.Tensor], torch.Tensor], args: Any, kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return _moved(move, tuple(args)), {name: _moved(move, each) for name, each in kwargs.items()}


def _written_by(func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    if not func._schema.is_mutable:
        return []
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    return list(_on_cards(given.get(each.name) for each in declared if each.is_write))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if type(tensor) is torch.Tensor else id(tensor)

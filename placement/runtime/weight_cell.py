"""What code gets that reads or writes a slot's placeholder."""

from __future__ import annotations

import weakref
from functools import reduce
from typing import Protocol

import torch

from ..weights.placeholder import Cell
from ..weights.source import Source, Unpacked, cast, uncast
from ..weights.unpacking import unpack
from .host_memory import Allocate, allocate, empty_like


class Owner(Protocol):
    """A slot, as its cells see it."""

    weights: list[Weight]
    device: torch.device

    def read(self, index: int, device: torch.device) -> torch.Tensor: ...

    def take(self, index: int) -> torch.Tensor | None: ...

    def keep_for_pointer(self, values: torch.Tensor) -> bool: ...

    def edited(self) -> None: ...


class Weight(Cell):
    """The cell behind a slot's placeholder: reading it gives what the layer would compute with."""

    def __init__(self, slot: Owner, held: Source, dtype: torch.dtype) -> None:
        super().__init__(cast(held, dtype))
        origin, self._casts = uncast(self.source)
        self.packing = origin.packing if isinstance(origin, Unpacked) else None
        # Rounded, in the dtype that it waits in. GGUF's blocks wait as they are.
        self.held = origin.packed if isinstance(origin, Unpacked) else held
        self._slot = weakref.ref(slot)

    def read(self, device: torch.device) -> torch.Tensor:
        slot = self._owner()
        if slot is None:
            return super().read(device)
        taken = self._taken(device)
        return slot.read(slot.weights.index(self), device) if taken is None else taken

    def export(self, device: torch.device) -> torch.Tensor:
        taken = self._taken(device)
        return super().export(device) if taken is None else taken

    def keep_for_pointer(self, values: torch.Tensor) -> bool:
        slot = self._owner()
        return bool(slot and slot.keep_for_pointer(values))

    def widened(self, held: torch.Tensor, memory: Allocate = allocate) -> torch.Tensor:
        """Values in the dtype that the layer has. From blocks they are as many rows as those make."""
        if self.packing:
            first, *others = self._casts or [self.source.dtype]
            held = reduce(torch.Tensor.to, others, unpack(held, self.packing, first, memory))
            return held.view(-1, *self.source.shape[1:])
        if held.dtype == self.source.dtype or not held.is_cpu or held.ndim < 2:  # a vector is small
            return held.to(self.source.dtype)
        return empty_like(held, self.source.dtype, memory).copy_(held)

    def write(self, source: Source) -> None:
        self.source, self.held, self.packing = source, source, None
        if slot := self._owner():
            slot.edited()

    def replaced_by(self, source: Source) -> Cell:
        slot = self._owner()
        if slot is None:
            return Cell(source)
        slot.weights[slot.weights.index(self)] = successor = Weight(slot, source, source.dtype)
        slot.edited()
        return successor

    def _taken(self, device: torch.device) -> torch.Tensor | None:
        slot = self._owner()
        return slot.take(slot.weights.index(self)) if slot and slot.device == device else None

    def _owner(self) -> Owner | None:
        slot = self._slot()
        return slot if slot and self in slot.weights else None

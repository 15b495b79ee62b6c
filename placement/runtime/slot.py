"""One parameter or buffer of a module: the placeholder that rests in it, and the copies behind that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from ..devices.machine import CPU
from ..weights.placeholder import Cell, Placeholder
from ..weights.source import Held, Source, Unpacked, cast, uncast
from ..weights.unpacking import unpack
from .host_memory import Allocate, Pinner, allocate, empty_like
from .transfer import copy_to

Merge = Callable[["Slot", torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Patch:
    token: Hashable  # equal tokens merge to equal weights
    merge: Callable[[Slot, torch.Tensor, bool], torch.Tensor]  # told whether it may overwrite the weight


def leaves(tensor: Any) -> list[Any]:
    """The plain tensors inside a quantised one, or the tensor itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [tensor]


class Weight(Cell):
    """The cell behind a slot's placeholder: reading it gives what the layer would compute with."""

    def __init__(self, slot: Slot, held: Source, dtype: torch.dtype) -> None:
        super().__init__(cast(held, dtype))
        origin, self._casts = uncast(self.source)
        self.packing = origin.packing if isinstance(origin, Unpacked) else None
        # Rounded, in the dtype that it waits in. GGUF's blocks wait as they are.
        self.held = origin.packed if isinstance(origin, Unpacked) else held
        self._slot = weakref.ref(slot)

    def read(self, device: torch.device) -> torch.Tensor:
        slot = self._owner()
        return super().read(device) if slot is None else slot.read(slot.weights.index(self), device)

    def widened(self, held: torch.Tensor, memory: Allocate = allocate) -> torch.Tensor:
        """Values in the dtype that the layer has. From blocks they are as many rows as those make."""
        if self.packing:
            first, *others = self._casts or [self.source.dtype]
            held = reduce(torch.Tensor.to, others, unpack(held, self.packing, first, memory))
            return held.view(-1, *self.source.shape[1:])
        if held.dtype == self.source.dtype or not held.is_cpu:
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

    def _owner(self) -> Slot | None:
        slot = self._slot()
        return slot if slot and self in slot.weights else None


class Slot:
    def __init__(
        self, table: dict[str, Any], name: str, held: Sequence[Source], device: torch.device
    ) -> None:
        """Takes over `table[name]`, where `table` is a module's parameters or buffers."""
        built = table[name]
        self.table, self.name = table, name
        self.weights = [
            Weight(self, source, leaf.dtype) for source, leaf in zip(held, leaves(built), strict=True)
        ]
        self.copies: dict[torch.device, list[torch.Tensor]] = {}  # unpatched, in the held dtypes
        self.merged: torch.Tensor | None = None  # patched, on the compute device
        self.patch: Patch | None = None
        self.overlay: Merge | None = None  # changes within a step, so it is merged anew for each call
        self.device = device
        self._built = built
        self._channels_last = built.ndim == 4 and built.stride(1) == 1 < built.stride(3)
        self._bound: torch.Tensor | None = None
        self._make_resting()
        table[name] = self._resting

    @property
    def managed(self) -> bool:
        """False while a tensor that another node put there has the place. That one is left alone."""
        entry = self.table.get(self.name)
        if entry is not None and entry is self._bound:
            return True
        first = entry if isinstance(entry, Placeholder) else leaves(entry)[0]
        return isinstance(first, Placeholder) and first.cell is self.weights[0] and not first.views

    @property
    def held_bytes(self) -> int:
        return sum(weight.held.size_bytes for weight in self.weights)

    @property
    def ready_bytes(self) -> int:
        return sum(weight.source.size_bytes for weight in self.weights)

    @property
    def is_packed(self) -> bool:
        """Unpacked for each call. It is never kept with its patch merged, which is several times larger."""
        return self.weights[0].packing is not None

    @property
    def is_cast(self) -> bool:
        """Whether each call needs a copy in another dtype than it is held in."""
        return self.held_bytes != self.ready_bytes

    @property
    def is_plain(self) -> bool:
        """Not one of ComfyUI's quantised tensors."""
        return not hasattr(self._built, "__tensor_flatten__")

    @property
    def ready(self) -> bool:
        """Whether the layer can compute with a copy as it is."""
        if self.overlay or self.patch or self.is_packed:
            return self.merged is not None and not self.overlay
        return self.device in self.copies and not self.is_cast and not self._channels_last

    def is_on(self, device: torch.device) -> bool:
        return device in self.copies or (device == self.device and self.merged is not None)

    def bytes_on(self, device: torch.device) -> int:
        merged = self.ready_bytes if device == self.device and self.merged is not None else 0
        return merged + (self.held_bytes if device in self.copies else 0)

    def sources(self) -> list[Source]:
        """The nearest unpatched values, in the held dtypes."""
        for device in sorted(self.copies, key=lambda device: device == CPU):
            return [Held(copy) for copy in self.copies[device]]
        return [weight.held for weight in self.weights]

    def hold(self, device: torch.device, pinner: Pinner | None = None) -> None:
        if device == self.device and self.patch and not self.is_packed:
            if self.merged is None:
                self.merged = self._patched(None)
            self.copies.pop(device, None)
        elif device not in self.copies:
            self.copies[device] = [copy_to(source, device, pinner) for source in self.sources()]

    def drop(self, device: torch.device) -> None:
        self.copies.pop(device, None)
        if device == self.device:
            self.merged = None

    def edited(self) -> None:
        self.copies.clear()
        self.merged = None
        self._make_resting()

    def set_patch(self, patch: Patch | None) -> None:
        if not (patch and self.patch and patch.token == self.patch.token):
            self.merged = None
        self.patch = patch

    def compute_on(self, device: torch.device) -> None:
        if device != self.device:
            self.device, self.merged = device, None
            self._make_resting()
        if self.managed:
            self.table[self.name] = self._resting

    def value(
        self, fetched: Sequence[torch.Tensor] | None = None, memory: Allocate = allocate
    ) -> torch.Tensor:
        """What the layer computes with. `fetched` are unpatched values that a stream has brought."""
        value = self._patched(fetched, memory) if self.merged is None else self.merged
        return self.overlay(self, value) if self.overlay else value

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Some rows of a table, on the compute device. The rest is neither read nor cast."""
        weight = self.weights[0]
        row_bytes = weight.held.size_bytes // weight.source.shape[0]
        if self.copies:
            (table,) = self.copies.get(self.device, next(iter(self.copies.values())))
            found = table.view(torch.uint8).view(-1, row_bytes)[indices.to(table.device)]
        else:
            found, source = torch.empty((len(indices), row_bytes), dtype=torch.uint8), weight.held.opened()
            for row, index in zip(found.view(source.dtype), indices.tolist(), strict=True):
                source.read_into(row, index * len(row))
        held = found.to(self.device).view(weight.held.dtype)
        return self._assemble([weight.widened(held.view(-1) if self.is_packed else held)])

    def bind(self, value: torch.Tensor) -> None:
        self.table[self.name] = self._bound = value

    def unbind(self) -> None:
        if self._bound is not None and self.table.get(self.name) is self._bound:
            self.table[self.name] = self._resting
        self._bound = None
        for leaf in self._resting_leaves:
            leaf.exported = None

    def read(self, index: int, device: torch.device) -> torch.Tensor:
        """For code that takes a weight without calling its module."""
        if self.patch or self.overlay:
            values: torch.Tensor = leaves(self.value())[index].detach().to(device)
            return values
        held = self.copies[device][index] if device in self.copies else copy_to(self.sources()[index], device)
        return self._widened(held, self.weights[index])

    def unpatched(self) -> torch.Tensor:
        """A stand-in that no later patch or edit reaches, for merging into other models."""
        return self._stand_in([Cell(weight.source) for weight in self.weights], CPU)

    def _patched(self, fetched: Sequence[torch.Tensor] | None, memory: Allocate = allocate) -> torch.Tensor:
        kept = self.copies.get(self.device)
        held = fetched or kept or [copy_to(each, self.device) for each in self.sources()]
        pairs = zip(held, self.weights, strict=True)
        value = self._assemble(
            [self._widened(each.to(self.device), weight, memory) for each, weight in pairs]
        )
        return self.patch.merge(self, value, held is not kept or self.is_cast) if self.patch else value

    def _widened(self, held: torch.Tensor, weight: Weight, memory: Allocate = allocate) -> torch.Tensor:
        value = weight.widened(held, memory)
        return value.to(memory_format=torch.channels_last) if self._channels_last else value

    def _make_resting(self) -> None:
        self._resting = self._stand_in(self.weights, self.device)
        self._resting_leaves = leaves(self._resting)

    def _stand_in(self, cells: Sequence[Cell], device: torch.device) -> torch.Tensor:
        like = self._built if self._channels_last else None
        with torch.inference_mode():
            return self._assemble([Placeholder(cell, device, like) for cell in cells])

    def _assemble(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        built = self._built
        is_parameter = isinstance(built, torch.nn.Parameter)
        if hasattr(built, "__tensor_flatten__"):
            names, context = built.__tensor_flatten__()
            inner = dict(zip(names, tensors, strict=True))
            packed: torch.Tensor = built.__tensor_unflatten__(inner, context, built.shape, built.stride())
            packed._is_param = is_parameter  # Parameter() would copy the scales
            return packed
        if not is_parameter:
            return tensors[0]
        return torch.nn.Parameter(tensors[0], built.requires_grad and torch.is_inference_mode_enabled())

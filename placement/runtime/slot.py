"""One parameter or buffer of a module: the placeholder that rests in it, and the copies behind that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ..devices.machine import CPU
from ..units import MIB
from ..weights.file import keeping_files_open
from ..weights.placeholder import Cell, Placeholder
from ..weights.source import Held, Source
from .forms import Form, Values, bytes_of, form_like, form_of, is_private, leaves, sizes_of, written
from .host_memory import Allocate, allocate, allocate_briefly
from .transfer import copy_to
from .weight_cell import Weight

_MAX_HEAP_BYTES = 4 * MIB  # larger mappings are mostly huge pages, which are quick to fault in

Merge = Callable[["Slot", torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Patch:
    token: Hashable  # equal tokens merge to equal weights
    merge: Callable[[Slot, torch.Tensor, bool], torch.Tensor]  # told whether it may overwrite the weight


class _MergedCopy(NamedTuple):
    """Takes the place of an unpatched copy away from the compute device. The file is the backup."""

    device: torch.device
    values: Values
    made_for: Hashable  # the patch, and the compute device, on which the bits depend too


class Taker(Protocol):
    """Serves code that takes a slot's weight during a pass, without calling its module."""

    def take(self, slot: Slot, index: int) -> torch.Tensor | None:
        """One of its tensors as a call would get it, or None outside a pass."""

    def keep_for_pointer(self, values: torch.Tensor) -> bool: ...


class Slot:
    def __init__(
        self, table: dict[str, Any], name: str, held: Sequence[Source], device: torch.device
    ) -> None:
        """Takes over `table[name]`, where `table` is a module's parameters or buffers."""
        built = table[name]
        self.table, self.name = table, name
        pairs = zip(held, leaves(built), strict=True)
        self.weights = [Weight(self, source, leaf.dtype) for source, leaf in pairs]
        self.copies: dict[torch.device, list[torch.Tensor]] = {}  # unpatched, in the held dtypes
        self.merged: torch.Tensor | None = None  # patched, on the compute device
        self._merged_copy: _MergedCopy | None = None
        self._spare: torch.Tensor | None = None  # an outdated merge in RAM, until the slot is settled again
        self.patch: Patch | None = None
        self.overlay: Merge | None = None  # changes within a step, so it is merged anew for each call
        self.is_edited = False  # by the model or a node, which may do so again after a read ahead
        self.device = device
        self.lender: Slot | None = None  # the same weight of another instance, whose copy in RAM serves
        self.taker: Callable[[], Taker | None] = _nothing
        self.on_change: Callable[[], None] = _nothing  # called when its copies or patches do
        self._ready_value: torch.Tensor | None = None
        self._built = built
        self._assemble = form_of(built, isinstance(built, torch.nn.Parameter), built.requires_grad)
        self._channels_last = built.ndim == 4 and built.stride(1) == 1 < built.stride(3)
        self._bound: torch.Tensor | None = None
        self.is_plain = not hasattr(built, "__tensor_flatten__")  # not one of ComfyUI's quantised tensors
        self._measure()
        self._make_resting()
        table[name] = self._resting

    @property
    def managed(self) -> bool:
        """Whether the module has this weight, and not one that another node put in its place."""
        entry = self.table.get(self.name)
        if entry is not None and entry is self._bound:
            return True
        first = entry if isinstance(entry, Placeholder) else leaves(entry)[0]
        return isinstance(first, Placeholder) and first.cell is self.weights[0] and not first.views

    @property
    def ready(self) -> bool:
        """Whether the layer can compute with a copy as it is."""
        if self.overlay or self.patch or self.is_packed:
            return self.merged is not None and not self.overlay
        if self._ready_value is not None:
            return True
        return self.device in self.copies and not self.is_cast and not self._channels_last

    @property
    def can_wait_merged(self) -> bool:
        """Whether its values with a patch merged fit where the unpatched ones wait."""
        return not (self.is_packed or self.is_cast or self._channels_last)

    @property
    def is_merged(self) -> bool:
        """Whether some device has it with its present patch merged."""
        return self.merged is not None or self._current_merged_copy() is not None

    def devices(self) -> set[torch.device]:
        """The devices that hold a copy of any kind."""
        devices = set(self.copies)
        if self.merged is not None or self._spare is not None:
            devices.add(self.device)
        if self._merged_copy:
            devices.add(self._merged_copy.device)
        return devices

    def bytes_on(self, device: torch.device) -> int:
        has_merge = self.merged is not None or self._spare is not None
        merged = self.ready_bytes if has_merge and device == self.device else 0
        return merged + (self.held_bytes if self.waiting_on(device) else 0)

    def waiting_on(self, device: torch.device) -> Sequence[torch.Tensor]:
        """The tensors of its copy there that take the held bytes, merged or not."""
        if self._merged_copy and self._merged_copy.device == device:
            return self._merged_copy.values.tensors
        return self.copies.get(device, ())

    def tensors_on(self, device: torch.device) -> list[torch.Tensor]:
        """Those of all its copies there."""
        has_merge = self.merged is not None and device == self.device
        return [*self.waiting_on(device), *(leaves(self.merged) if has_merge else ())]

    def relocate(self, device: torch.device, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Puts a copy in the place of each of its tensors there. Whoever has the old one keeps it."""
        self._ready_value = None
        if device in self.copies:
            self.copies[device] = list(map(copy, self.copies[device]))
        if (waiting := self._merged_copy) and waiting.device == device:
            tensors, form = waiting.values
            self._merged_copy = waiting._replace(values=Values(list(map(copy, tensors)), form))
        if self.merged is not None and device == self.device:
            self.merged = form_like(self.merged)([copy(each.detach()) for each in leaves(self.merged)])

    def supply(self, for_compute: bool = True) -> tuple[list[Source], Form | None]:
        """The nearest values, and their form if the patch is in them. Only compute can use such."""
        if for_compute and (copy := self._current_merged_copy()):
            return list(map(Held, copy.values.tensors)), copy.values.merged_form
        if self.lender and not self.copies and self.lender.waiting_on(CPU):
            lent = self.lender._current_merged_copy()
            if (
                lent
                and for_compute
                and self.patch
                and lent.made_for == (self.patch.token, self.lender.device)
            ):
                return list(map(Held, lent.values.tensors)), lent.values.merged_form
            if CPU in self.lender.copies:
                return list(map(Held, self.lender.copies[CPU])), None
        return self._unpatched(), None

    def is_settled_on(self, device: torch.device) -> bool:
        """Whether it has there what it needs to be held there."""
        if device == self.device and self.patch and not self.is_packed:
            return self.merged is not None
        copy = self._current_merged_copy()
        return device in self.copies or (copy is not None and copy.device == device)

    def settle(self, device: torch.device, values: Values) -> None:
        """Keeps values that have arrived. On the compute device the patch is merged into them."""
        if device == self.device and self.patch and not self.is_packed:
            self.merged = self._merge_of(values)
            self.copies.pop(device, None)
            self._spare = None
            self._changed()
        else:
            self.keep(device, values)

    def keep(self, device: torch.device, values: Values) -> None:
        """Keeps unpatched values as they are."""
        self.copies[device], self._spare = list(values.tensors), None
        self._changed()

    def merge_unused_copy(self) -> None:
        """Merges the patch over the copy on the compute device, which no call can have been given yet."""
        values = Values(self.copies.pop(self.device))
        self._changed()
        self.settle(self.device, values)

    def ram_for_merge(self, size_bytes: int) -> torch.Tensor:
        """The last merge's, if that has the size. Small ones are on the heap, which may have pages ready."""
        if self._spare is None or self._spare.nbytes != size_bytes:
            return (allocate_briefly if size_bytes < _MAX_HEAP_BYTES else allocate)(size_bytes)
        spare, self._spare = self._spare, None
        self._changed()
        return bytes_of(spare)

    def merge_into_copy(self) -> None:
        """Merges the patch on the compute device, and writes the result over the copy that is streamed."""
        if not (self.patch and self.can_wait_merged and self.copies) or self._merged_copy:
            return
        device, merged = self._nearest(), self._patched(None)
        if sizes_of(leaves(merged)) == sizes_of(self.copies[device]):
            self._keep_merged(merged, device, list(map(bytes_of, self.copies.pop(device))))

    def download(self, device: torch.device, pinnable: bool) -> bool:
        """Copies what it has on a card to RAM, if RAM has nothing and the file need not be read for it."""
        merged = self.merged if device == self.device and self.can_wait_merged else None
        held = self.copies.get(device) or ([] if merged is None else leaves(merged))
        if self.waiting_on(CPU) or sum(sizes_of(held)) != self.held_bytes:
            return False
        if device in self.copies:
            self.copies[CPU] = [written(allocate(each.nbytes, pinnable), each) for each in held]
            self._changed()
        elif merged is not None and not self._merged_copy:
            self._keep_merged(merged, CPU, [allocate(size, pinnable) for size in sizes_of(held)])
        return bool(self.waiting_on(CPU))

    def take_merged_copy(self, device: torch.device) -> list[torch.Tensor]:
        """Gives up the merged copy if it is on that device, and returns its memory as bytes."""
        if not self._merged_copy or self._merged_copy.device != device:
            return []
        tensors, self._merged_copy = self._merged_copy.values.tensors, None
        self._changed()
        return list(map(bytes_of, tensors))

    def drop(self, device: torch.device) -> None:
        self.copies.pop(device, None)
        self.take_merged_copy(device)
        if device == self.device:
            self.merged = self._spare = None
        self._changed()

    def edited(self) -> None:
        self.is_edited = True
        self.copies.clear()
        self.merged = self._merged_copy = self._spare = None
        self._measure()
        self._changed()
        self._make_resting()

    def set_patch(self, patch: Patch | None) -> None:
        if patch is None:
            self.merged = self._spare = None
        elif not self.patch or patch.token != self.patch.token:
            self._retire_merged()
        if patch or self.patch:
            self.patch = patch
            self._changed()

    def set_overlay(self, overlay: Merge | None) -> None:
        if overlay or self.overlay:
            self.overlay = overlay
            self._changed()

    def compute_on(self, device: torch.device) -> None:
        if device != self.device:
            self.device, self.merged, self._spare = device, None, None
            self._changed()
            self._make_resting()
        if self.managed:
            self.table[self.name] = self._resting

    def value(self, fetched: Values | None = None, memory: Allocate = allocate) -> torch.Tensor:
        """What the layer computes with. `fetched` is what a stream has brought."""
        if self._ready_value is not None and torch.is_inference_mode_enabled():
            return self._ready_value
        value = self._patched(fetched, memory) if self.merged is None else self.merged
        if self.ready and torch.is_inference_mode_enabled():
            self._ready_value = value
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
            with keeping_files_open():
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
        """One tensor's values, with no help from a stream."""
        if self.patch or self.overlay:
            values: torch.Tensor = leaves(self.value())[index].detach().to(device)
            return values
        kept = self.copies.get(device)
        held = kept[index] if kept else copy_to(self._unpatched()[index], device)
        return self._widened(held, self.weights[index])

    def take(self, index: int) -> torch.Tensor | None:
        taker = self.taker()
        return taker.take(self, index) if taker else None

    def keep_for_pointer(self, values: torch.Tensor) -> bool:
        taker = self.taker()
        return bool(taker and taker.keep_for_pointer(values))

    def unpatched(self) -> torch.Tensor:
        """A stand-in that no later patch or edit reaches, for merging into other models."""
        return self._stand_in([Cell(weight.source) for weight in self.weights], CPU)

    def _measure(self) -> None:
        """Notes what each call and each plan asks."""
        self.held_bytes = self.ready_bytes = 0
        self.is_cast = False  # each call needs a copy in another dtype than it is held in
        for weight in self.weights:
            self.held_bytes += weight.held.size_bytes
            self.ready_bytes += weight.source.size_bytes
            self.is_cast |= weight.held.dtype != weight.source.dtype
        # Unpacked for each call. Merged, it would be several times larger.
        self.is_packed = self.weights[0].packing is not None

    def _changed(self) -> None:
        self._ready_value = None
        self.on_change()

    def _unpatched(self) -> list[Source]:
        """The nearest unpatched values, in the held dtypes."""
        if self.copies:
            return [Held(copy) for copy in self.copies[self._nearest()]]
        return [weight.held for weight in self.weights]

    def _nearest(self) -> torch.device:
        return min(self.copies, key=lambda device: (device != self.device, device == CPU))

    def _merge_of(self, values: Values) -> torch.Tensor:
        """On a card it goes where the values were, or it would leave a gap there."""
        merged = self._patched(values, self.ram_for_merge)
        if self.device.type != "cuda" or values.merged_form or not self.can_wait_merged:
            return merged
        is_shared = self.device in self.copies and not all(map(is_private, values.tensors))
        is_in_place = self.is_plain and merged.data_ptr() == values.tensors[0].data_ptr()
        if is_shared or is_in_place or sizes_of(leaves(merged)) != sizes_of(values.tensors):
            return merged
        return form_like(merged)(list(map(written, map(bytes_of, values.tensors), leaves(merged))))

    def _keep_merged(self, merged: torch.Tensor, device: torch.device, buffers: list[torch.Tensor]) -> None:
        assert self.patch is not None
        tensors = [written(*pair) for pair in zip(buffers, leaves(merged), strict=True)]
        values = Values(tensors, form_like(merged))
        self._merged_copy = _MergedCopy(device, values, (self.patch.token, self.device))
        self._changed()

    def _retire_merged(self) -> None:
        """Keeps its RAM for the next merge, unless a node still has it. Fresh pages are slow to fault in."""
        if self.merged is not None:
            values = self.merged.detach() if self.is_plain and self.merged.is_cpu else None
            self.merged = self._ready_value = None
            self._spare = values if values is not None and is_private(values) else None

    def _current_merged_copy(self) -> _MergedCopy | None:
        """An outdated one is kept until its memory is wanted, since the same patch often comes back."""
        copy = self._merged_copy
        return copy if copy and self.patch and copy.made_for == (self.patch.token, self.device) else None

    def _patched(self, fetched: Values | None, memory: Allocate = allocate) -> torch.Tensor:
        kept = self.copies.get(self.device)
        if fetched is None and kept:
            fetched = Values(kept)
        elif fetched is None:
            sources, merged_form = self.supply()
            fetched = Values([copy_to(each, self.device) for each in sources], merged_form)
        held = [each.to(self.device) for each in fetched.tensors]
        if fetched.merged_form:
            return fetched.merged_form(held)
        pairs = zip(held, self.weights, strict=True)
        value = self._assemble([self._widened(*pair, memory) for pair in pairs])
        may_overwrite = fetched.tensors is not kept or self.is_cast
        return self.patch.merge(self, value, may_overwrite) if self.patch else value

    def _widened(self, held: torch.Tensor, weight: Weight, memory: Allocate = allocate) -> torch.Tensor:
        value = weight.widened(held, memory)
        return value.to(memory_format=torch.channels_last) if self._channels_last else value

    def _make_resting(self) -> None:
        self._resting: torch.Tensor = self._stand_in(self.weights, self.device)
        self._resting_leaves = leaves(self._resting)

    def _stand_in(self, cells: Sequence[Cell], device: torch.device) -> torch.Tensor:
        like = self._built if self._channels_last else None
        with nullcontext() if torch.is_inference_mode_enabled() else torch.inference_mode():
            return self._assemble([Placeholder(cell, device, like) for cell in cells])


def _nothing() -> None:
    pass

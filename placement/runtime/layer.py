"""What moves as one: a module's own weights, without those of its children."""

import math
import weakref
from collections.abc import Container
from dataclasses import dataclass

import torch

from ..devices.machine import CPU
from ..planning.footprints import LayerFootprint, TierDevices
from ..units import MIB
from ..weights.unpacking import scratch_bytes
from .arena import aligned
from .slot import Slot

_MAX_FIXTURE_BYTES = MIB
_WIDE_BYTES = torch.float32.itemsize
# ComfyUI merges in up to float32 and holds the weight, the difference and a scaled difference at once.
_MERGE_BYTES_PER_ELEMENT = 12


@dataclass(frozen=True)
class FileTiers:
    """Where the weights that one file gives a model wait."""

    title: str
    devices: TierDevices


class Layer:
    def __init__(
        self, name: str, module: torch.nn.Module, slots: list[Slot], file: FileTiers, only_casts: bool
    ) -> None:
        """`only_casts` says that the module does no more to its weight than cast it to its input's dtype."""
        self.only_casts = only_casts
        self.name = name
        self.module = weakref.ref(module)
        self.all_slots = slots
        self.file = file
        # Only these are known never to keep or return a view of a weight, so only they may borrow a
        # buffer that is reused after the call.
        self.borrows = (
            hasattr(module, "in_features") or isinstance(module, torch.nn.modules.conv._ConvNd)
        ) and next(module.children(), None) is None
        # A bank of experts is taken once for each that a pass needs, in turn with its block's other banks.
        self.is_bank = self.borrows and hasattr(module, "num_experts")
        self.is_table = isinstance(module, torch.nn.Embedding)
        small = sum(slot.ready_bytes for slot in slots) <= _MAX_FIXTURE_BYTES
        self.fixture = small and not self.borrows

    @property
    def slots(self) -> list[Slot]:
        return [slot for slot in self.all_slots if slot.managed]

    def table(self) -> Slot | None:
        """Its one slot, if it is an embedding table of which a call needs only the rows that it looks up."""
        module = self.module()
        if not isinstance(module, torch.nn.Embedding) or module.padding_idx is not None:
            return None
        if len(slots := self.slots) != 1:
            return None
        slot, packing = slots[0], slots[0].weights[0].packing
        if slot.patch or slot.overlay or getattr(module, "weight_function", None) or not slot.is_plain:
            return None
        if packing:
            return None if module.embedding_dim % packing.block_values else slot
        return None if self.fixture else slot

    def narrow_weight(self) -> Slot | None:
        """The slot that the module would itself cast to float32 for a float32 input, in fresh memory."""
        module = self.module()
        casts = self.only_casts and getattr(module, "comfy_cast_weights", False)
        if not casts or "forward" in vars(module):
            return None
        slot = next((slot for slot in self.slots if slot.name == "weight" and slot.is_plain), None)
        return slot if slot and slot.weights[0].source.dtype.itemsize < _WIDE_BYTES else None

    def footprint(self, file: FileTiers, to_patch: Container[str] = ()) -> LayerFootprint:
        """Measures the layer. `to_patch` names weights that will get a patch, as a state dict does."""
        slots = self.slots
        patched = [slot for slot in slots if slot.patch or f"{self.name}.{slot.name}" in to_patch]
        packed = [slot for slot in slots if slot.is_packed]
        by_rows, narrow = not patched and self.table() is not None, self.narrow_weight()
        whole = [] if by_rows else slots
        can_wait_merged = all(slot.can_wait_merged for slot in patched)
        return LayerFootprint(
            name=self.name,
            title=file.title,
            tiers=file.devices,
            held_bytes=sum(slot.held_bytes for slot in slots),
            resident_bytes=sum(
                slot.ready_bytes if slot in patched and slot not in packed else slot.held_bytes
                for slot in slots
            ),
            cast_bytes=sum(aligned(slot.ready_bytes) for slot in whole if slot.is_cast),
            wide_bytes=aligned(_WIDE_BYTES * _numel(narrow)) if narrow else 0,
            unpack_bytes=sum(scratch_bytes(_numel(slot)) for slot in whole if slot.is_packed),
            merge_bytes=sum(_MERGE_BYTES_PER_ELEMENT * slot.table[slot.name].numel() for slot in patched),
            borrows=self.borrows,
            fixture=self.fixture,
            # A merge that can leave the card for RAM needs no other backup than the file.
            prefers_ram=not can_wait_merged or self.bytes_on(CPU) > 0,
            merges_once=not any(slot in packed for slot in patched),
            waits_merged=bool(patched) and can_wait_merged,
            is_table=self.is_table,
            by_rows=by_rows,
        )

    def bytes_on(self, device: torch.device) -> int:
        return sum(slot.bytes_on(device) for slot in self.all_slots)

    def devices(self) -> set[torch.device]:
        return {device for slot in self.all_slots for device in slot.devices()}

    @property
    def is_settled(self) -> bool:
        """Whether each device that has some of it has all that the layer needs there."""
        devices = self.devices()
        return all(slot.is_settled_on(device) for slot in self.slots for device in devices)

    @property
    def is_merged(self) -> bool:
        return all(slot.is_merged for slot in self.slots if slot.patch)

    def tensors_in_ram(self) -> list[torch.Tensor]:
        return [tensor for slot in self.all_slots for tensor in slot.waiting_on(CPU)]

    def drop(self, device: torch.device) -> None:
        for slot in self.all_slots:
            slot.drop(device)


def _numel(slot: Slot) -> int:
    return math.prod(slot.weights[0].source.shape)

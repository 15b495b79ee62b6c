"""RAM that one layer after another is cast into. Faulting in fresh pages takes four times the cast itself."""

from collections.abc import Mapping
from typing import Any

import torch

from ..devices.machine import CPU
from ..units import MIB
from .arena import aligned
from .forms import Values
from .host_memory import Allocate, allocate, allocate_briefly, empty_like
from .layer import Layer
from .slot import Slot

_MAX_HEAP_BYTES = 16 * MIB  # the heap has so many pages ready from the last pass


class CastBuffer:
    """Prepares a layer's values for its call. With a size of 0, as on a GPU, it leaves that to the slots."""

    def __init__(self, planned_bytes: int = 0) -> None:
        self._planned_bytes = planned_bytes
        self._memory: torch.Tensor | None = None
        self._used_bytes = 0
        self._user: Layer | None = None

    def bytes_on(self, device: torch.device) -> int:
        return self._planned_bytes if self._memory is not None and device == CPU else 0

    def widens(self, layer: Layer) -> bool:
        """Whether it makes a cast that the layer's module would make, so that the layer needs its hooks."""
        return bool(self._planned_bytes and layer.narrow_weight())

    def values(
        self, layer: Layer, fetched: Mapping[Slot, Values], args: tuple[Any, ...]
    ) -> dict[Slot, torch.Tensor]:
        """What the layer computes with, until `release`. A layer inside another gets memory of its own."""
        memory: Allocate = allocate
        if self._planned_bytes and self._user is None:
            self._user, self._used_bytes, memory = layer, 0, self._take
        values = {slot: slot.value(fetched.get(slot), memory) for slot in layer.slots}
        is_wide = self._planned_bytes and args and getattr(args[0], "dtype", None) == torch.float32
        if is_wide and (narrow := layer.narrow_weight()) and values[narrow].is_cpu:
            # Exact, so ComfyUI's own cast would give the same.
            wide = empty_like(values[narrow], torch.float32, memory).copy_(values[narrow])
            values[narrow] = torch.nn.Parameter(wide, False)
        return values

    def release(self, layer: Layer) -> None:
        if self._user is layer:
            self._user = None

    def close(self) -> None:
        self._memory = self._user = None

    def _take(self, size_bytes: int) -> torch.Tensor:
        start = self._used_bytes
        if start + size_bytes > self._planned_bytes:
            return allocate(size_bytes)
        if self._memory is None:
            is_small = self._planned_bytes <= _MAX_HEAP_BYTES
            self._memory = (allocate_briefly if is_small else allocate)(self._planned_bytes)
        self._used_bytes += aligned(size_bytes)
        return self._memory[start : start + size_bytes]

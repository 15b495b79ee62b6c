"""Strips that wait in RAM while a card computes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ..runtime.host_memory import allocate


class Shelved:
    def __init__(
        self, shelf: Shelf, buffer: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self._shelf, self._buffer, self._shape, self._dtype = shelf, buffer, shape, dtype
        self._coming: list[tuple[torch.Tensor, Any]] = []

    @cached_property
    def in_ram(self) -> torch.Tensor:
        return self._buffer.view(self._dtype).view(self._shape)

    def send_for(self) -> None:
        """Starts a copy to the card, for one `take`."""
        self._coming.append(self._shelf.upload(self.in_ram))

    def take(self) -> torch.Tensor:
        tensor, arrival = self._coming.pop(0)
        self._shelf.wait(arrival)
        return tensor


class Shelf:
    """Copies on the compute thread. It reuses its buffers, since locking pages is slow."""

    def __init__(self, device: torch.device) -> None:
        self.size_bytes = 0
        self._device = device
        self._free: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        # Card memory that a copy may still be reading: from the last slice, and from this one.
        self._left: list[tuple[torch.Tensor, Any]] = []
        self._leaving: list[tuple[torch.Tensor, Any]] = []

    def put(self, tensor: torch.Tensor) -> Shelved:
        """Takes a contiguous tensor."""
        shelved = self.reserve(tensor.shape, tensor.dtype)
        self._leaving.append((tensor, self.download(tensor, shelved.in_ram)))
        return shelved

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Shelved:
        size_bytes = torch.Size(shape).numel() * dtype.itemsize
        free = self._free[size_bytes]
        if not free:
            free.append(self.allocate(size_bytes))
            self.size_bytes += size_bytes
        buffer = free.pop()
        shelved = Shelved(self, buffer, shape, dtype)
        weakref.finalize(shelved, free.append, buffer).atexit = False
        return shelved

    def end_slice(self) -> None:
        """Lets go of the slice before this one, whose copies have had this one's compute to hide behind."""
        for _, departure in self._left:
            self.wait(departure)
        self._left, self._leaving = self._leaving, []

    def end_pass(self) -> None:
        self._left, self._leaving = [], []

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return allocate(size_bytes)

    def download(self, tensor: torch.Tensor, in_ram: torch.Tensor) -> Any:
        """Starts the copy, and returns what `wait` takes."""
        in_ram.copy_(tensor)

    def upload(self, in_ram: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return in_ram.to(self._device, copy=True), None

    def wait(self, copy: Any) -> None:
        """Makes compute wait for a copy."""


class CudaShelf(Shelf):
    """Copies beside the compute. One stream serves both directions, which orders all uses of a buffer."""

    def __init__(self, card: torch.device, lock_pages: Callable[[torch.Tensor], None]) -> None:
        super().__init__(card)
        self._stream, self._lock_pages = torch.cuda.Stream(card), lock_pages
        # An error may drop a slice whose copy is under way, and its memory must not be reused till then.
        self._arriving: dict[Any, torch.Tensor] = {}

    def end_pass(self) -> None:
        self._stream.synchronize()
        self._arriving.clear()
        super().end_pass()

    def allocate(self, size_bytes: int) -> torch.Tensor:
        self._lock_pages(buffer := allocate(size_bytes, pinnable=True))
        return buffer

    def download(self, tensor: torch.Tensor, in_ram: torch.Tensor) -> Any:
        return self._copy(tensor, in_ram)

    def upload(self, in_ram: torch.Tensor) -> tuple[torch.Tensor, Any]:
        tensor = torch.empty(in_ram.shape, dtype=in_ram.dtype, device=self._device)
        arrival = self._copy(in_ram, tensor)
        self._arriving[arrival] = tensor
        return tensor, arrival

    def wait(self, copy: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(copy)
        self._arriving.pop(copy, None)

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> Any:
        # The compute so far has made a download's values, and was the last to use an upload's memory.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
            return self._stream.record_event()

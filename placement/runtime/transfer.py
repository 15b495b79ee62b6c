"""The only code that differs between devices: allocate, copy, wait."""

from typing import Any

import torch

from ..devices.machine import CPU
from ..planning.budget import STAGING_BYTES
from ..units import KIB
from ..weights.source import Held, Source
from .host_memory import Pinner, allocate

_STAGING_SLOTS = 8
_PIECE_BYTES = STAGING_BYTES // _STAGING_SLOTS
_MIN_STAGING_BYTES = 256 * KIB


def shaped(buffer: torch.Tensor, source: Source) -> torch.Tensor:
    return buffer[: source.size_bytes].view(source.dtype).view(source.shape)


def copy_to(source: Source, device: torch.device, pinner: Pinner | None = None) -> torch.Tensor:
    """A copy in memory of its own, complete on return. The host never holds more than a piece on the way."""
    if device == CPU:
        copy = shaped(allocate(source.size_bytes, pinner), source)
        source.read_into(copy.view(-1), 0)
        return copy
    source = source.opened()
    if isinstance(source, Held):
        return source.tensor.to(device, copy=True, memory_format=torch.contiguous_format)
    copy = torch.empty(source.shape, dtype=source.dtype, device=device)
    flat, step = copy.view(-1), _PIECE_BYTES // source.dtype.itemsize
    scratch = torch.empty(min(step, flat.numel()), dtype=source.dtype, device=CPU)
    for start in range(0, flat.numel(), step):
        piece = scratch[: flat.numel() - start]
        source.read_into(piece, start)
        flat[start : start + step].copy_(piece)
    return copy


class HostLink:
    """Fills an arena in RAM: for the CPU, and for GPUs that take their copies on the compute thread."""

    def __init__(self, arena_bytes: int) -> None:
        self.arena = allocate(arena_bytes)

    def fence(self) -> Any:
        """Marks the compute that must end before memory handed out now is overwritten."""
        return None

    def fill(self, copies: list[tuple[Source, torch.Tensor]], fence: Any) -> Any:
        """Runs on the worker thread. Returns what `wait` needs."""
        for source, out in copies:
            source.read_into(out.view(-1), 0)

    def wait(self, filled: Any) -> None:
        """Makes compute wait for a fill."""

    def close(self) -> None:
        """Returns once nothing is in flight."""


class CudaLink:
    """Fills an arena on the card, on a stream of its own, through a ring of page-locked slots."""

    def __init__(self, arena_bytes: int, card: torch.device, pinner: Pinner) -> None:
        self._card = card
        self.arena = torch.empty(arena_bytes, dtype=torch.uint8, device=card)
        self._compute = torch.cuda.current_stream(card)
        self._copies = torch.cuda.Stream(card)
        # A tight pinned limit shrinks the ring. With none to be had, the slots are ordinary memory.
        allowed = pinner.left_bytes // _MIN_STAGING_BYTES * _MIN_STAGING_BYTES
        self._slots = allocate(min(allowed, STAGING_BYTES) or STAGING_BYTES, pinner).chunk(_STAGING_SLOTS)
        self._emptied: list[torch.cuda.Event | None] = [None] * _STAGING_SLOTS
        self._turn = 0

    def fence(self) -> Any:
        # The first fence also covers the arena's allocation, which belongs to the compute stream.
        current = torch.cuda.current_stream(self._card)
        if current != self._compute:
            current.wait_stream(self._compute)
            self._compute = current
        return current.record_event()

    def fill(self, copies: list[tuple[Source, torch.Tensor]], fence: Any) -> Any:
        with torch.cuda.device(self._card), torch.cuda.stream(self._copies):
            self._copies.wait_event(fence)
            for source, out in copies:
                if isinstance(source, Held) and (source.tensor.is_cuda or source.tensor.is_pinned()):
                    out.copy_(source.tensor, non_blocking=True)
                else:
                    self._stage(source.opened(), out.view(-1))
            return self._copies.record_event()

    def _stage(self, source: Source, out: torch.Tensor) -> None:
        step = self._slots[0].numel() // source.dtype.itemsize
        for start in range(0, out.numel(), step):
            self._turn = (self._turn + 1) % _STAGING_SLOTS
            if emptied := self._emptied[self._turn]:
                emptied.synchronize()
            piece = self._slots[self._turn].view(source.dtype)[: out.numel() - start]
            source.read_into(piece, start)
            out[start : start + step].copy_(piece, non_blocking=True)
            self._emptied[self._turn] = self._copies.record_event()

    def wait(self, filled: Any) -> None:
        torch.cuda.current_stream(self._card).wait_event(filled)

    def close(self) -> None:
        self._copies.synchronize()
        self._compute.synchronize()


Link = HostLink | CudaLink

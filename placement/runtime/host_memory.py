"""Host buffers that the operating system gets back the moment they are dropped, page-locked on request."""

from __future__ import annotations

import contextlib
import logging
import mmap
import sys
from collections.abc import Callable

import torch

from ..devices.machine import CPU
from ..units import KIB

log = logging.getLogger(__name__)

Allocate = Callable[[int], torch.Tensor]

_MIN_MAPPED_BYTES = 256 * KIB
_PORTABLE = 1  # cudaHostRegisterPortable: locked for every card


class _Mapping(mmap.mmap):
    """Anonymous pages. torch's own pinned allocator rounds up to a power of two and never gives back."""

    locked: tuple[int, torch.device] | None = None

    def __del__(self) -> None:
        if self.locked and not sys.is_finalizing():
            address, card = self.locked
            Pinner.locked_bytes -= len(self)
            torch.cuda.synchronize(card)
            torch.cuda.cudart().cudaHostUnregister(address)


class Pinner:
    """Locks pages for one card for as long as the pack's total stays within a limit."""

    locked_bytes = 0

    def __init__(self, card: torch.device, limit_bytes: int) -> None:
        self._card = card
        self._limit_bytes = limit_bytes

    @property
    def left_bytes(self) -> int:
        return max(0, self._limit_bytes - Pinner.locked_bytes)

    def lock(self, mapping: _Mapping, address: int) -> None:
        if len(mapping) > self.left_bytes:
            return
        with torch.cuda.device(self._card):
            if torch.cuda.cudart().cudaHostRegister(address, len(mapping), _PORTABLE) == 0:
                mapping.locked = (address, self._card)
                Pinner.locked_bytes += len(mapping)
                return
            # CUDA keeps the failure for the next kernel launch, so spend it on one that does not matter.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._card).add_(1)
        self._limit_bytes = 0
        log.warning("Stagehand: the driver refused page-locked memory; carrying on with slower copies.")


def allocate(size_bytes: int, pinner: Pinner | None = None) -> torch.Tensor:
    """Uninitialised bytes, aligned to at least 64."""
    mapping = _map(size_bytes) if size_bytes >= _MIN_MAPPED_BYTES else None
    if mapping is None:
        return torch.empty(size_bytes, dtype=torch.uint8, device=CPU)
    # Through a memoryview, so that the mapping cannot be closed under the tensor.
    buffer = torch.frombuffer(memoryview(mapping), dtype=torch.uint8)
    if pinner:
        pinner.lock(mapping, buffer.data_ptr())
    return buffer


def empty_like(
    like: torch.Tensor, dtype: torch.dtype | None = None, memory: Allocate = allocate
) -> torch.Tensor:
    dtype = dtype or like.dtype
    return memory(like.numel() * dtype.itemsize).view(dtype).view(like.shape)


def _map(size_bytes: int) -> _Mapping | None:
    try:
        if sys.platform == "win32":
            return _Mapping(-1, size_bytes)
        mapping = _Mapping(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError:
        return None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)  # far fewer page faults on the first fill
    return mapping

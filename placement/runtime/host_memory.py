"""Host buffers that the operating system gets back the moment they are dropped, and can be page-locked."""

from __future__ import annotations

import contextlib
import mmap
import sys
from collections.abc import Callable

import torch

from ..devices.machine import CPU
from ..units import KIB

Allocate = Callable[[int], torch.Tensor]

_MIN_MAPPED_BYTES = 256 * KIB


class Pages(mmap.mmap):
    """Anonymous pages. torch's own pinned allocator rounds up to a power of two and never gives back."""

    address = 0
    unpin: Callable[[], None] | None = None  # set while they are page-locked

    def __del__(self) -> None:
        if self.unpin and not sys.is_finalizing():
            self.unpin()


def allocate(size_bytes: int, pinnable: bool = False) -> torch.Tensor:
    """Uninitialised bytes, aligned to at least 64. Only whole pages can be locked, however few the bytes."""
    pages = _map(size_bytes) if size_bytes >= (1 if pinnable else _MIN_MAPPED_BYTES) else None
    if pages is None:
        return allocate_briefly(size_bytes)
    # Through a memoryview, so that the mapping cannot be closed under the tensor.
    buffer = torch.frombuffer(memoryview(pages), dtype=torch.uint8)
    if pinnable:
        pages.address = buffer.data_ptr()
        buffer.untyped_storage().stagehand_pages = pages  # type: ignore[attr-defined]
    return buffer


def allocate_briefly(size_bytes: int) -> torch.Tensor:
    """Allocates from the heap, which needs no fresh pages for one temporary after another."""
    return torch.empty(size_bytes, dtype=torch.uint8, device=CPU)


def pages_of(tensor: torch.Tensor) -> Pages | None:
    """The pages that the tensor is in, if they were allocated as pinnable."""
    return getattr(tensor.untyped_storage(), "stagehand_pages", None) if tensor.is_cpu else None


def is_pinned(tensor: torch.Tensor) -> bool:
    pages = pages_of(tensor)
    return pages is not None and pages.unpin is not None


def empty_like(
    like: torch.Tensor, dtype: torch.dtype | None = None, memory: Allocate = allocate
) -> torch.Tensor:
    dtype = dtype or like.dtype
    return memory(like.numel() * dtype.itemsize).view(dtype).view(like.shape)


def _map(size_bytes: int) -> Pages | None:
    try:
        if sys.platform == "win32":
            return Pages(-1, size_bytes)
        pages = Pages(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError:
        return None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # far fewer page faults on the first fill
    return pages

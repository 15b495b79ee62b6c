"""Host buffers that the operating system gets back the moment they are dropped, and can be page-locked."""

from __future__ import annotations

import contextlib
import errno
import mmap
import re
import sys
from collections.abc import Callable, Iterator

import torch

from ..devices.machine import CPU
from ..units import KIB, MIB

Allocate = Callable[[int], torch.Tensor]

_MIN_MAPPED_BYTES = 256 * KIB
_HUGE_PAGE_BYTES = 2 * MIB
# Torch's allocator, C++ on Linux and on Windows, and a thread's stack.
_REFUSAL = re.compile("DefaultCPUAllocator|bad_alloc|bad allocation|can't start new thread")
_COMMIT_LIMIT = 1455  # Windows' "The paging file is too small"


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


def is_refusal(error: BaseException) -> bool:
    """Whether the error is the host's refusal of memory."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) == _COMMIT_LIMIT
    return isinstance(error, MemoryError) or (
        type(error) is RuntimeError and bool(_REFUSAL.search(str(error)))
    )


@contextlib.contextmanager
def unless_refused() -> Iterator[list[bool]]:
    """Ends the block if the host refuses memory, which makes the list true. No error keeps its tensors."""
    refused: list[bool] = []
    try:
        yield refused
    except Exception as error:
        if not is_refusal(error):
            raise
        refused.append(True)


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
        if sys.platform != "linux" or size_bytes < _HUGE_PAGE_BYTES:
            return Pages(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        # Huge pages take far fewer faults on the first fill. Linux aligns only whole multiples for them.
        pages = Pages(-1, size_bytes + -size_bytes % _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        pages.resize(size_bytes)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages

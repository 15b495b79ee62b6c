"""NVIDIA's cards as the driver reports them. Asking it opens no context, and shows hidden cards too."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from .machine import Card

T = TypeVar("T")


def cards() -> list[Card]:
    """Lists the driver's cards, or none without it. No card has a `device`: only torch knows that."""
    try:
        import pynvml
    except ImportError:
        return []
    if not _started(pynvml):
        return []

    def ask(question: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return question(*arguments)
        except pynvml.NVMLError:
            return None

    found = []
    for index in range(ask(pynvml.nvmlDeviceGetCount) or 0):
        handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        if handle is None or (uuid := ask(pynvml.nvmlDeviceGetUUID, handle)) is None:
            continue
        # Under MIG these figures are the whole board's, of which a process gets one slice.
        if (ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            continue
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        processes = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        found.append(
            Card(
                uuid=_text(uuid),
                name=_text(ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"),
                device=None,
                total_bytes=memory and memory.total,
                free_bytes=memory and memory.free,
                foreign_pids=None if processes is None else tuple(sorted({each.pid for each in processes})),
                capability=ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
            )
        )
    return found


def without_own(pids: tuple[int, ...] | None, has_context: bool) -> tuple[int, ...] | None:
    """Drops this process, which in a container may be listed under its number on the host."""
    if pids is None:
        return None
    if has_context and len(pids) == 1:
        return ()
    return tuple(pid for pid in pids if pid != os.getpid())


@functools.cache
def _started(library: Any) -> bool:
    try:
        library.nvmlInit()
    except library.NVMLError:
        return False
    return True


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value

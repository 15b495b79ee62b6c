"""Host RAM."""

import ctypes
import sys

import psutil
import torch

from ..units import GIB

CPU = torch.device("cpu")


def available_bytes() -> int:
    return int(psutil.virtual_memory().available)


def reserve_bytes() -> int:
    """What weights leave free for activations, output frames and the rest of the system."""
    return max(2 * GIB, int(psutil.virtual_memory().total) // 10)


def trim() -> None:
    """glibc keeps freed tensors for itself until it is asked to hand them back."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)

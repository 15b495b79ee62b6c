"""Running a loader without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..devices.machine import CPU
from .file import WeightFile
from .placeholder import DEFERRING, Cell, Placeholder, note_copy
from .source import Zeros, source_of

# Smaller tensors of zeros are usually tables that a constructor goes on to fill.
_MIN_DEFERRED_ZEROS = 1 << 18
_MAKERS = (torch.empty, torch.zeros)


def placeholders(file: WeightFile, starts: str | tuple[str, ...] = "") -> dict[str, torch.Tensor]:
    """A fresh state dict of the tensors whose names start so. Loaders take theirs apart."""
    return {
        name: Placeholder(Cell(source_of(file, name))) if entry.value is None else entry.value.clone()
        for name, entry in file.header.entries.items()
        if name.startswith(starts)
    }


@contextmanager
def deferring() -> Iterator[None]:
    """Makes this thread's new parameters placeholders, and loading into them a note of the source."""
    token = DEFERRING.set(True)
    try:
        with torch.inference_mode(), _EmptyIsDeferred():
            yield
    finally:
        DEFERRING.reset(token)


class _EmptyIsDeferred(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._has_compatible_shallow_copy_type and isinstance(args[0], Placeholder):
            return True  # as the dispatcher would say, for each parameter of each `Module.to`
        if func is torch.Tensor.copy_ and len(args) == 2 and note_copy(*args):
            return args[0]  # likewise, for each that is loaded
        if func in _MAKERS and not kwargs.keys() & {"out", "pin_memory", "memory_format"}:
            with torch._C._DisableTorchDispatch():
                like = func(*args, **{**kwargs, "device": "meta"})
            if func is torch.empty or like.numel() >= _MIN_DEFERRED_ZEROS:
                return Placeholder(Cell(Zeros(like.shape, like.dtype)), CPU)
        return func(*args, **kwargs)

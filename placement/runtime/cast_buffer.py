"""RAM that one layer after another is cast into. Faulting in fresh pages takes four times the cast itself."""

import torch

from .arena import aligned
from .host_memory import Allocate, allocate


class CastBuffer:
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._memory = allocate(size_bytes)
        self._used_bytes = 0
        self._user: object = None

    def lend(self, user: object) -> Allocate:
        """What it gives is valid until `release`. A layer that runs inside another gets memory of its own."""
        if self._user is not None:
            return allocate
        self._user, self._used_bytes = user, 0
        return self._take

    def release(self, user: object) -> None:
        if self._user is user:
            self._user = None

    def _take(self, size_bytes: int) -> torch.Tensor:
        start = self._used_bytes
        if start + size_bytes > self.size_bytes:
            return allocate(size_bytes)
        self._used_bytes += aligned(size_bytes)
        return self._memory[start : start + size_bytes]

"""Timing how long compute stands still for weights."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_MAX_UNREAD = 256  # so many layers stay queued on the card while the oldest is read


class Stopwatch:
    """The host only queues a CUDA card's work and does not wait with it, so there events take the time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._unread: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            start_s = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - start_s
            return
        stream = torch.cuda.current_stream(device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        self._unread.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
        self.collect(keep=_MAX_UNREAD)

    def collect(self, keep: int = 0) -> None:
        """Adds the card's times to `seconds`, but for the latest `keep`."""
        while len(self._unread) > keep:
            start, end = self._unread.popleft()
            end.synchronize()
            self.seconds += start.elapsed_time(end) / 1000

"""Measuring a stage's peak memory on each device."""

import threading
import time
from collections.abc import Collection
from typing import Any

import torch

from ..devices.host import PROCESS
from ..devices.machine import CPU
from .host_memory import unless_refused

# Each sample interrupts compute: every 5 ms, that costs 3% of a step. A long stage's peak lasts longer or
# comes again, so the interval grows with its age.
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_OF_AGE = 0.02, 0.1, 0.01


def used_bytes(device: torch.device) -> int:
    """What the process uses: in RAM its growth, and on a card torch's tensors."""
    if device == CPU:
        return PROCESS.growth_bytes()
    backend = _backend(device)
    if hasattr(backend, "memory_allocated"):
        return int(backend.memory_allocated(device))
    return int(backend.current_allocated_memory()) if hasattr(backend, "current_allocated_memory") else 0


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


class Meter:
    """Torch keeps a card's peak. RAM is sampled, and exact whenever the process sets a new record."""

    def __init__(self) -> None:
        self._record_bytes = PROCESS.high_water_bytes()
        self._sampled = {CPU: used_bytes(CPU)}
        self._counted: set[torch.device] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="stagehand-meter", daemon=True)
        with unless_refused():  # then only the first and last samples are taken
            self._thread.start()

    def include(self, devices: Collection[torch.device]) -> None:
        """Measures these devices too. A card that the stage does not use must not get a context."""
        for device in set(devices) - self._counted - self._sampled.keys():
            if hasattr(_backend(device), "reset_peak_memory_stats"):
                _backend(device).reset_peak_memory_stats(device)
                self._counted.add(device)
            else:
                self._sampled[device] = used_bytes(device)

    def stop(self) -> dict[torch.device, int]:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        self._take_sample()
        return self.peaks()

    def peaks(self) -> dict[torch.device, int]:
        """So far. Any thread may ask."""
        peaks, counted = dict(self._sampled), set(self._counted)
        if (record := PROCESS.high_water_bytes()) > self._record_bytes:
            peaks[CPU] = max(peaks[CPU], record - (PROCESS.idle_bytes or 0))
        return peaks | {device: _backend(device).max_memory_allocated(device) for device in counted}

    def _sample(self) -> None:
        start, seconds = time.perf_counter(), _LEAST_SECONDS
        while not self._stopped.wait(seconds):
            self._take_sample()
            seconds = min(max((time.perf_counter() - start) * _SHARE_OF_AGE, _LEAST_SECONDS), _MOST_SECONDS)

    def _take_sample(self) -> None:
        for device in list(self._sampled):
            self._sampled[device] = max(self._sampled[device], used_bytes(device))

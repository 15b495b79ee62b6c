"""Stand-ins for torch.cuda's streams, events and current device. Work runs at once; only order is kept."""

from __future__ import annotations

import functools
import itertools
import threading
import time

import torch

from . import pinning
from .hardware import Card, DeviceLike, card_of, lock, this_thread
from .ordering import Clock, Timeline


class _Selection(threading.local):
    def __init__(self) -> None:
        self.streams: dict[Card, Stream] = {}


_selected = _Selection()
_stream_ids = itertools.count(1)


class Stream:
    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self.card = card_of(device)
        self.device = self.card.device
        self.device_index = self.card.index
        self.priority = priority
        self.cuda_stream = next(_stream_ids)
        self.timeline = Timeline(f"stream {self.cuda_stream} of {self.device}")
        self._contexts: list[StreamContext] = []
        with lock:
            # Streams come and go over a long run, and a drained one needs no remembering.
            self.card.busy_timelines = {
                t for t in self.card.busy_timelines.copy() if t.tick > t.finished_tick
            }

    def enqueue(self) -> Timeline:
        """Account for one more piece of work. The caller holds the lock."""
        self.timeline.tick += 1
        self.card.busy_timelines.add(self.timeline)
        return self.timeline

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        with lock:
            _wait_on_host(self.timeline.clock())
            self.card.busy_timelines.discard(self.timeline)

    def query(self) -> bool:
        self.synchronize()
        return True

    def __enter__(self) -> Stream:
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._contexts.pop().__exit__()

    def __repr__(self) -> str:
        return f"<{self.timeline.name}>"


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.device: torch.device | None = None
        # Empty until recorded, so waiting on an unrecorded event orders nothing.
        self._clock: Clock = {}
        self._has_timing, self._recorded_s = enable_timing, None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device {stream.device}."
            )
        self.device, self._recorded_s = stream.device, time.perf_counter()
        with lock:
            self._clock = stream.timeline.clock()

    def wait(self, stream: Stream | None = None) -> None:
        with lock:
            (stream or current_stream()).timeline.wait_for(self._clock)

    def synchronize(self) -> None:
        with lock:
            _wait_on_host(self._clock)

    def query(self) -> bool:
        # Having been told that the work is done is as good as having waited for it.
        self.synchronize()
        return True

    def elapsed_time(self, end: Event) -> float:
        """In milliseconds. Work runs at once here, so it is the host's time between the two records."""
        for event in (self, end):
            if not event._has_timing or event._recorded_s is None:
                raise ValueError("Both events must be created with enable_timing=True, and recorded.")
            if any(tick > timeline.finished_tick for timeline, tick in event._clock.items()):
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._recorded_s - self._recorded_s) * 1000


class DeviceContext:
    def __init__(self, device: DeviceLike) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._previous = this_thread.device_index
        set_device(self._device)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        if self._stream is not None:
            # The current card's stream comes last, so that restoring it also restores the device.
            self._previous = (current_stream(self._stream.device), current_stream())
            set_stream(self._stream)

    def __exit__(self, *exception: object) -> None:
        if self._stream is not None:
            for stream in self._previous:
                set_stream(stream)


def current_device() -> int:
    return this_thread.device_index


def set_device(device: DeviceLike) -> None:
    if not (isinstance(device, int) and device < 0):
        this_thread.device_index = card_of(device).index
        # Torch's C++ side resolves a bare "cuda" by its own current device.
        torch._C._accelerator_setDeviceIndex(this_thread.device_index)


def set_stream(stream: Stream) -> None:
    set_device(stream.device_index)
    _selected.streams[stream.card] = stream


def default_stream(device: DeviceLike = None) -> Stream:
    with lock:
        return _default_stream(card_of(device))


def current_stream(device: DeviceLike = None) -> Stream:
    return _selected.streams.get(card_of(device)) or default_stream(device)


def synchronize(device: DeviceLike = None) -> None:
    card = card_of(device)
    with lock:
        while card.busy_timelines:
            _wait_on_host(card.busy_timelines.pop().clock())


@functools.cache
def _default_stream(card: Card) -> Stream:
    stream = Stream(card.index)
    stream.cuda_stream = 0
    stream.timeline.name = f"the default stream of {card.device}"
    return stream


def _wait_on_host(clock: Clock) -> None:
    for timeline, tick in clock.items():
        if tick > timeline.finished_tick:
            timeline.finished_tick = tick
            pinning.finish_transfers(timeline)

"""Vector clocks: which queued work is certain to have finished before which."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

MAX_ACCESSES_PER_STREAM = 4096

Clock = dict["Timeline", int]


class Timeline:
    """The work queued on one stream, numbered in ticks."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tick = 0
        # Shared by all threads, because the locks and queues that order them cannot be seen from here.
        self.finished_tick = 0
        self._awaited: Clock = {}

    def clock(self) -> Clock:
        """Everything that is done once this stream has drained."""
        return {**self._awaited, self: self.tick}

    def wait_for(self, clock: Clock) -> None:
        merged = dict(self._awaited)
        for other, tick in clock.items():
            merged[other] = max(tick, merged.get(other, 0))
        self._awaited = {other: tick for other, tick in merged.items() if tick > other.finished_tick}

    def horizon(self, other: Timeline) -> int:
        """The last tick of `other` that ends before work queued here from now on."""
        if other is self:
            return self.tick
        return max(other.finished_tick, self._awaited.get(other, 0))


class Access(NamedTuple):
    operation: str
    writes: bool
    start: int
    stop: int

    def conflicts_with(self, other: Access) -> bool:
        return (self.writes or other.writes) and self.start < other.stop and other.start < self.stop

    def __str__(self) -> str:
        return f"{self.operation} {'writes' if self.writes else 'reads'} bytes {self.start}:{self.stop}"


class AccessLog:
    """The accesses to one allocation that may still be running, oldest first for each stream."""

    def __init__(self) -> None:
        self._ticks: dict[Timeline, dict[Access, int]] = {}

    def add(self, timeline: Timeline, access: Access) -> None:
        if timeline not in self._ticks:
            self._ticks = {t: ticks for t, ticks in self._ticks.items() if t.tick > t.finished_tick}
            self._ticks[timeline] = {}
        ticks = self._ticks[timeline]
        ticks.pop(access, None)
        ticks[access] = timeline.tick
        if len(ticks) > MAX_ACCESSES_PER_STREAM:
            del ticks[next(iter(ticks))]

    def concurrent_with(self, timeline: Timeline) -> Iterator[tuple[Timeline, Access]]:
        """The accesses that `timeline` has not waited for, newest first."""
        for other, ticks in self._ticks.items():
            horizon = timeline.horizon(other)
            for access, tick in reversed(ticks.items()):
                if tick <= horizon:
                    break
                yield other, access

"""How long a pass takes with some of its layers streamed. The result is a simulation, not a measurement.

Compute, the bus and the readers work side by side. A layer's copy begins when compute has finished with the
range of the arena that it goes to, and compute stands still until the copy has arrived.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..measures import Spill
from ..transfer_sizes import PIECE_BYTES

MAX_LAYERS_AHEAD = 128


@dataclass(frozen=True)
class Rates:
    """Bytes a second, and for compute operations a second."""

    disk: float
    host_copy: float
    bus: float
    compute: float


class Route(Enum):
    """Where a streamed layer waits."""

    PINNED = "pinned"
    PAGEABLE = "pageable"
    DISK = "disk"


class Fetch(NamedTuple):
    size_bytes: int
    route: Route
    start: int  # the operations of the pass before the layer is needed
    end: int  # and before it is done with


@dataclass(frozen=True)
class Traffic:
    """What a pass computes and streams."""

    operations: int  # 0 if that is not known
    fetches: Sequence[Fetch]
    arena_bytes: int
    once: bool = False  # it finds the arena empty, unlike a step that follows another
    spills: Sequence[Spill] = ()


@dataclass(frozen=True)
class PassTime:
    seconds: float
    compute_s: float  # this and the next two are how long each is busy
    bus_s: float
    reading_s: float

    @property
    def least_s(self) -> float:
        """The time with perfect overlap."""
        return max(self.compute_s, self.bus_s, self.reading_s)


def pass_time(traffic: Traffic, rates: Rates) -> PassTime:
    fetches, operations, arena_bytes = traffic.fetches, traffic.operations, traffic.arena_bytes
    read_rates = {Route.PINNED: float("inf"), Route.PAGEABLE: rates.host_copy, Route.DISK: rates.disk}
    ranges: deque[tuple[int, int]] = deque()  # in use: where each begins, and the number of its fetch
    in_use: dict[int, float] = {}  # by number, when compute would be done with it if it never stood still
    freed_at: dict[int, float] = {}
    position = number = 0  # the position runs on as the arena wraps
    stalled = stalled_before = room_at = readers_at = bus_at = 0.0

    for passes_before in range(1 if traffic.once else 2):
        stalled_before = stalled
        for size, route, start, end in fetches:
            due = (passes_before * operations + start) / rates.compute
            for done in [each for each, until in in_use.items() if until <= due]:
                freed_at[done] = in_use.pop(done) + stalled

            if size > arena_bytes or not arena_bytes:
                room_at = due + stalled  # it gets memory of its own when it is called
            else:
                if position % arena_bytes + size > arena_bytes:
                    position += -position % arena_bytes
                oldest_kept = position + size - arena_bytes
                while ranges and (ranges[0][0] < oldest_kept or len(ranges) > MAX_LAYERS_AHEAD):
                    room_at = max(room_at, freed_at.get(ranges.popleft()[1], due + stalled))
                ranges.append((position, number))
                position += size

            bus_at = max(bus_at, room_at) + size / rates.bus
            if route is not Route.PINNED:
                readers_at = max(readers_at, room_at) + size / read_rates[route]
                bus_at = max(bus_at, readers_at + min(size, PIECE_BYTES) / rates.bus)
            stalled = max(stalled, bus_at - due)
            in_use[number] = (passes_before * operations + end) / rates.compute
            number += 1

    compute_s = operations / rates.compute
    bus_s = sum(fetch.size_bytes for fetch in fetches) / rates.bus
    if traffic.spills:
        # The weights share the bus with the slices, and are taken never to hide behind compute.
        stalled += bus_s + sum(_spill_stall_s(each, rates) for each in traffic.spills)
        bus_s += sum(each.size_bytes for each in traffic.spills) / rates.bus
    reading_s = sum(fetch.size_bytes / read_rates[fetch.route] for fetch in fetches)
    return PassTime(compute_s + stalled - stalled_before, compute_s, bus_s, reading_s)


def _spill_stall_s(spill: Spill, rates: Rates) -> float:
    """The first slice's way up and the last one's way down have no compute beside them."""
    copies_s, compute_s = spill.size_bytes / rates.bus, spill.operations / rates.compute
    return max(0.0, copies_s - compute_s) + min(copies_s, compute_s) / spill.slices

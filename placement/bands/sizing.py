"""The memory that the player takes for a schedule, worked out from shapes."""

from dataclasses import dataclass
from itertools import accumulate

from ..measures import Peak
from ..tracing.kernels import Kernels
from . import operations
from .rows import RESHAPES
from .schedule import Phase, Schedule
from .tape import Value


@dataclass(frozen=True)
class BandMemory:
    band: Peak  # on the compute device, if what waits between phases is elsewhere
    waiting_bytes: int  # the most that waits
    together: Peak  # with both on one device

    def towards(self, other: "BandMemory", share: float) -> "BandMemory":
        waiting_bytes = int(self.waiting_bytes + share * (other.waiting_bytes - self.waiting_bytes))
        band, together = self.band.towards(other.band, share), self.together.towards(other.together, share)
        return BandMemory(band, waiting_bytes, together)


def need(schedule: Schedule, rows: int, kernels: Kernels) -> BandMemory:
    band, together, most_waiting = Peak(), Peak(), 0
    strips: dict[Value, int] = {}  # what waits, with the number of strips that it is in
    for phase in schedule.phases:
        count = phase.band_count(rows)
        peak = _peak(phase, count, kernels)
        before = sum(value.size_bytes for value in strips)
        last_read = (value for value in phase.reads if schedule.last_reads[value] is phase)
        finished = {value: strips.pop(value) for value in last_read if value in strips}
        made = {value: count for value in phase.makes if value in schedule.last_reads}
        strips |= made
        # During the last band, a finished value still has that band's strips and one for the halo.
        last = sum(value.size_bytes for value in strips)
        last += sum(int(value.size_bytes * min(1, 1 / count + 1 / own)) for value, own in finished.items())
        waiting = max(before + 2 * sum(value.size_bytes for value in made) // max(count, 2), last)
        band, most_waiting = band.or_more(peak), max(most_waiting, waiting)
        together = together.or_more(Peak(peak.tensor_bytes + waiting, peak.padded_bytes + waiting))
    return BandMemory(band, most_waiting, together)


def _peak(phase: Phase, count: int, kernels: Kernels) -> Peak:
    """Of a band in the middle, which has a halo on both sides."""
    band = {}
    for value in phase.makes if phase.rules else ():
        height = phase.height_of(value)
        rows = -(-height // count)
        band[value] = range((height - rows) // 2, (height - rows) // 2 + rows)
    spans = phase.spans(band) if band else {}

    def size(value: Value) -> int:
        if value not in spans:
            return value.size_bytes
        return value.size_bytes * len(spans[value]) // phase.height_of(value)

    ends = dict(phase.last_uses)
    for step in reversed(phase.steps):
        if step.is_view and step.operands:
            ends[step.operands[0]] = max(ends[each] for each in (step.operands[0], *step.results))
    changes, seen = [0] * (len(phase.steps) + 1), set()
    for index, step in enumerate(phase.steps):
        # Reshaping rows that were cut from a larger tensor makes a copy.
        is_free = step.is_view and not (band and step.name in RESHAPES)
        for value in (*step.operands, *step.results):
            if value not in seen and not (is_free and value in step.results):
                changes[index] += size(value)
                changes[ends[value] + 1] -= size(value)
            seen.add(value)
    tensors = padded = 0
    for step, live in zip(phase.steps, accumulate(changes), strict=False):
        passing, workspace = operations.scratch_bytes(
            step, sum(map(size, step.operands)), size(step.results[0]), kernels
        )
        tensors, padded = max(tensors, live + passing), max(padded, live + passing + workspace)
    return Peak(tensors, padded)

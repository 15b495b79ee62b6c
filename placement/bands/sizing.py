"""The memory that the player takes for a schedule, worked out from shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from ..measures import Peak
from ..tracing.kernels import Kernels
from . import operations
from .schedule import Phase, Schedule
from .tape import Value


@dataclass(frozen=True)
class BandMemory:
    band: Peak  # on the compute device, if what waits between phases is elsewhere
    waiting_bytes: int  # the most that waits
    together: Peak  # with both on one device


def need(schedule: Schedule, rows: int, kernels: Kernels, stretch: float = 1) -> BandMemory:
    """`stretch` is for a video that many times as long, whose further frames repeat the work of these."""
    band, together, most_waiting = Peak(), Peak(), 0
    strips: dict[Value, int] = {}  # what waits, with the number of strips that it is in
    for phase in schedule.phases:
        count = phase.band_count(rows)
        peak = _peak(phase, count, kernels, {schedule.tape.source: stretch})
        before = sum(value.size_bytes for value in strips)
        last_read = (value for value in phase.reads if schedule.last_reads[value] is phase)
        finished = {value: strips.pop(value) for value in last_read if value in strips}
        made = {value: count for value in phase.makes if value in schedule.last_reads}
        strips |= made
        # During the last band, a finished value still has that band's strips and one for the halo.
        last = sum(value.size_bytes for value in strips)
        last += sum(int(value.size_bytes * min(1, 1 / count + 1 / own)) for value, own in finished.items())
        waiting = max(before + 2 * sum(value.size_bytes for value in made) // max(count, 2), last)
        waiting = int(waiting * stretch)
        band, most_waiting = band.or_more(peak), max(most_waiting, waiting)
        together = together.or_more(Peak(peak.tensor_bytes + waiting, peak.padded_bytes + waiting))
    return BandMemory(band, most_waiting, together)


def _peak(phase: Phase, count: int, kernels: Kernels, stretches: Mapping[Value, float]) -> Peak:
    """Of a band in the middle, which has a halo on both sides."""
    band = {}
    for value in phase.makes if phase.rules else ():
        height = phase.height_of(value)
        rows = -(-height // count)
        band[value] = range((height - rows) // 2, (height - rows) // 2 + rows)
    spans = phase.spans(band) if band else {}

    sizes = {value: int(value.size_bytes * stretches.get(value, 1)) for value in phase.last_uses}
    for value in spans.keys() & sizes.keys():  # the others are constants, such as padding
        sizes[value] = sizes[value] * len(spans[value]) // phase.height_of(value)
    changes = [0] * (len(phase.steps) + 1)
    for value, first, last in phase.lives:
        changes[first] += sizes[value]
        changes[last + 1] -= sizes[value]
    tensors = padded = 0
    for step, live in zip(phase.steps, accumulate(changes), strict=False):
        passing, workspace = operations.scratch_bytes(
            step, sum(sizes[each] for each in step.operands), sizes[step.results[0]], kernels
        )
        tensors, padded = max(tensors, live + passing), max(padded, live + passing + workspace)
    return Peak(tensors, padded)

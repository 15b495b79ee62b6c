"""A stage's time from a machine's rates, and those rates from the time that a stage took."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from ..units import GIB, MIB
from .cost import Route, pass_time
from .rates import DISK, LOADING, RateSource, Sample, StageRates, bus_key, preparing_key
from .stage_plan import StagePlan

# Anything less shows fixed costs, and not a rate.
_LEAST_SECONDS = 0.2
_LEAST_BYTES = {LOADING: 128 * MIB, "disk": 128 * MIB, "bus": GIB}
_NOISE = 0.03  # of a pass's compute
_SLOWEST, _FASTEST = 1e7, 1e11  # bytes a second


class Bottleneck(Enum):
    COMPUTE = "compute"
    BUS = "bus"
    DISK = "disk"


@dataclass(frozen=True)
class Duration:
    """The time, by what it is spent waiting for."""

    compute_s: float = 0
    bus_s: float = 0
    disk_s: float = 0
    source: RateSource | None = None

    @property
    def seconds(self) -> float:
        return self.compute_s + self.bus_s + self.disk_s

    @property
    def bottleneck(self) -> Bottleneck:
        parts = dict(zip(Bottleneck, (self.compute_s, self.bus_s, self.disk_s), strict=True))
        return max(parts, key=parts.__getitem__)


def total_of(durations: Iterable[Duration | None]) -> Duration | None:
    """None unless all are known. The sum rests on published rates if any part does."""
    compute_s = bus_s = disk_s = 0.0
    source = None
    for each in durations:
        if each is None:
            return None
        compute_s, bus_s, disk_s = compute_s + each.compute_s, bus_s + each.bus_s, disk_s + each.disk_s
        source = source if source is RateSource.PUBLISHED else each.source or source
    return Duration(compute_s, bus_s, disk_s, source)


def duration_of(
    plan: StagePlan,
    steps: float | None,
    loaded_bytes: int,
    stock_streamed_bytes: int,
    rates: StageRates,
    companions: Sequence[StagePlan] = (),
) -> Duration | None:
    """`loaded_bytes` are read before the first step. ComfyUI streams `stock_streamed_bytes` in each pass."""
    working, streaming = plan.working, rates.streaming
    if steps is None or not (working.operations and streaming.compute):
        return None
    if plan.traffic.operations:
        one = pass_time(plan.traffic, streaming)
        pass_s, compute_s, reading_s, bus_s = one.seconds, one.compute_s, one.reading_s, one.bus_s
    else:  # bands and tiles, whose layers have no operations of their own
        compute_s = working.operations / working.passes / streaming.compute
        reading_s, bus_s = plan.disk_bytes / streaming.disk, plan.streamed_bytes / streaming.bus
        pass_s = compute_s + max(reading_s, bus_s)
    reading_s += sum(each.disk_bytes for each in companions) / streaming.disk
    bus_s += (stock_streamed_bytes + sum(each.streamed_bytes for each in companions)) / streaming.bus
    pass_s = max(pass_s, bus_s, reading_s)

    # The busiest of the three sets the pace, so the pass's time is put down to it.
    passes = steps * working.passes
    busy = [compute_s, bus_s, reading_s]
    parts = [passes * pass_s * (index == busy.index(max(busy))) for index in range(3)]
    preparing_s = passes * sum(each.prepared_bytes for each in (plan, *companions)) / rates.preparing
    return Duration(parts[0] + preparing_s, parts[1], parts[2] + loaded_bytes / rates.loading, rates.source)


@dataclass
class Observed:
    """What one use of a model took."""

    steps: int = 0
    loaded_bytes: int = 0
    loading_s: float = 0
    running_s: float = 0  # all the steps
    waited_s: float = 0  # the part of that in which compute stood still for weights
    stalled_s: float | None = None  # the part of that before they had arrived, where it can be told


def samples_of(
    plan: StagePlan, seen: Observed, rates: StageRates, device_id: str, compute_key: str
) -> dict[str, Sample]:
    """The rates with which `duration_of` would have given what was seen."""
    samples = {}
    if seen.loaded_bytes >= _LEAST_BYTES[LOADING]:
        samples[LOADING] = Sample(seen.loaded_bytes, seen.loading_s)
    passes, compute_s = seen.steps * plan.working.passes, seen.running_s - seen.waited_s
    if not (passes and plan.working.operations) or compute_s < _LEAST_SECONDS:
        return samples
    operations, prepared_bytes = seen.steps * plan.working.operations, passes * plan.prepared_bytes
    samples[compute_key] = Sample(operations, compute_s)

    stalled_s = seen.stalled_s if plan.traffic.fetches else 0
    if stalled_s is None:
        stalled_s = max(0, seen.waited_s - prepared_bytes / rates.preparing)
    elif prepared_bytes and seen.waited_s - stalled_s > _NOISE * compute_s:
        samples[preparing_key(device_id)] = Sample(prepared_bytes, seen.waited_s - stalled_s)

    from_disk = sum(each.size_bytes for each in plan.traffic.fetches if each.route is Route.DISK)
    name, size_bytes = ("disk", from_disk) if from_disk else ("bus", plan.streamed_bytes)
    if plan.traffic.operations and size_bytes >= _LEAST_BYTES[name]:
        rate = _rate_that_stalls(plan, rates.computing_at(operations / compute_s), name, stalled_s / passes)
        if rate:
            key = DISK if from_disk else bus_key(device_id)
            samples[key] = Sample(passes * size_bytes, passes * size_bytes / rate)
    return samples


def _rate_that_stalls(plan: StagePlan, rates: StageRates, name: str, stalled_s: float) -> float | None:
    """The rate of the disk or the bus at which a pass stands still so long. None if the known one does."""

    def stall_at(rate: float) -> float:
        one = pass_time(plan.traffic, replace(rates.streaming, **{name: rate}))
        return one.seconds - one.compute_s

    noise_s = _NOISE * plan.traffic.operations / rates.streaming.compute
    if stalled_s < noise_s and stall_at(getattr(rates.streaming, name)) < 2 * noise_s:
        return None  # the copies were hidden, which any faster rate would do too
    slow, fast = _SLOWEST, _FASTEST
    while fast > slow * 1.02:
        middle = math.sqrt(slow * fast)
        slow, fast = (middle, fast) if stall_at(middle) > max(stalled_s, noise_s) else (slow, middle)
    return fast

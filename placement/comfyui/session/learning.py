"""Learning this machine's rates from each use of a model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...devices.machine import CPU
from ...planning.rates import StageRates, compute_key
from ...planning.timing import Observed, samples_of
from .crawl import CrawlWatch
from .managed import AnnouncedPass, ManagedResidency
from .run import Run
from .state import SESSION
from .tidying import tidying

# A card takes up to a second to load the kernels for a kind of pass, once in a process.
_LEAST_COLD_SECONDS = 4


def rates_for(run: Run, device: torch.device, current: AnnouncedPass) -> StageRates:
    footprint = current.footprint
    return SESSION.rates.book.for_stage(run.machine, device, footprint.dtype, footprint.kind)


@contextmanager
def timed_activation(residency: ManagedResidency, current: AnnouncedPass) -> Iterator[None]:
    start_s, moving_s, read_bytes = time.perf_counter(), residency.moving_s, _read_bytes(residency)
    yield
    current.activation_s += time.perf_counter() - start_s
    current.loading_s += residency.moving_s - moving_s
    current.loaded_bytes += _read_bytes(residency) - read_bytes


@contextmanager
def timed_pass(
    run: Run, residency: ManagedResidency, device: torch.device, current: AnnouncedPass
) -> Iterator[None]:
    """A pass that fails, or does other work than its plan has, teaches nothing."""

    def counters() -> tuple[float, float, float]:
        running_s = time.perf_counter() - current.activation_s
        return running_s, residency.waited_s - residency.moving_s, residency.stalled_s

    def catch_up() -> None:
        if device.type == "cuda" and current.is_plain:
            torch.cuda.current_stream(device).synchronize()
            residency.count_waits()

    start, steps, is_warm = counters(), 0, False
    rates = rates_for(run, device, current)
    crawl = CrawlWatch(run, device, current, rates)

    def before_step() -> None:
        nonlocal start, steps, is_warm
        if steps:
            crawl.end_step()
        crawl.begin_step()
        # The first step warms up kernels and memory.
        if steps == 1 and not is_warm and device.type in ("cpu", "cuda"):
            catch_up()
            start, steps, is_warm = counters(), 0, True
        steps += 1

    current.before_step = before_step
    try:
        yield
    finally:
        current.before_step = None  # it would keep the model alive in a cycle
    with tidying("timing a pass"):
        catch_up()
        crawl.end_step()
        if not (current.plan and current.is_plain):
            return
        running_s, waited_s, stalled_s = (now - then for now, then in zip(counters(), start, strict=True))
        seen = Observed(
            steps=steps if current.footprint.kind == "sample" else 1,
            loaded_bytes=current.loaded_bytes,
            loading_s=current.loading_s,
            running_s=running_s,
            waited_s=waited_s,
            stalled_s=stalled_s if device == CPU else None,
        )
        name, footprint = run.machine.id_of(device), current.footprint
        key = compute_key(name, footprint.dtype, footprint.kind)
        is_cold = SESSION.rates.is_first_use(key) and device != CPU and not is_warm
        if is_cold and rates.source and running_s < _LEAST_COLD_SECONDS:
            seen.steps = 0  # so that only its loading counts
        SESSION.rates.add(samples_of(current.plan, seen, rates, name, key))


def _read_bytes(residency: ManagedResidency) -> int:
    return sum(file.bytes_read for file in set(residency.files))

"""Each run's limit, Policy and report."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import server
import torch
from comfy_execution.utils import get_executing_context

from ..config import Limit
from ..devices.machine import CPU, Machine
from ..planning.budget import reserve_on
from ..planning.footprints import Way, Working
from ..planning.plan import Plan
from ..policy import Policy
from ..recent import Recent
from ..runtime.meter import Meter
from ..runtime.read_ahead import ReadAhead
from ..runtime.report import RunReport, StageReport
from ..weights.file import Extent
from .memory import LEDGER, card_reserve_bytes, survey
from .queue import running_prompts
from .seating import Seating, seat_models
from .upcoming import Upcoming, unread_after

log = logging.getLogger(__name__)

KEPT_RUNS = 100
_MAX_QUEUED = 10_000
_POLL_SECONDS = 0.2


# By node and kind, the plan for stages whose model is not Stagehand's and so gets none when it starts.
_Expected = dict[tuple[str, str], tuple[Mapping[torch.device, int], Working]]
_Outlook = tuple[Limit, _Expected, Seating | None, Sequence[Upcoming]]


@dataclass
class Run:
    machine: Machine
    limit: Limit = field(default_factory=Limit)
    expected: _Expected = field(default_factory=dict)
    seating: Seating | None = None  # None if it has no plan
    upcoming: Sequence[Upcoming] = ()
    report: RunReport = field(default_factory=RunReport)
    open: tuple[StageReport, Meter] | None = None
    reading_ahead: ReadAhead | None = None
    read_in_stage: set[Extent] = field(default_factory=set)  # ahead, during its earlier passes

    @property
    def policy(self) -> Policy | None:
        return self.seating.policy if self.seating else None

    @cached_property
    def reserves(self) -> dict[torch.device, int]:
        machine, wanted = self.machine, card_reserve_bytes(self.policy)
        cards = {card: reserve_on(machine, card, wanted) for card in machine.visible if card != machine.ram}
        return {**cards, CPU: reserve_on(machine, machine.ram, wanted)}

    def planned(self, peak_bytes: Mapping[torch.device, int], working: Working) -> None:
        """Notes a plan for the stage that is being recorded. A stage of several passes keeps the largest."""
        if self.open is None:
            return
        stage, _ = self.open
        stage.estimate = working.estimate
        stage.came_to(working.way)
        for device, size in peak_bytes.items():
            name = self.machine.id_of(device)
            stage.planned_bytes[name] = max(stage.planned_bytes.get(name, 0), size)

    def ran_out(self, turning_to: Way = Way.WHOLE) -> None:
        if self.open:
            self.open[0].out_of_memory += 1
            self.open[0].came_to(turning_to)

    def watch(self, devices: set[torch.device]) -> None:
        if self.open:
            self.open[1].watch(devices)

    def read_ahead(self, most_bytes: Callable[[], int]) -> None:
        """Has the later stages' weights read into the file cache, until the open stage ends."""
        extents = list(unread_after(self.open[0].node_id, self.upcoming, LEDGER.models)) if self.open else []
        if extents and (size_bytes := most_bytes()) > 0:
            self.reading_ahead = ReadAhead(extents, size_bytes, self.read_in_stage)

    def stop_reading_ahead(self) -> None:
        if self.reading_ahead:
            self.reading_ahead.stop()
        self.reading_ahead = None


class Runs:
    def __init__(self) -> None:
        self._queued: Recent[_Outlook] = Recent(_MAX_QUEUED)
        self._runs: Recent[Run] = Recent(KEPT_RUNS)

    def expect(self, prompt_id: str, plan: Plan, seating: Seating, upcoming: Sequence[Upcoming]) -> None:
        """Keeps the little that a queued prompt's run needs of its plan."""
        managed = {each.footprint.id for each in plan.components if each.footprint.managed}
        stock: _Expected = {
            (stage.footprint.node_id, stage.footprint.kind): (
                {device: usage.peak_bytes for device, usage in stage.usage.items()},
                Working(stage.working.estimate, stage.working.way),
            )
            for stage in plan.stages
            if not managed.intersection(stage.footprint.components)
        }
        self._runs.pop(prompt_id)  # a client may choose the id, and use it again
        self._queued.pop(prompt_id)
        self._queued.put(prompt_id, (plan.limit, stock, seating, upcoming))

    def report(self, prompt_id: str) -> RunReport | None:
        run = self._runs.get(prompt_id)
        return run.report if run and (run.report.stages or run.open) else None

    def current(self, limit: Limit | None = None) -> Run:
        """Also puts the run's limit in force. `limit` adds one that reading the graph may not have shown."""
        context = get_executing_context()
        if context is None:
            run = Run(survey())
        else:
            run = self._runs.get_or_make(context.prompt_id, lambda: self._begin(context.prompt_id))
        LEDGER.limit = run.limit = run.limit.and_also(limit or Limit())
        LEDGER.reserves = run.reserves
        return run

    @contextmanager
    def recording(self, kind: str) -> Iterator[None]:
        """Inside another recording this does nothing, and a node's passes of one kind make one stage."""
        run, context = self.current(), get_executing_context()
        if context is None or run.open:
            yield
            return
        stages = run.report.stages
        same = (each for each in stages if (each.node_id, each.kind) == (context.node_id, kind))
        stage = next(same, None) or StageReport(context.node_id, kind)
        models = LEDGER.models
        files = {file for model in models for file in model.files}

        def counters() -> tuple[int, float, float]:
            read = sum(file.bytes_read for file in files)
            return read, sum(model.waited_s for model in models), time.perf_counter()

        before, meter, stage.finished = counters(), Meter(), False
        run.open = stage, meter
        if expected := run.expected.get((stage.node_id, kind)):
            run.watch(set(expected[0]))
            run.planned(*expected)
        try:
            yield
            stage.finished = True
        finally:
            run.stop_reading_ahead()
            run.read_in_stage.clear()
            run.open, after = None, counters()
            stage.read_bytes += after[0] - before[0]
            stage.waited_s += after[1] - before[1]
            stage.seconds += after[2] - before[2]
            _note_peaks(run, stage, meter.stop())
            if not any(each is stage for each in stages):
                stages.append(stage)

    def _begin(self, prompt_id: str) -> Run:
        run = Run(survey(), *(self._queued.pop(prompt_id) or (Limit(), {}, None, ())))
        seat_models(run.seating)
        if prompt_id in running_prompts():
            server.PromptServer.instance.loop.call_soon_threadsafe(_log_when_done, prompt_id, run.report)
        return run


RUNS = Runs()


def _note_peaks(run: Run, stage: StageReport, peaks: Mapping[torch.device, int]) -> None:
    machine = run.machine
    for pool in {machine.pool(device) for device in peaks}:
        name = machine.id_of(pool)
        size = sum(size for device, size in peaks.items() if machine.pool(device) == pool)
        stage.measured_bytes[name] = max(stage.measured_bytes.get(name, 0), size)
        run.report.names[name] = "RAM" if pool == CPU else machine.name_of(pool)
        if (limit := LEDGER.limit_on(pool)) is not None:
            stage.limit_bytes[name] = limit


def _log_when_done(prompt_id: str, report: RunReport) -> None:
    """ComfyUI tells a node pack nothing of a run's end."""
    if prompt_id in running_prompts():
        server.PromptServer.instance.loop.call_later(_POLL_SECONDS, _log_when_done, prompt_id, report)
    elif report.stages:
        log.info("Stagehand: peak memory of run %s\n%s", prompt_id, report.table())

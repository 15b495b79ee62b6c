"""One prompt's run, and the stage of it that is being measured."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ...config import Limit
from ...devices.machine import CPU, Machine
from ...planning.budget import reserve_on
from ...planning.footprints import WorkingMemory
from ...runtime.host_memory import unless_refused
from ...runtime.ledger import Ledger
from ...runtime.meter import Meter
from ...runtime.read_ahead import ReadAhead
from ...runtime.report import RunReport, StageReport
from ...units import mb
from ...weights.file import Extent
from ..memory import card_reserve_bytes
from .managed import ManagedResidency
from .queued import QueuedPlan, unread_after


@dataclass
class Run:
    prompt_id: str | None  # None for a call from outside any prompt
    machine: Machine
    plan: QueuedPlan
    limit: Limit
    report: RunReport = field(default_factory=RunReport)
    stage: "OpenStage | None" = None

    @cached_property
    def reserves(self) -> dict[torch.device, int]:
        """What it leaves free on each device."""
        machine, wanted = self.machine, card_reserve_bytes(self.plan.policy)
        cards = {card: reserve_on(machine, card, wanted) for card in machine.visible if card != machine.ram}
        return {**cards, CPU: reserve_on(machine, machine.ram, wanted)}


class OpenStage:
    """Fills a stage's report until `close`. A node's passes of one kind make one stage."""

    def __init__(self, run: Run, ledger: Ledger[ManagedResidency], node_id: str, kind: str) -> None:
        self._run, self._ledger, self._models = run, ledger, ledger.models
        same = (each for each in run.report.stages if (each.node_id, each.kind) == (node_id, kind))
        self.report = next(same, None) or StageReport(node_id, kind)
        self.report.finished = False
        self._reading_ahead: ReadAhead | None = None
        self._read_ahead: set[Extent] = set()  # during its earlier passes
        self._before, self._meter = self._counters(), Meter()
        if planned := run.plan.stock_stages.get((node_id, kind)):
            self.measure(planned[0].keys())
            self.note_plan(*planned)

    def measure(self, devices: Collection[torch.device]) -> None:
        self._meter.include(devices)

    def note_plan(self, peak_bytes: Mapping[torch.device, int], working: WorkingMemory) -> None:
        """Notes a pass's planned peaks. A stage of several passes keeps the largest."""
        self.report.estimate = working.estimate
        self.report.came_to(working.way)
        self.report.obstacle = self.report.obstacle or working.obstacle
        for device, size in peak_bytes.items():
            name = self._run.machine.id_of(device)
            self.report.planned_bytes[name] = max(self.report.planned_bytes.get(name, 0), size)

    def note_weights(self, weight_bytes: Mapping[torch.device, int]) -> None:
        names = self._run.machine.id_of
        self.report.weight_bytes |= {names(device): size for device, size in weight_bytes.items()}

    def read_ahead(self, most_bytes: Callable[[], int]) -> None:
        """Has the later stages' weights read into the file cache, until this one ends."""
        extents = list(unread_after(self.report.node_id, self._run.plan.upcoming, self._ledger.models))
        if extents and (size_bytes := most_bytes()) > 0:
            with unless_refused():
                self._reading_ahead = ReadAhead(extents, size_bytes, self._read_ahead)

    def stop_reading_ahead(self) -> None:
        if self._reading_ahead:
            self._reading_ahead.stop()
        self._reading_ahead = None

    def close(self) -> None:
        self.stop_reading_ahead()
        run, report, after = self._run, self.report, self._counters()
        report.read_bytes += after[0] - self._before[0]
        report.waited_s += after[1] - self._before[1]
        report.seconds += after[2] - self._before[2]
        machine = run.machine
        for pool, size in self._by_pool(self._meter.stop()).items():
            name = machine.id_of(pool)
            report.measured_bytes[name] = max(report.measured_bytes.get(name, 0), size)
            run.report.names[name] = "RAM" if pool == CPU else machine.name_of(pool)
            if (limit := self._ledger.limit_on(pool)) is not None:
                report.limit_bytes[name] = limit
        if not any(each is report for each in run.report.stages):
            run.report.stages.append(report)

    def so_far(self) -> dict[str, Any]:
        """For the run's route, from any thread."""
        report, peaks = self.report, self._by_pool(self._meter.peaks())
        return {
            "node_id": report.node_id,
            "kind": report.kind,
            "seconds": round(report.seconds + time.perf_counter() - self._before[2], 3),
            "planned_mb": {name: mb(size) for name, size in dict(report.planned_bytes).items()},
            "measured_mb": {self._run.machine.id_of(pool): mb(size) for pool, size in peaks.items()},
        }

    def _by_pool(self, sizes: Mapping[torch.device, int]) -> Counter[torch.device]:
        pooled: Counter[torch.device] = Counter()
        for device, size in sizes.items():
            pooled[self._run.machine.pool(device)] += size
        return pooled

    def _counters(self) -> tuple[int, float, float]:
        models = {member for model in self._models for member in model.members}
        read_bytes = sum(file.bytes_read for file in {file for model in models for file in model.files})
        return read_bytes, sum(model.waited_s for model in {*models, *self._models}), time.perf_counter()

"""From a stage's figures to its verdict, its warnings and, where that is certain, its refusal."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..config import Limit
from ..devices.machine import Machine
from ..errors import Finding
from ..units import MIB
from . import wording
from .budget import Bound, budget_on, idle, reserve_on
from .footprints import Estimate, StageFootprint
from .plan import Usage
from .several_cards import StageRequest
from .stage_plan import Shortfall, StagePlan
from .verdict import Verdict


@dataclass(frozen=True)
class Judge:
    machine: Machine
    reserve_bytes: int
    blockers: list[Finding]
    warnings: list[Finding]

    def judge(
        self,
        stage: StageFootprint,
        plan: StagePlan,
        request: StageRequest,
        usage: Mapping[torch.device, Usage],
        limit: Limit,
        cap_bytes: int | None,
    ) -> Verdict:
        budgets = request.budgets
        refusals = self._refusals(stage, request, limit, cap_bytes) if plan.refusal else []
        self.blockers.extend(refusals if stage.certain else ())
        is_blocked = bool(refusals) and stage.certain
        if plan.working.is_late and not is_blocked:  # a leaner way may have been left unexplored
            return Verdict.UNKNOWN
        self._warn(stage, plan, refusals)
        if is_blocked:
            return Verdict.BLOCKED
        if plan.shortfalls or self._is_overfilled(stage, usage):
            return Verdict.UNLIKELY
        if plan.working.estimate is Estimate.UNKNOWN:
            return Verdict.UNKNOWN
        is_tight = any(size > budgets[device].fit_bytes for device, size in plan.needed_bytes.items())
        return Verdict.TIGHT if is_tight else Verdict.FITS

    def _refusals(
        self,
        stage: StageFootprint,
        request: StageRequest,
        limit: Limit,
        cap_bytes: int | None,
    ) -> list[Finding]:
        """Those that hold even when other programs have let go of everything."""
        machine, compute = idle(self.machine), stage.device
        most = {
            each: budget_on(machine, machine.pool(each), self.reserve_bytes, limit)
            for each in request.budgets
        }
        most = {
            each: replace(own, bound=Bound.SIZE) if own.bound is Bound.DEVICE else own
            for each, own in most.items()
        }
        most[compute] = most[compute].capped(cap_bytes)
        plan = replace(request, budgets=most).plan().whole
        return [self._worded(stage, each) for each in plan.shortfalls if each.certain]

    def _warn(self, stage: StageFootprint, plan: StagePlan, refusals: list[Finding]) -> None:
        machine, working, device, warnings = self.machine, plan.working, stage.device, self.warnings
        if refusals:
            warnings.extend(() if stage.certain else refusals)
        else:
            for shortfall in plan.shortfalls:
                finding = self._worded(stage, shortfall)
                warnings.append(wording.busy_finding(finding) if shortfall.certain else finding)
        if working.is_forced and not plan.refusal:
            warnings.append(wording.way_finding(working, stage.title, device, machine, stage.node_id))
        if working.obstacle:
            warnings.append(wording.obstacle_finding(working.obstacle, stage.title, stage.node_id))
        if not plan.shortfalls and machine.pool(device) != machine.ram:
            left_bytes = budget_on(machine, device, 0, Limit()).capacity_bytes - plan.needed_bytes.get(
                device, 0
            )
            if left_bytes < (reserve := reserve_on(machine, device, self.reserve_bytes)):
                card = machine.visible[device]
                warnings.append(
                    wording.reserve_finding(stage.title, left_bytes, reserve, card, machine, stage.node_id)
                )

    def _is_overfilled(self, stage: StageFootprint, usage: Mapping[torch.device, Usage]) -> bool:
        """By what cannot give way to the stage: stock loaders' models and earlier results."""
        over = {device: each for device, each in usage.items() if each.peak_bytes > each.budget_bytes + MIB}
        for device, each in over.items():
            figures = each.peak_bytes, each.budget_bytes
            self.warnings.append(
                wording.overfilled_finding(stage.title, *figures, device, self.machine, stage.node_id)
            )
        return bool(over)

    def _worded(self, stage: StageFootprint, shortfall: Shortfall) -> Finding:
        return wording.shortfall_finding(shortfall, stage.title, stage.advice, self.machine, stage.node_id)

"""Planning a whole run: each stage in turn, with what the earlier ones left behind."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace

import torch

from ..config import Keyword, Limit, Tier
from ..devices.machine import CPU, Machine
from ..errors import Finding
from ..units import size_text
from . import wording
from .budget import CARD_RESERVE_BYTES, Budget, allowance, budget_on
from .footprints import ComponentFootprint, ReleaseStep, StageFootprint, TierDevice, Workload
from .layer_map import offload_devices
from .plan import Eviction, Plan, PlannedComponent, PlannedStage, Usage
from .stage_plan import StagePlan, devices_of, plan_stage, unbounded


def plan_run(workload: Workload, machine: Machine, reserve_bytes: int = CARD_RESERVE_BYTES) -> Plan:
    """Plans from a cold start: what ComfyUI holds counts as free. `reserve_bytes` is for each card."""
    planner = _RunPlanner(workload, machine, reserve_bytes)
    for step, following in zip(workload.steps, (*workload.steps[1:], None), strict=False):
        if isinstance(step, ReleaseStep):
            planner.release(step.components)
        else:
            planner.add(step, ends_node=getattr(following, "node_id", None) != step.node_id)
    return planner.plan()


class _RunPlanner:
    def __init__(self, workload: Workload, machine: Machine, reserve_bytes: int) -> None:
        self._workload, self._machine, self._reserve_bytes = workload, machine, reserve_bytes
        self._stages: list[PlannedStage] = []
        self._blockers, self._warnings = list(workload.blockers), list(workload.warnings)
        self._planned: dict[str, PlannedComponent] = {}
        # By pool, least recently used first. Stock models are here only for their copies on a card.
        self._held: dict[torch.device, dict[str, int]] = {}
        self._active: dict[str, tuple[StageFootprint, StagePlan]] = {}  # left by stock nodes, not offloaded
        self._result_bytes = 0
        self._kinds: set[str] = set()  # of the models' stages so far
        # Nothing says when a stock loader runs, or lets go.
        components = workload.components.items()
        self._stock = {name: each.weight_bytes for name, each in components if not each.managed}
        files = {path: (name, size) for name, each in components for path, size in each.unstreamable.items()}
        self._always_in_ram = Counter(self._stock)
        for name, size in files.values():
            self._always_in_ram[f"{name}:file"] += size

    def add(self, stage: StageFootprint, ends_node: bool) -> None:
        """Plans the next stage. A node has one for each text encoder, and they offload together."""
        machine, compute = self._machine, stage.device
        own = stage.components[0] if stage.layers else None
        self._result_bytes += stage.earlier_bytes
        if stage.staged:
            for name, (earlier, _) in list(self._active.items()):
                if name != own and earlier.node_id != stage.node_id:
                    self._offload(name)
        in_ram = self._held.get(CPU, {}).get(own or "", 0)
        for held in self._held.values():
            for name in stage.components:
                held.pop(name, None)

        limit = self._workload.limit if own or stage.staged else Limit()
        budgets = {device: self._budget(device, limit) for device in devices_of(stage.layers, compute)}
        stock_bytes = self._stock_on_card(stage, budgets[compute])
        taken = sum(stock_bytes.values())
        cap_bytes = self._workload.components[own].cap_bytes if own and compute == CPU else None
        budget = budgets[compute].capped(cap_bytes)
        budgets[compute] = replace(
            budget, spare_bytes=budget.spare_bytes - taken, allowed_bytes=budget.allowed_bytes - taken
        )
        layers = [replace(each, prefers_ram=True) for each in stage.layers] if in_ram else stage.layers
        plan = plan_stage(layers, compute, budgets, stage.ways, unified=compute == machine.ram != CPU)

        evictions = []
        for device in sorted(plan.needed_bytes, key=lambda device: (device == CPU, str(device))):
            ours = plan.peak_bytes.get(CPU, 0)
            missing = plan.needed_bytes[device] + (taken if device == compute else 0)
            evictions += self._evict(device, missing - self._budget(device, limit).spare_bytes, limit, ours)
        usage = self._usage(stage, plan, own, stock_bytes, limit)
        planned = PlannedStage(stage, plan.working, usage, plan.streamed_bytes, (*evictions,), plan.traffic)
        self._stages.append(planned)
        self._note(stage, plan)

        self._result_bytes += plan.working.result_bytes
        self._kinds |= {stage.kind} if stage.components else set()
        self._held.setdefault(machine.pool(compute), {}).update(stock_bytes)
        if own:
            self._hold(own, stage, plan.copy_devices)
            self._active[own] = stage, plan
            self._planned.setdefault(own, self._decided(self._workload.components[own], plan, compute))
        if stage.staged and ends_node:
            for name in list(self._active):
                self._offload(name)

    def release(self, components: Set[str]) -> None:
        for name in components:
            self._active.pop(name, None)
            for held in self._held.values():
                held.pop(name, None)

    def plan(self) -> Plan:
        named = self._workload.components.items()
        components = tuple(self._planned.get(name) or self._unmanaged(each) for name, each in named)
        used = {device for stage in self._stages for device in stage.usage}
        for device, card in sorted(self._machine.visible.items(), key=lambda item: item[1].uuid):
            if device in used and card.foreign_pids:
                self._warnings.append(wording.foreign_finding(card))
        blockers, warnings = (tuple(dict.fromkeys(each)) for each in (self._blockers, self._warnings))
        return Plan(self._machine, self._workload.limit, components, tuple(self._stages), blockers, warnings)

    def _budget(self, device: torch.device, limit: Limit) -> Budget:
        machine = self._machine
        pool = machine.pool(device)
        is_ram = pool == machine.ram
        other = self._process_bytes() + self._result_bytes + self._always_in_ram.total() if is_ram else 0
        resting = sum(self._held.get(pool, {}).values())
        return budget_on(machine, pool, self._reserve_bytes, limit, other, resting)

    def _process_bytes(self) -> int:
        extra = allowance(self._machine.main)
        return extra.process_bytes + extra.code_bytes * len(self._kinds)

    def _stock_on_card(self, stage: StageFootprint, budget: Budget) -> dict[str, int]:
        """What ComfyUI puts on the card of the stage's stock models. It streams the rest."""
        names = [name for name in stage.components if name in self._stock]
        if not names or self._machine.pool(stage.device) == self._machine.ram:
            return {}
        alone = unbounded((), stage.device, next(iter(stage.ways)))
        left = budget.allowed_bytes - alone.needed_bytes[stage.device]
        stock_bytes = {}
        for name in names:
            stock_bytes[name] = max(0, min(self._stock[name], left))
            left -= stock_bytes[name]
        return stock_bytes

    def _evict(self, device: torch.device, size_bytes: int, limit: Limit, ours_in_ram: int) -> list[Eviction]:
        pool, evictions = self._machine.pool(device), []
        held = self._held.get(pool, {})
        for name in list(held) if size_bytes > 0 else ():
            before = held[name]
            if name in self._active:
                self._offload(name, avoid=pool)
            freed = max(before - held.get(name, 0), min(before, size_bytes))
            if name in held:
                self._spill(name, pool, held[name] - (before - freed), limit, ours_in_ram)
                held[name] = before - freed
                if not held[name]:
                    del held[name]
            if freed:
                evictions.append(Eviction(name, pool, freed))
            if (size_bytes := size_bytes - freed) <= 0:
                break
        return evictions

    def _spill(self, name: str, pool: torch.device, size_bytes: int, limit: Limit, ours_in_ram: int) -> None:
        component = self._workload.components[name]
        if pool != self._machine.ram and component.tiers and component.tiers.may_wait_in_ram:
            in_ram = self._held.setdefault(self._machine.ram, {})
            unused = max(0, self._budget(CPU, limit).spare_bytes - ours_in_ram)
            if size := min(in_ram.get(name, 0) + min(size_bytes, unused), component.weight_bytes):
                in_ram[name] = size

    def _hold(self, name: str, stage: StageFootprint, copy_devices: Sequence[Set[torch.device]]) -> None:
        sizes: Counter[torch.device] = Counter()
        for layer, devices in zip(stage.layers, copy_devices, strict=True):
            for device in devices:
                sizes[device] += layer.bytes_on(device, stage.device)
        for held in self._held.values():
            held.pop(name, None)
        for device, size in sizes.items():
            held = self._held.setdefault(self._machine.pool(device), {})
            held[name] = held.get(name, 0) + size

    def _offload(self, name: str, avoid: torch.device | None = None) -> None:
        def unused_bytes(device: torch.device) -> int | None:
            is_avoided = self._machine.pool(device) == avoid
            return None if is_avoided else self._budget(device, self._workload.limit).spare_bytes

        stage, plan = self._active.pop(name)
        resting, _ = offload_devices(stage.layers, plan.copy_devices, stage.device, unused_bytes)
        self._hold(name, stage, resting)

    def _usage(
        self,
        stage: StageFootprint,
        plan: StagePlan,
        own: str | None,
        stock_bytes: dict[str, int],
        limit: Limit,
    ) -> dict[torch.device, Usage]:
        machine = self._machine
        pools = {machine.pool(device) for device in (*plan.peak_bytes, CPU)}
        usage = {}
        for pool in sorted(pools | {pool for pool, held in self._held.items() if held}, key=machine.id_of):
            is_ram = pool == machine.ram
            working, padding, peak = (
                sum(size for device, size in sizes.items() if machine.pool(device) == pool)
                for sizes in (plan.working_bytes, plan.allowance_bytes, plan.peak_bytes)
            )
            weights = {**self._held.get(pool, {}), **(self._always_in_ram if is_ram else {})}
            weights |= stock_bytes if pool == stage.device else {}
            weights |= {own: peak - working - padding} if own else {}
            usage[pool] = Usage(
                {name: size for name, size in weights.items() if size > 0},
                working,
                padding + (self._process_bytes() if is_ram else 0),
                self._result_bytes if is_ram else 0,
                max(0, self._budget(pool, limit).capacity_bytes),
            )
        return usage

    def _note(self, stage: StageFootprint, plan: StagePlan) -> None:
        machine = self._machine
        for shortfall in plan.shortfalls:
            finding = wording.shortfall_finding(shortfall, stage.title, stage.advice, machine, stage.node_id)
            (self._blockers if shortfall.certain and stage.certain else self._warnings).append(finding)
        if plan.working.is_forced and not plan.refusal:
            finding = wording.way_finding(plan.working, stage.title, stage.device, machine, stage.node_id)
            self._warnings.append(finding)
        if plan.working.obstacle:
            self._warnings.append(wording.obstacle_finding(plan.working.obstacle, stage.title, stage.node_id))
        budget = self._budget(stage.device, Limit())
        over = plan.needed_bytes.get(stage.device, 0) - budget.allowed_bytes
        if over > 0 and not plan.shortfalls and machine.pool(stage.device) != machine.ram:
            message = (
                f"{stage.title} takes about {size_text(over)} of the {size_text(self._reserve_bytes)} that "
                f"should stay free on {machine.name_of(stage.device)}. Close other programs that use it."
            )
            self._warnings.append(Finding("reserve", message, stage.node_id))

    def _decided(
        self, component: ComponentFootprint, plan: StagePlan, compute: torch.device
    ) -> PlannedComponent:
        assert component.tiers is not None
        tiers = component.tiers.moved(component.device, compute)
        held: dict[TierDevice, int] = {**plan.weight_bytes, Keyword.DISK: plan.disk_bytes}  # type: ignore[dict-item]
        streamed = {tier_device: size for tier_device, size in held.items() if tier_device != compute}
        chosen: dict[Tier, TierDevice] = {
            Tier.OFFLOAD: max(held, key=held.__getitem__),
            Tier.ONLOAD: max(streamed, key=streamed.__getitem__) if plan.streamed_bytes else compute,
            Tier.PREPARING: compute,
        }
        for tier in chosen:
            if (named := getattr(tiers, tier.value)) is not Keyword.AUTO:
                chosen[tier] = named
        reason = f"{component.why} {wording.reason(plan, tiers, compute, self._machine)}".strip()
        return PlannedComponent(component, {**chosen, Tier.COMPUTATION: compute}, reason)

    def _unmanaged(self, component: ComponentFootprint) -> PlannedComponent:
        device = component.device
        tiers: dict[Tier, TierDevice] = dict(zip(Tier, (CPU, CPU, device, device), strict=True))
        return PlannedComponent(component, tiers, "A stock loader holds it in RAM, and ComfyUI moves it.")

"""Planning a whole run: each stage in turn, with what the earlier ones left behind."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace

import torch

from ..config import Keyword, Limit, Stage
from ..devices.machine import CPU, Machine
from ..errors import Finding
from ..units import size_text
from . import budget, wording
from .budget import Room
from .footprints import ComponentFootprint, Place, Release, StageFootprint, Workload
from .homes import offload_holders
from .plan import Eviction, Plan, PlannedComponent, PlannedStage, Usage
from .stage_plan import StagePlan, devices_of, plan_stage, unbounded


def plan_run(workload: Workload, machine: Machine, reserve_bytes: int = budget.CARD_RESERVE_BYTES) -> Plan:
    """A run from a cold start. What this ComfyUI holds counts as free. `reserve_bytes` is for each card."""
    run = _Run(workload, machine, reserve_bytes)
    for step, following in zip(workload.steps, (*workload.steps[1:], None), strict=False):
        if isinstance(step, Release):
            run.release(step.components)
        else:
            run.add(step, ends_node=getattr(following, "node_id", None) != step.node_id)
    return run.plan()


class _Run:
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
        self._stock = {
            name: each.weight_bytes for name, each in workload.components.items() if not each.managed
        }
        files = {
            path: (name, size)
            for name, each in workload.components.items()
            for path, size in each.unstreamable.items()
        }
        self._always_in_ram = Counter(self._stock)
        for name, size in files.values():
            self._always_in_ram[f"{name}:file"] += size

    def add(self, stage: StageFootprint, ends_node: bool) -> None:
        """A node has a stage for each text encoder, and they go to their offload stage together."""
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
        rooms = {device: self._room(device, limit) for device in devices_of(stage.layers, compute)}
        guests = self._guests(stage, rooms[compute])
        taken = sum(guests.values())
        room = rooms[compute].capped(
            self._workload.components[own].cap_bytes if own and compute == CPU else None
        )
        rooms[compute] = replace(
            room, spare_bytes=room.spare_bytes - taken, budget_bytes=room.budget_bytes - taken
        )
        layers = [replace(each, prefers_ram=True) for each in stage.layers] if in_ram else stage.layers
        plan = plan_stage(layers, compute, rooms, stage.ways, unified=compute == machine.ram != CPU)

        evictions = []
        for device in sorted(plan.needed_bytes, key=lambda device: (device == CPU, str(device))):
            ours = plan.peak_bytes.get(CPU, 0)
            missing = plan.needed_bytes[device] + (taken if device == compute else 0)
            evictions += self._evict(device, missing - self._room(device, limit).spare_bytes, limit, ours)
        usage = self._usage(stage, plan, own, guests, limit)
        self._stages.append(
            PlannedStage(stage, plan.working, usage, plan.streamed_bytes, tuple(evictions), plan.traffic)
        )
        self._note(stage, plan)

        self._result_bytes += plan.working.result_bytes
        self._kinds |= {stage.kind} if stage.components else set()
        self._held.setdefault(machine.pool(compute), {}).update(guests)
        if own:
            self._hold(own, stage, plan.holders)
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
        components = [
            self._planned.get(name) or self._unmanaged(each)
            for name, each in self._workload.components.items()
        ]
        used = {device for stage in self._stages for device in stage.usage}
        for device, card in sorted(self._machine.visible.items(), key=lambda item: item[1].uuid):
            if device in used and card.foreign_pids:
                self._warnings.append(wording.foreign_finding(card))
        blockers, warnings = (tuple(dict.fromkeys(each)) for each in (self._blockers, self._warnings))
        return Plan(
            self._machine, self._workload.limit, tuple(components), tuple(self._stages), blockers, warnings
        )

    def _room(self, device: torch.device, limit: Limit) -> Room:
        machine = self._machine
        pool = machine.pool(device)
        is_ram = pool == machine.ram
        other = self._process_bytes() + self._result_bytes + self._always_in_ram.total() if is_ram else 0
        resting = sum(self._held.get(pool, {}).values())
        return budget.room_on(machine, pool, self._reserve_bytes, limit, other, resting)

    def _process_bytes(self) -> int:
        allowance = budget.allowance(self._machine.main)
        return allowance.process_bytes + allowance.code_bytes * len(self._kinds)

    def _guests(self, stage: StageFootprint, room: Room) -> dict[str, int]:
        """What ComfyUI puts on the card of the stage's stock models. It streams the rest."""
        names = [name for name in stage.components if name in self._stock]
        if not names or self._machine.pool(stage.device) == self._machine.ram:
            return {}
        left = (
            room.budget_bytes - unbounded((), stage.device, next(iter(stage.ways))).needed_bytes[stage.device]
        )
        guests = {}
        for name in names:
            guests[name] = max(0, min(self._stock[name], left))
            left -= guests[name]
        return guests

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
        if pool != self._machine.ram and component.places and component.places.may_wait_in_ram:
            in_ram = self._held.setdefault(self._machine.ram, {})
            unused = max(0, self._room(CPU, limit).spare_bytes - ours_in_ram)
            if size := min(in_ram.get(name, 0) + min(size_bytes, unused), component.weight_bytes):
                in_ram[name] = size

    def _hold(self, name: str, stage: StageFootprint, holders: Sequence[Set[torch.device]]) -> None:
        sizes: Counter[torch.device] = Counter()
        for layer, devices in zip(stage.layers, holders, strict=True):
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
            return None if is_avoided else self._room(device, self._workload.limit).spare_bytes

        stage, plan = self._active.pop(name)
        self._hold(name, stage, offload_holders(stage.layers, plan.holders, stage.device, unused_bytes)[0])

    def _usage(
        self, stage: StageFootprint, plan: StagePlan, own: str | None, guests: dict[str, int], limit: Limit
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
            weights |= guests if pool == stage.device else {}
            weights |= {own: peak - working - padding} if own else {}
            usage[pool] = Usage(
                {name: size for name, size in weights.items() if size > 0},
                working,
                padding + (self._process_bytes() if is_ram else 0),
                self._result_bytes if is_ram else 0,
                max(0, self._room(pool, limit).capacity_bytes),
            )
        return usage

    def _note(self, stage: StageFootprint, plan: StagePlan) -> None:
        machine = self._machine
        for shortfall in plan.shortfalls:
            finding = wording.shortfall_finding(shortfall, stage.title, stage.advice, machine, stage.node_id)
            (self._blockers if shortfall.certain and stage.certain else self._warnings).append(finding)
        if plan.working.is_forced and not plan.refusal:
            self._warnings.append(
                wording.way_finding(plan.working, stage.title, stage.device, machine, stage.node_id)
            )
        room = self._room(stage.device, Limit())
        over = plan.needed_bytes.get(stage.device, 0) - room.budget_bytes
        if over > 0 and not plan.shortfalls and machine.pool(stage.device) != machine.ram:
            message = (
                f"{stage.title} takes about {size_text(over)} of the {size_text(self._reserve_bytes)} that "
                f"should stay free on {machine.name_of(stage.device)}. Close other programs that use it."
            )
            self._warnings.append(Finding("reserve", message, stage.node_id))

    def _decided(
        self, component: ComponentFootprint, plan: StagePlan, compute: torch.device
    ) -> PlannedComponent:
        assert component.places is not None
        places = component.places.moved(component.device, compute)
        held: dict[Place, int] = {**plan.weight_bytes, Keyword.DISK: plan.disk_bytes}  # type: ignore[dict-item]
        streamed = {place: size for place, size in held.items() if place != compute}
        chosen: dict[Stage, Place] = {
            Stage.OFFLOAD: max(held, key=held.__getitem__),
            Stage.ONLOAD: max(streamed, key=streamed.__getitem__) if plan.streamed_bytes else compute,
            Stage.PREPARING: compute,
        }
        for stage in chosen:
            if (named := getattr(places, stage.value)) is not Keyword.AUTO:
                chosen[stage] = named
        reason = f"{component.why} {wording.reason(plan, places, compute, self._machine)}".strip()
        return PlannedComponent(component, {**chosen, Stage.COMPUTATION: compute}, reason)

    def _unmanaged(self, component: ComponentFootprint) -> PlannedComponent:
        device = component.device
        places: dict[Stage, Place] = dict(zip(Stage, (CPU, CPU, device, device), strict=True))
        return PlannedComponent(component, places, "A stock loader holds it in RAM, and ComfyUI moves it.")

"""Planning a whole run: each stage in turn, with what the earlier ones left behind."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

import torch

from ..config import Keyword, Limit, Tier
from ..devices.machine import CPU, Machine
from ..pacing import current_pace
from . import wording
from .budget import CARD_RESERVE_BYTES, Budget, allowance, budget_on
from .footprints import (
    ComponentFootprint,
    LayerFootprint,
    OtherCards,
    ReleaseStep,
    StageFootprint,
    TierDevice,
    Workload,
)
from .idle_layers import left_unread, without_room_for
from .judging import Judge
from .layer_map import offload_devices
from .plan import Eviction, Plan, PlannedComponent, PlannedStage, Usage
from .rates import RateBook
from .several_cards import CardsPlan, Share, StageRequest
from .stage_plan import StagePlan, devices_of, unbounded
from .timing import Duration


def plan_run(
    workload: Workload,
    machine: Machine,
    reserve_bytes: int = CARD_RESERVE_BYTES,
    rates: RateBook | None = None,
) -> Plan:
    """Plans from a cold start: what ComfyUI holds counts as free. `reserve_bytes` is for each card."""
    planner = _RunPlanner(workload, machine, reserve_bytes, rates or RateBook())
    for step, following in zip(workload.steps, (*workload.steps[1:], None), strict=False):
        current_pace().check()
        if isinstance(step, ReleaseStep):
            planner.release(step.components)
        else:
            planner.add(step, ends_node=getattr(following, "node_id", None) != step.node_id)
    return planner.plan()


class _RunPlanner:
    def __init__(self, workload: Workload, machine: Machine, reserve_bytes: int, rates: RateBook) -> None:
        self._workload, self._machine, self._reserve_bytes = workload, machine, reserve_bytes
        self._rates = rates
        self._loaded: set[str] = set()  # the stock models that a stage has used
        self._stages: list[PlannedStage] = []
        self._judge = Judge(machine, reserve_bytes, list(workload.blockers), list(workload.warnings))
        self._planned: dict[str, PlannedComponent] = {}
        # By pool, least recently used first. Stock models are here only for their copies on a card.
        self._held: dict[torch.device, dict[str, int]] = {}
        # Left by stock nodes, and not offloaded.
        self._active: dict[str, tuple[StageFootprint, Sequence[Share]]] = {}
        self._unread: dict[str, frozenset[str]] = {}  # the layers that a component's last stage left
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
        own, managed = stage.components[0] if stage.layers else None, stage.managed
        self._result_bytes += stage.earlier_bytes
        if stage.staged:
            for name, (earlier, _) in list(self._active.items()):
                if name != own and earlier.node_id != stage.node_id:
                    self._offload(name)
        held_bytes = sum(held.get(name, 0) for held in self._held.values() for name in managed)
        layers = self._layers_to_hold(stage, is_held=held_bytes > 0)
        for held in self._held.values():
            for name in stage.components:
                held.pop(name, None)

        limit = self._workload.limit if managed or stage.staged else Limit()
        devices = devices_of([layer for layers in managed.values() for layer in layers], compute)
        others = stage.other_cards or OtherCards()
        budgets = {device: self._budget(device, limit) for device in (*devices, *others.lending)}
        stock_bytes = self._stock_on_card(stage, budgets[compute])
        taken = sum(stock_bytes.values())
        cap_bytes = self._workload.components[own].cap_bytes if own and compute == CPU else None
        budget = budgets[compute].capped(cap_bytes)
        budgets[compute] = replace(
            budget, spare_bytes=budget.spare_bytes - taken, allowed_bytes=budget.allowed_bytes - taken
        )
        rates = self._rates.for_cards(machine, (compute, *others.computing), stage.dtype, stage.kind)
        is_unified = compute == machine.ram != CPU
        request = StageRequest(
            layers,
            stage.companions,
            compute,
            budgets,
            stage.ways,
            is_unified,
            rates,
            others,
            stage.parallel_obstacle,
        )
        cards = request.plan()
        plan = cards.whole
        plans = dict(zip(managed, (cards.model, *cards.companions)[own is None :], strict=True))
        if cards.obstacle and others.is_asked_for:
            self._judge.warnings.append(
                wording.card_use_finding(others.use, cards.obstacle, stage.title, stage.node_id)
            )

        evictions = []
        for device in sorted(plan.needed_bytes, key=lambda device: (device == CPU, str(device))):
            ours = plan.peak_bytes.get(CPU, 0)
            missing = plan.needed_bytes[device] + (taken if device == compute else 0)
            evictions += self._evict(device, missing - self._budget(device, limit).spare_bytes, limit, ours)
        usage = self._usage(stage, plan, plans, stock_bytes, limit)
        verdict = self._judge.judge(stage, plan, request, usage, limit, cap_bytes)
        loaded_bytes = max(0, sum(plan.weight_bytes.values()) - held_bytes) + self._first_use_bytes(stage)
        stock_streamed_bytes = sum(self._stock[name] - size for name, size in stock_bytes.items())
        duration = cards.duration(stage.steps, loaded_bytes, stock_streamed_bytes, rates)
        duration = Duration() if stage.kind == "data" else duration
        use = cards.use if cards.shares[1:] else None
        figures = usage, plan.streamed_bytes, tuple(evictions), plan.traffic
        self._stages.append(PlannedStage(stage, plan.working, *figures, verdict, duration, use))

        self._result_bytes += plan.working.result_bytes
        self._kinds |= {stage.kind} if stage.components else set()
        self._held.setdefault(machine.pool(compute), {}).update(stock_bytes)
        for name, each in plans.items():
            shares = cards.shares if name == own else [Share(compute, managed[name], each)]
            self._hold(name, shares, [share.plan.copy_devices for share in shares])
            self._active[name] = stage, shares
            component = self._workload.components[name]
            self._planned.setdefault(
                name, self._decided(component, each, compute, cards if name == own else None)
            )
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
        components = tuple(
            self._at_rest(self._planned[name]) if name in self._planned else self._unmanaged(each)
            for name, each in named
        )
        used = {device for stage in self._stages for device in stage.usage}
        cards = (card for device, card in self._machine.visible.items() if device in used)
        self._judge.warnings.extend(wording.foreign_findings(sorted(cards, key=lambda card: card.uuid)))
        blockers, warnings = (
            tuple(dict.fromkeys(each)) for each in (self._judge.blockers, self._judge.warnings)
        )
        workload, stages = self._workload, tuple(self._stages)
        return Plan(
            self._machine, workload.limit, components, stages, blockers, warnings, workload.is_complete
        )

    def _layers_to_hold(self, stage: StageFootprint, is_held: bool) -> Sequence[LayerFootprint]:
        """Idle layers take room only if an earlier stage has brought them."""
        if not stage.layers:
            return ()
        own, layers = stage.components[0], stage.layers
        idle = stage.idle_layers & self._unread.get(own, frozenset()) if is_held else stage.idle_layers
        self._unread[own] = left_unread(layers, idle)
        if self._held.get(CPU, {}).get(own):
            layers = tuple(replace(each, prefers_ram=True) for each in layers)
        return without_room_for(layers, self._unread[own])

    def _budget(self, device: torch.device, limit: Limit) -> Budget:
        machine = self._machine
        pool = machine.pool(device)
        is_ram = pool == machine.ram
        other = self._process_bytes() + self._result_bytes + self._always_in_ram.total() if is_ram else 0
        resting = sum(self._held.get(pool, {}).values())
        return budget_on(machine, pool, self._reserve_bytes, limit, other, resting)

    def _first_use_bytes(self, stage: StageFootprint) -> int:
        """What stock loaders read for this stage."""
        fresh = {*stage.components, *stage.loras} & self._stock.keys() - self._loaded
        self._loaded |= fresh
        return sum(self._stock[name] for name in fresh)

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

    def _hold(
        self, name: str, shares: Sequence[Share], copies: Sequence[Sequence[Set[torch.device]]]
    ) -> None:
        """`copies` has the devices of each share's layers."""
        sizes: Counter[torch.device] = Counter()
        for share, copy_devices in zip(shares, copies, strict=True):
            for layer, devices in zip(share.layers, copy_devices, strict=True):
                for device in devices:
                    sizes[device] += layer.bytes_on(device, share.card)
        for held in self._held.values():
            held.pop(name, None)
        for device, size in sizes.items():
            held = self._held.setdefault(self._machine.pool(device), {})
            held[name] = held.get(name, 0) + size

    def _offload(self, name: str, avoid: torch.device | None = None) -> None:
        def unused_bytes(device: torch.device) -> int | None:
            is_avoided = self._machine.pool(device) == avoid
            return None if is_avoided else self._budget(device, self._workload.limit).spare_bytes

        _, shares = self._active.pop(name)
        resting = [
            offload_devices(layers, plan.copy_devices, card, unused_bytes)[0] for card, layers, plan in shares
        ]
        self._hold(name, shares, resting)

    def _usage(
        self,
        stage: StageFootprint,
        plan: StagePlan,
        plans: Mapping[str, StagePlan],
        stock_bytes: dict[str, int],
        limit: Limit,
    ) -> dict[torch.device, Usage]:
        machine = self._machine
        pools = {machine.pool(device) for device in (*plan.peak_bytes, CPU)}
        usage = {}
        for pool in sorted(pools | {pool for pool, held in self._held.items() if held}, key=machine.id_of):
            is_ram = pool == machine.ram
            working, padding, _ = self._parts_on(pool, plan)
            weights = {**self._held.get(pool, {}), **(self._always_in_ram if is_ram else {})}
            weights |= stock_bytes if pool == stage.device else {}
            weights |= {name: self._parts_on(pool, each)[2] for name, each in plans.items()}
            usage[pool] = Usage(
                {name: size for name, size in weights.items() if size > 0},
                working,
                padding + (self._process_bytes() if is_ram else 0),
                self._result_bytes if is_ram else 0,
                max(0, self._budget(pool, limit).capacity_bytes),
            )
        return usage

    def _parts_on(self, pool: torch.device, plan: StagePlan) -> tuple[int, int, int]:
        """Working memory, its allowance, and weights."""
        working, padding, peak = (
            sum(size for device, size in sizes.items() if self._machine.pool(device) == pool)
            for sizes in (plan.working_bytes, plan.allowance_bytes, plan.peak_bytes)
        )
        return working, padding, peak - working - padding

    def _at_rest(self, component: PlannedComponent) -> PlannedComponent:
        """With an automatic offload tier where most of the model is when the run has ended."""
        footprint = component.footprint
        if footprint.tiers is None or footprint.tiers.offload is not Keyword.AUTO:
            return component
        sizes: dict[TierDevice, int] = {pool: held.get(footprint.id, 0) for pool, held in self._held.items()}
        sizes[Keyword.DISK] = footprint.weight_bytes - sum(sizes.values())
        return replace(component, tiers={**component.tiers, Tier.OFFLOAD: max(sizes, key=sizes.__getitem__)})

    def _decided(
        self, component: ComponentFootprint, plan: StagePlan, compute: torch.device, cards: CardsPlan | None
    ) -> PlannedComponent:
        """`cards` is None for a companion."""
        assert component.tiers is not None
        machine, is_lead = self._machine, cards is not None
        computing = [share.card for share in cards.shares] if cards else [compute]
        tiers = component.tiers.moved(component.device, compute)
        held: dict[TierDevice, int] = {**plan.weight_bytes, Keyword.DISK: plan.disk_bytes}  # type: ignore[dict-item]
        streamed = {tier_device: size for tier_device, size in held.items() if tier_device not in computing}
        chosen: dict[Tier, TierDevice] = {
            Tier.OFFLOAD: max(held, key=held.__getitem__),
            Tier.ONLOAD: max(streamed, key=streamed.__getitem__) if plan.streamed_bytes else compute,
            Tier.PREPARING: compute,
        }
        for tier in chosen:
            if (named := getattr(tiers, tier.value)) is not Keyword.AUTO:
                chosen[tier] = named
        if cards and computing[1:]:
            reason = wording.cards_reason(cards.use, computing, plan, machine)
        else:
            reason = wording.reason(plan, tiers, compute, machine, is_lead)
        reason = f"{component.why} {reason}".strip()
        on_cards = {card: size for card, size in plan.weight_bytes.items() if card != CPU}
        component = component if is_lead else replace(component, device=compute)
        return PlannedComponent(component, {**chosen, Tier.COMPUTATION: compute}, reason, on_cards)

    def _unmanaged(self, component: ComponentFootprint) -> PlannedComponent:
        device = component.device
        tiers: dict[Tier, TierDevice] = dict(zip(Tier, (CPU, CPU, device, device), strict=True))
        return PlannedComponent(component, tiers, "A stock loader holds it in RAM, and ComfyUI moves it.")

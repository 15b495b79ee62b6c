"""Planning a model together with its companions, such as ControlNets, which run inside its passes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..config import Keyword
from ..devices.machine import CPU
from ..measures import Peak
from .budget import Budget, allowance
from .cost import Rates
from .footprints import Companion, LayerFootprint, TierDevices, WorkingMemory
from .stage_plan import StagePlan, plan_stage, unbounded

Sizes = Mapping[torch.device, int]


@dataclass(frozen=True)
class JointPlan:
    lead: StagePlan  # with the working memory of them all
    companions: tuple[StagePlan, ...] = ()

    @property
    def members(self) -> tuple[StagePlan, ...]:
        return self.lead, *self.companions

    @property
    def whole(self) -> StagePlan:
        """The lead's plan, with the sums of all. Only its layers are the lead's alone."""
        if not self.companions:
            return self.lead
        members = self.members
        by_device = ("weight_bytes", "working_bytes", "allowance_bytes", "needed_bytes", "peak_bytes")
        sums = {name: summed(getattr(each, name) for each in members) for name in by_device}
        totals = ("streamed_bytes", "disk_bytes", "prepared_bytes")
        sums |= {name: sum(getattr(each, name) for each in members) for name in totals}  # type: ignore[misc]
        refusals = (each.refusal for each in self.companions if each.refusal)
        return replace(self.lead, **sums, shortfalls=(*refusals, *self.lead.shortfalls))  # type: ignore[arg-type]


def plan_together(
    layers: Sequence[LayerFootprint],
    companions: Sequence[Companion],
    compute: torch.device,
    budgets: Mapping[torch.device, Budget],
    ways: Iterable[WorkingMemory],
    unified: bool = False,
    rates: Rates | None = None,
) -> JointPlan:
    """Takes the first way that fits with all weights streamed. The room that is left is shared by size, so
    that every part of the step has resident layers to hide its transfers behind."""
    if not companions:
        return JointPlan(plan_stage(layers, compute, budgets, ways, unified, rates))
    first_way = next(iter(ways))
    fixed_bytes = allowance(compute).fixed_bytes  # the lead's covers all
    ranges = [_range(each.layers, compute, _share(first_way, each), fixed_bytes) for each in companions]
    least_bytes = sum(least for least, _ in ranges)
    trial = plan_stage(layers, compute, less(budgets, {compute: least_bytes}), ways, unified)
    working = trial.working
    lead_least, lead_most = _range(layers, compute, working, 0)
    free_bytes = max(0, budgets[compute].allowed_bytes - lead_least - least_bytes)
    wanted_bytes = lead_most - lead_least + sum(most - least for least, most in ranges)
    fraction = min(1, free_bytes / max(1, wanted_bytes))

    plans: list[StagePlan] = []
    left = less(budgets, {each: size for each, size in beside_weights(trial).items() if each != compute})
    for companion, (least, most) in zip(companions, ranges, strict=True):
        size_bytes = fixed_bytes + least + int(fraction * (most - least))
        own = replace(left[compute], spare_bytes=size_bytes, allowed_bytes=size_bytes)
        share = [_share(working, companion)]
        plan = plan_stage(companion.layers, compute, {**left, compute: own}, share, unified, rates)
        plans.append(plan := _without_allowance(plan, compute, fixed_bytes))
        left = less(left, {each: size for each, size in plan.peak_bytes.items() if each != compute})
    taken = summed(plan.peak_bytes for plan in plans)
    lead = plan_stage(layers, compute, less(budgets, taken), [working], unified, rates)
    return JointPlan(lead, tuple(plans))


def _share(working: WorkingMemory, companion: Companion) -> WorkingMemory:
    """A companion's calls among the pass's. Its tensors are in the lead's peak."""
    prefix = companion.prefix
    own = {name.removeprefix(prefix): Peak() for name in working.layers or () if name.startswith(prefix)}
    if not own:
        return WorkingMemory(working.estimate)
    calls = [
        call._replace(layer=call.layer.removeprefix(prefix) if call.layer.startswith(prefix) else "<lead>")
        for call in working.calls
    ]
    return WorkingMemory(working.estimate, layers=own, calls=calls)


def all_streamed(layers: Sequence[LayerFootprint]) -> list[LayerFootprint]:
    """With no claim to any device."""
    return [replace(each, tiers=TierDevices(Keyword.DISK, Keyword.DISK, Keyword.DISK)) for each in layers]


def _range(
    layers: Sequence[LayerFootprint], compute: torch.device, working: WorkingMemory, less_bytes: int
) -> tuple[int, int]:
    """What a model takes on the compute device with as few resident layers as it may have, and with all."""

    def streamed(layer: LayerFootprint) -> LayerFootprint:
        is_optional = layer.tiers.onload is Keyword.AUTO and compute == CPU
        onload = Keyword.DISK if is_optional else layer.tiers.onload
        return replace(layer, tiers=replace(layer.tiers, onload=onload, preparing=Keyword.DISK))

    least, most = (unbounded(each, compute, working) for each in (list(map(streamed, layers)), layers))
    most_bytes = most.needed_bytes[compute] - less_bytes
    return min(least.needed_bytes[compute] - less_bytes, most_bytes), most_bytes


def beside_weights(plan: StagePlan) -> Sizes:
    return summed((plan.working_bytes, plan.allowance_bytes))


def _without_allowance(plan: StagePlan, compute: torch.device, size_bytes: int) -> StagePlan:
    def lowered(sizes: Sizes) -> Sizes:
        return {**sizes, compute: sizes[compute] - size_bytes}

    return replace(
        plan,
        allowance_bytes=lowered(plan.allowance_bytes),
        needed_bytes=lowered(plan.needed_bytes),
        peak_bytes=lowered(plan.peak_bytes),
    )


def less(budgets: Mapping[torch.device, Budget], sizes: Sizes) -> dict[torch.device, Budget]:
    return {device: budget.less(sizes.get(device, 0)) for device, budget in budgets.items()}


def summed(many: Iterable[Sizes]) -> dict[torch.device, int]:
    total: Counter[torch.device] = Counter()
    for sizes in many:
        total.update(sizes)
    return dict(total)

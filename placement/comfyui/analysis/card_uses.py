"""What the other cards do for each diffusion model: as the Policy's mode says, or what is fastest."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from ...config import Role, Tier, dtype_name
from ...errors import Finding
from ...planning.cost import Route
from ...planning.footprints import CardUse, ComponentFootprint, OtherCards, StageFootprint, Way, Workload
from ...planning.plan import Plan, PlannedStage
from ...planning.rates import RateBook
from ...planning.run_plan import plan_run
from ...planning.timing import total_of
from ...planning.verdict import Verdict
from ...policy import Mode
from ..build.environment import Environment

Uses = Mapping[str, OtherCards]  # by component

_ASKED_FOR = {Mode.SPLIT: CardUse.SPLIT, Mode.PARALLEL: CardUse.PARALLEL}
_WORTH_A_CARD = 0.95  # of the time


def plan_with_other_cards(environment: Environment, workload: Workload, rates: RateBook) -> tuple[Plan, Uses]:
    def planned(uses: Uses) -> Plan:
        steps = tuple(
            replace(step, other_cards=uses.get(step.components[0]))
            if isinstance(step, StageFootprint) and step.layers
            else step
            for step in workload.steps
        )
        return plan_run(replace(workload, steps=steps), environment.machine, environment.reserve_bytes, rates)

    policy = environment.resolved.policy
    models = [
        each for each in workload.components.values() if each.managed and each.role == Role.DIFFUSION.value
    ]
    if policy and policy.mode in _ASKED_FOR:
        use = _ASKED_FOR[policy.mode]
        uses = {each.id: replace(_others_for(environment, each, use), is_asked_for=True) for each in models}
        plan = planned(uses)
        notes = (note for each in models for note in _left_out(environment, each, uses[each.id]))
        return replace(plan, warnings=(*notes, *plan.warnings)), uses

    alone = best = planned({})
    chosen: Uses = {}
    free = [each for each in models if each.is_free and _others_for(environment, each, CardUse.LEND).lending]
    for use in _worth_trying([stage for stage in alone.stages if _is_of(stage, free)]):
        uses = {each.id: _others_for(environment, each, use) for each in free}
        plan = planned(uses)
        if _is_better(plan, best, alone):
            best, chosen = plan, uses
    return best, chosen


def _others_for(environment: Environment, model: ComponentFootprint, use: CardUse) -> OtherCards:
    cards = [
        card
        for card in environment.resolved.eligible
        if card.type == "cuda" and card != environment.machine.ram
    ]
    lending = tuple(card for card in cards if card != model.device and model.device in cards)
    computing = tuple(card for card in lending if not _lacks(environment, model, card))
    return OtherCards(use, lending, computing)


def _lacks(environment: Environment, model: ComponentFootprint, card: torch.device) -> str:
    """The dtype that the model is built to compute in, if that card cannot."""
    wanted, is_fp8 = model.dtypes[Tier.COMPUTATION], "float8" in model.dtypes[Tier.ONLOAD]
    if is_fp8 and environment.multiplies_fp8(model.device) and not environment.multiplies_fp8(card):
        return "fp8"
    return "" if wanted in map(dtype_name, environment.compute_dtypes(card)) else wanted


def _left_out(environment: Environment, model: ComponentFootprint, others: OtherCards) -> Iterator[Finding]:
    name_of, mode = environment.machine.name_of, others.use.value
    if not others.lending:
        message = (
            f"Policy: mode {mode} needs two eligible CUDA cards, so {model.title} computes on "
            f"{name_of(model.device)} alone."
        )
        yield Finding("one_card", message, model.node_id)
    for card in (each for each in others.lending if each not in others.computing):
        message = (
            f"Policy: {model.title} computes in {_lacks(environment, model, card)}, which {name_of(card)} "
            f"cannot, so that card only lends memory. For it to compute, write the override "
            f"diffusion={environment.machine.id_of(card)}, which builds the model for it."
        )
        yield Finding("one_card", message, model.node_id)


def _is_of(stage: PlannedStage, models: list[ComponentFootprint]) -> bool:
    return any(stage.footprint.components[:1] == (each.id,) for each in models)


def _worth_trying(stages: list[PlannedStage]) -> Iterator[CardUse]:
    if any(map(_disk_bytes, stages)):
        yield CardUse.LEND
    if any(each.streamed_bytes or each.verdict not in (Verdict.FITS, Verdict.UNKNOWN) for each in stages):
        yield CardUse.SPLIT
    if any(each.working.way is not Way.WHOLE and not each.footprint.parallel_obstacle for each in stages):
        yield CardUse.PARALLEL


def _is_better(plan: Plan, best: Plan, alone: Plan) -> bool:
    """Speed never chooses another way, which could move the picture's last bits."""
    if plan.verdict is not best.verdict:
        return plan.verdict.rank < best.verdict.rank
    ways = [[(each.working.way, each.working.piece) for each in one.stages] for one in (plan, alone)]
    pairs = [pair for pair in zip(plan.stages, best.stages, strict=True) if pair[0].footprint.other_cards]
    if ways[0] != ways[1]:
        return False
    if all(new.card_use is None for new, _ in pairs):  # another card's memory is faster than any drive
        return any(_disk_bytes(new) < _disk_bytes(old) for new, old in pairs)
    after, before = (total_of(each.duration for each in side) for side in zip(*pairs, strict=True))
    return bool(after and before and after.seconds < _WORTH_A_CARD * before.seconds)


def _disk_bytes(stage: PlannedStage) -> int:
    return sum(each.size_bytes for each in stage.traffic.fetches if each.route is Route.DISK)

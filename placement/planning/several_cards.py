"""Planning a stage whose model has other cards to use: for its weights, its blocks, or one condition."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch

from ..devices.machine import CPU
from ..transfer_sizes import STAGING_BYTES
from .blocks import block_counts, blocks_of
from .budget import Budget
from .cost import Rates
from .footprints import CardUse, Companion, LayerFootprint, OtherCards, Way, WorkingMemory
from .rates import StageRates
from .stage_plan import StagePlan, plan_stage, unbounded
from .timing import Duration, duration_of, total_of
from .together import JointPlan, all_streamed, beside_weights, less, plan_together, summed
from .visits import operations_of

_NO_BLOCKS = "its blocks cannot be told apart"
_SPILLED = "its slices have to wait in RAM"
_NO_ROOM = "no other card has room for its working memory"


class Share(NamedTuple):
    """What one card does for a model."""

    card: torch.device
    layers: Sequence[LayerFootprint]
    plan: StagePlan


@dataclass(frozen=True)
class CardsPlan:
    shares: tuple[Share, ...]  # first that of the model's own device, which has the companions too
    companions: tuple[StagePlan, ...]
    working: WorkingMemory
    use: CardUse = CardUse.LEND
    obstacle: str = ""  # to the use that was wanted, as a clause

    @property
    def model(self) -> StagePlan:
        """The sums of all shares. Its layers are the first one's."""
        first, *others = (each.plan for each in self.shares)
        if not others:
            return first
        shortfalls = tuple(shortfall for each in (first, *others) for shortfall in each.shortfalls)
        return replace(JointPlan(first, tuple(others)).whole, working=self.working, shortfalls=shortfalls)

    @property
    def whole(self) -> StagePlan:
        return JointPlan(self.model, self.companions).whole

    def duration(
        self,
        steps: float | None,
        loaded_bytes: int,
        stock_bytes: int,
        rates: Mapping[torch.device, StageRates],
    ) -> Duration | None:
        """The arguments are those of `duration_of`."""
        first, *others = self.shares
        if self.use is CardUse.PARALLEL:
            halves = (
                duration_of(first.plan, steps and steps / 2, loaded_bytes, 0, rates[each.card].shared_by(2))
                for each in self.shares
            )
            known = list(filter(None, halves))
            parts = [max(known, key=lambda each: each.seconds) if known[1:] else None]
            crossing_bytes = 2.0 * self.working.result_bytes
        else:
            parts = [
                duration_of(first.plan, steps, loaded_bytes, stock_bytes, rates[first.card], self.companions)
            ]
            parts += [duration_of(each.plan, steps, 0, 0, rates[each.card]) for each in others]
            crossing_bytes = len(self.shares) * self.working.passes * self._hidden_bytes() if others else 0
        # Without peer access it goes down one card's bus, and then up the other's.
        bus = min(rates[each.card].streaming.bus for each in self.shares) / 2
        return total_of([*parts, Duration(bus_s=(steps or 0) * crossing_bytes / bus)])

    def _hidden_bytes(self) -> int:
        """No more than this can be alive between two blocks."""
        peaks = self.working.layers or {}
        known = (peaks[layer.name].tensor_bytes for layer in self.shares[1].layers if layer.name in peaks)
        return min(known, default=0)


@dataclass(frozen=True)
class StageRequest:
    layers: Sequence[LayerFootprint]
    companions: Sequence[Companion]
    compute: torch.device
    budgets: Mapping[torch.device, Budget]
    ways: Iterable[WorkingMemory]
    unified: bool
    rates: Mapping[torch.device, StageRates]  # of each card that may compute
    other_cards: OtherCards | None = None
    parallel_obstacle: str = ""

    def plan(self) -> CardsPlan:
        """If the wanted use does not work, the other cards lend their memory."""
        others, found = self.other_cards or OtherCards(), ""
        if others.computing and others.use is not CardUse.LEND:
            planned = self._split(others) if others.use is CardUse.SPLIT else self._parallel(others)
            if isinstance(planned, CardsPlan):
                return planned
            found = planned
        layers = self.layers
        if others.lending:
            layers = [replace(each, tiers=replace(each.tiers, lenders=others.lending)) for each in layers]
        joint = self._with_companions(layers, self.budgets, self.ways)
        shares = (Share(self.compute, layers, joint.lead),)
        return CardsPlan(shares, joint.companions, joint.lead.working, obstacle=found)

    def _split(self, others: OtherCards) -> CardsPlan | str:
        """The way is the one that a single card would take, and so is the picture."""
        layers, compute = self.layers, self.compute
        trial = self._with_companions(all_streamed(layers), self.budgets, self.ways).lead
        working, need_bytes = trial.working, trial.needed_bytes[compute] - trial.weight_bytes.get(compute, 0)
        blocks = list(blocks_of([each.name for each in layers], working.calls).values())
        sizes = [sum(layers[index].resident_bytes for index in block) for block in blocks]
        rest_bytes = sum(each.resident_bytes for each in layers) - sum(sizes)
        if len(blocks) < 2:
            return _NO_BLOCKS
        if working.way is Way.SPILLED:
            return _SPILLED
        cards = [compute, *(card for card in others.computing if need_bytes <= self.budgets[card].fit_bytes)]
        resident = unbounded(layers, compute, working)
        beside_bytes = beside_weights(resident)[compute]
        rest_bytes += sum(layer.resident_bytes for each in self.companions for layer in each.layers)
        rooms = [self.budgets[card].allowed_bytes - beside_bytes for card in cards]
        rooms = [max(0, room) for room in (rooms[0] - rest_bytes, *rooms[1:])]
        speeds = [self.rates[card].streaming.compute for card in cards]
        counts = block_counts(sizes, rooms, speeds if all(speeds) else [1] * len(cards))

        shares, start = [], counts[0]
        left = less(self.budgets, {CPU: beside_weights(trial).get(CPU, 0)})
        for card, count in zip(cards[1:], counts[1:], strict=True):
            indices = sorted(index for block in blocks[start : start + count] for index in block)
            own = [replace(layers[i], tiers=layers[i].tiers.moved(compute, card)) for i in indices]
            if own:
                share = replace(_only(working, {each.name for each in own}), result_bytes=0, host_bytes=0)
                plan = plan_stage(own, card, left, [share], rates=self.rates[card].for_placement)
                shares.append(Share(card, own, plan))
                left = less(left, {CPU: plan.peak_bytes.get(CPU, 0)})
            start += count
        if not shares:
            return _NO_ROOM
        given = {layer.name for share in shares for layer in share.layers}
        kept = [each for each in layers if each.name not in given]
        budgets = less(self.budgets, summed(share.plan.peak_bytes for share in shares))
        joint = self._with_companions(
            kept, budgets, [_only(working, {c.layer for c in working.calls} - given)]
        )
        return CardsPlan(
            (Share(compute, kept, joint.lead), *shares), joint.companions, working, CardUse.SPLIT
        )

    def _parallel(self, others: OtherCards) -> CardsPlan | str:
        """Both cards follow one plan, so that they stream the same layers from one copy in RAM."""
        if self.parallel_obstacle:
            return self.parallel_obstacle
        compute = self.compute
        card = max(
            others.computing,
            key=lambda each: (self.rates[each].streaming.compute, self.budgets[each].allowed_bytes),
        )
        smaller = min(self.budgets[compute], self.budgets[card], key=lambda each: each.allowed_bytes)
        budgets = less({**self.budgets, compute: smaller}, {CPU: STAGING_BYTES})
        ways = (
            replace(each, is_asked_for=True) if each.way is Way.SPLIT else each
            for each in self.ways
            if each.way not in (Way.WHOLE, Way.SPILLED)
        )
        if not (first := next(ways, None)):
            return _SPILLED
        plan = plan_stage(self.layers, compute, budgets, chain([first], ways), rates=self._rates)
        if plan.shortfalls:
            return _NO_ROOM
        mirrored = [
            replace(each, tiers=each.tiers.moved(compute, card).without_ram()) for each in self.layers
        ]
        shares = (
            Share(compute, self.layers, replace(plan, needs_evictions=True)),
            Share(card, mirrored, _mirrored(plan, compute, card)),
        )
        return CardsPlan(shares, (), plan.working, CardUse.PARALLEL)

    @property
    def _rates(self) -> Rates | None:
        return self.rates[self.compute].for_placement

    def _with_companions(
        self,
        layers: Sequence[LayerFootprint],
        budgets: Mapping[torch.device, Budget],
        ways: Iterable[WorkingMemory],
    ) -> JointPlan:
        return plan_together(layers, self.companions, self.compute, budgets, ways, self.unified, self._rates)


def _only(working: WorkingMemory, layers: set[str]) -> WorkingMemory:
    """All the working memory, for the calls of some layers."""
    calls = [call for call in working.calls if call.layer in layers]
    return replace(working, calls=calls, operations=operations_of(calls) * working.passes)


def _mirrored(plan: StagePlan, old: torch.device, new: torch.device) -> StagePlan:
    def moved(sizes: Mapping[torch.device, int], ram_bytes: int = 0) -> dict[torch.device, int]:
        return {new: sizes.get(old, 0), **({CPU: ram_bytes} if ram_bytes else {})}

    return replace(
        plan,
        copy_devices=tuple(frozenset([new] * (old in each)) for each in plan.copy_devices),
        weight_bytes=moved(plan.weight_bytes),
        working_bytes=moved(plan.working_bytes, STAGING_BYTES),
        allowance_bytes=moved(plan.allowance_bytes),
        needed_bytes=moved(plan.needed_bytes, STAGING_BYTES),
        peak_bytes=moved(plan.peak_bytes, STAGING_BYTES),
        needs_evictions=True,
    )

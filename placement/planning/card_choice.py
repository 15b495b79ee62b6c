"""Choosing a card for each component that no setting ties to a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..config import COMPANION_ROLES, MAIN_ROLES, Keyword, Role
from ..errors import Finding
from ..policy import Mode
from ..units import size_text
from .budget import CONTEXT_BYTES, budget_on
from .footprints import ComponentFootprint, Estimate, StageFootprint, Workload
from .resolved_policy import ResolvedPolicy
from .stage_plan import unbounded

_MAIN, _COMPANIONS = ({role.value for role in roles} for roles in (MAIN_ROLES, COMPANION_ROLES))


@dataclass(frozen=True)
class CardNeed:
    """What a component takes on a card to be resident there and run unsplit."""

    peak_bytes: int
    resting_bytes: int
    is_known: bool = True


@dataclass(frozen=True)
class Candidate:
    footprint: ComponentFootprint
    needs: Mapping[torch.device, CardNeed]  # for each card that it may take


@dataclass(frozen=True)
class CardChoice:
    devices: Mapping[str, torch.device] = field(default_factory=dict)  # by component
    reasons: Mapping[str, str] = field(default_factory=dict)
    blockers: tuple[Finding, ...] = ()


def candidates_of(trials: Mapping[torch.device, Workload]) -> list[Candidate]:
    """Sizes each component on each card. `trials` has the workload with all free ones on that card."""
    found: dict[str, Candidate] = {}
    for card, workload in trials.items():
        for name, each in workload.components.items():
            if each.role in _MAIN or (each.managed and each.role not in _COMPANIONS):
                known = found.get(name, Candidate(each, {}))
                device = card if each.is_free else each.device
                found[name] = replace(known, needs={**known.needs, device: _need(each, workload)})
    return list(found.values())


def choose_cards(
    candidates: list[Candidate], resolved: ResolvedPolicy, budgets: Mapping[torch.device, int]
) -> CardChoice:
    """Chooses a card for each free component. `budgets` has what a stage may use on each."""
    chooser = _Chooser(candidates, resolved, budgets)
    for each in chooser.in_turn():
        chooser.choose(each)
    policy = resolved.policy
    must_fill = policy and policy.require_all and policy.mode is not Mode.SPLIT  # which fills them itself
    blockers = chooser.fill_idle_cards() if must_fill else ()
    free = [each.footprint.id for each in candidates if each.footprint.is_free]
    return CardChoice({name: chooser.devices[name] for name in free}, chooser.reasons, blockers)


def card_budgets(resolved: ResolvedPolicy, workload: Workload, reserve_bytes: int) -> dict[torch.device, int]:
    return {
        card: budget_on(resolved.machine, card, reserve_bytes, workload.limit).allowed_bytes
        for card in resolved.eligible
    }


def _rank(component: ComponentFootprint) -> tuple[int, int, str]:
    """Largest first, then by node number."""
    return -component.weight_bytes, len(component.node_id), component.id


def _need(component: ComponentFootprint, workload: Workload) -> CardNeed:
    device, peak, weights, is_known = component.device, 0, 0, True
    for stage in workload.steps:
        if isinstance(stage, StageFootprint) and stage.components[:1] == (component.id,):
            if stage.device != device:  # its node names another
                continue
            working = next(iter(stage.ways))
            plan = unbounded(stage.layers, device, working)
            beside = (workload.components[name] for name in stage.components[bool(stage.layers) :])
            peak = max(peak, plan.needed_bytes[device] + sum(each.weight_bytes for each in beside))
            weights = max(weights, plan.weight_bytes.get(device, 0))
            # A text encoder's working memory is small whatever the prompt.
            is_known &= working.estimate is not Estimate.UNKNOWN or component.role == Role.TEXT_ENCODER.value
    if component.tiers is None:
        return CardNeed(peak, component.weight_bytes)
    return CardNeed(peak, weights if component.tiers.offload in (Keyword.AUTO, device) else 0, is_known)


class _Chooser:
    def __init__(
        self, candidates: list[Candidate], resolved: ResolvedPolicy, budgets: Mapping[torch.device, int]
    ) -> None:
        self._resolved, self._budgets = resolved, budgets
        self._all = sorted(candidates, key=lambda each: _rank(each.footprint))
        self._lead = next((each for each in self._all if each.footprint.role == Role.DIFFUSION.value), None)
        tied = (each.footprint for each in self._all if not each.footprint.is_free)
        self.devices = {each.id: each.device for each in tied}
        self.reasons: dict[str, str] = {}

    def in_turn(self) -> list[Candidate]:
        free = (each for each in self._all if each.footprint.is_free)
        return sorted(free, key=lambda each: each is not self._lead)

    def choose(self, candidate: Candidate) -> None:
        cards = sorted(candidate.needs, key=self._tie)
        fitting = [card for card in cards if self._fits(candidate, card)]
        protected = self._lead and self.devices.get(self._lead.footprint.id)
        if not fitting:
            most = max(self._budgets[card] for card in cards)
            roomy = [card for card in cards if self._budgets[card] > most - CONTEXT_BYTES * 2]
            card = min(roomy, key=self._resting_bytes)
            cause = "it fits no card whole" if candidate.needs[card].is_known else "its size is not known yet"
            why = f"{cause}, and this one has the most room"
        elif candidate is self._lead:
            card = max(fitting, key=self._size)
            why = "it is the largest diffusion model, and this is the largest card that it fits"
        elif beside := [each for each in fitting if each != protected and self._stays(candidate, each)]:
            card = min(beside, key=self._size)
            why = "this is the smallest card that it fits with nothing having to give way"
        else:
            card = min(fitting, key=lambda each: (self._size(each), each == protected))
            size = size_text(candidate.needs[card].peak_bytes)
            why = f"this is the smallest card with room for the {size} that it needs to run whole"
        self._put(candidate, card, why)

    def fill_idle_cards(self) -> tuple[Finding, ...]:
        """Gives every card a component, moving as little as it can and streaming only if it must."""
        cards = sorted(self._budgets, key=lambda card: (-self._size(card), self._tie(card)))
        card_of = {there[0].footprint.id: card for card in cards if (there := self._on(card))}
        for suits in (self._fits, lambda candidate, card: True):
            for card in cards:
                if card not in card_of.values():
                    self._find_for(card, card_of, suits, set())
        for each in self._all:
            if card_of.get(each.footprint.id) not in (None, self.devices[each.footprint.id]):
                self._put(each, card_of[each.footprint.id], "require_all asks for a component on every card")
        idle = [self._resolved.machine.name_of(card) for card in cards if card not in card_of.values()]
        message = (
            f"Policy: require_all is on, but no component is free to go to {' or '.join(idle)}. Turn it off, "
            "shorten eligible_devices, or leave more components to mode auto."
        )
        return (Finding("require_all", message),) if idle else ()

    def _find_for(
        self,
        card: torch.device,
        card_of: dict[str, torch.device],
        suits: Callable[[Candidate, torch.device], bool],
        tried: set[str],
    ) -> bool:
        """Gives the card a component, if the card that loses it can get another."""
        for each in sorted(self._all, key=lambda each: (each.footprint.id in card_of, each is self._lead)):
            name = each.footprint.id
            may_go = self.devices[name] == card or (card in each.needs and suits(each, card))
            if may_go and name not in tried:
                tried.add(name)
                if name not in card_of or self._find_for(card_of[name], card_of, suits, tried):
                    card_of[name] = card
                    return True
        return False

    def _put(self, candidate: Candidate, card: torch.device, why: str) -> None:
        self.devices[candidate.footprint.id] = card
        name = self._resolved.machine.name_of(card)
        self.reasons[candidate.footprint.id] = f"The Policy chose {name}: {why}."

    def _fits(self, candidate: Candidate, card: torch.device) -> bool:
        need = candidate.needs[card]
        return need.is_known and need.peak_bytes <= self._budgets[card]

    def _stays(self, candidate: Candidate, card: torch.device) -> bool:
        """Whether each component there can run while the others rest on it."""
        needs = [each.needs[card] for each in (candidate, *self._on(card))]
        resting = sum(need.resting_bytes for need in needs)
        return all(resting - need.resting_bytes + need.peak_bytes <= self._budgets[card] for need in needs)

    def _on(self, card: torch.device) -> list[Candidate]:
        return [each for each in self._all if self.devices.get(each.footprint.id) == card]

    def _resting_bytes(self, card: torch.device) -> int:
        return sum(each.needs[card].resting_bytes for each in self._on(card))

    def _size(self, card: torch.device) -> int:
        return self._resolved.machine.visible[card].size_gib

    def _tie(self, card: torch.device) -> tuple[bool, str]:
        return card != self._resolved.primary, self._resolved.machine.id_of(card)

"""Choosing a card for each component that no setting ties to a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..config import Keyword, Role
from ..errors import Finding
from ..units import size_text
from . import budget
from .footprints import ComponentFootprint, Estimate, StageFootprint, Workload
from .roster import Roster
from .stage_plan import unbounded

_ROLES = [role.value for role in Role]


@dataclass(frozen=True)
class Need:
    """What a component takes on a card to be resident there and run unsplit."""

    peak_bytes: int
    resting_bytes: int
    is_known: bool = True


@dataclass(frozen=True)
class Candidate:
    footprint: ComponentFootprint
    needs: Mapping[torch.device, Need]  # for each card that it may take


@dataclass(frozen=True)
class Assignment:
    devices: Mapping[str, torch.device] = field(default_factory=dict)  # by component
    reasons: Mapping[str, str] = field(default_factory=dict)
    blockers: tuple[Finding, ...] = ()


def candidates_of(trials: Mapping[torch.device, Workload]) -> list[Candidate]:
    """`trials` has the workload as it would be with every free component on that card, or one like it."""
    found: dict[str, Candidate] = {}
    for card, workload in trials.items():
        for name, each in workload.components.items():
            if each.role in _ROLES:
                known = found.get(name, Candidate(each, {}))
                device = card if each.is_free else each.device
                found[name] = replace(known, needs={**known.needs, device: _need(each, workload)})
    return list(found.values())


def assign(candidates: list[Candidate], roster: Roster, budgets: Mapping[torch.device, int]) -> Assignment:
    """`budgets` has what a stage may use on each eligible card."""
    table = _Table(candidates, roster, budgets)
    for each in table.in_turn():
        table.choose(each)
    blockers = table.fill_idle_cards() if roster.policy and roster.policy.require_all else ()
    free = [each.footprint.id for each in candidates if each.footprint.is_free]
    return Assignment({name: table.devices[name] for name in free}, table.reasons, blockers)


def card_budgets(roster: Roster, workload: Workload, reserve_bytes: int) -> dict[torch.device, int]:
    return {
        card: budget.room_on(roster.machine, card, reserve_bytes, workload.limit).budget_bytes
        for card in roster.eligible
    }


def _rank(component: ComponentFootprint) -> tuple[int, int, str]:
    """Largest first, then by node number."""
    return -component.weight_bytes, len(component.node_id), component.id


def _need(component: ComponentFootprint, workload: Workload) -> Need:
    device, peak, weights, is_known = component.device, 0, 0, True
    for stage in workload.steps:
        if isinstance(stage, StageFootprint) and stage.components[:1] == (component.id,):
            if stage.device != device:  # its node names another
                continue
            working = next(iter(stage.ways))
            plan = unbounded(stage.layers, device, working)
            stock = [each for name in stage.components if not (each := workload.components[name]).managed]
            peak = max(peak, plan.needed_bytes[device] + sum(each.weight_bytes for each in stock))
            weights = max(weights, plan.weight_bytes.get(device, 0))
            # A text encoder's working memory is small whatever the prompt.
            is_known &= working.estimate is not Estimate.UNKNOWN or component.role == Role.TEXT_ENCODER.value
    if component.places is None:
        return Need(peak, component.weight_bytes)
    return Need(peak, weights if component.places.offload in (Keyword.AUTO, device) else 0, is_known)


class _Table:
    def __init__(
        self, candidates: list[Candidate], roster: Roster, budgets: Mapping[torch.device, int]
    ) -> None:
        self._roster, self._budgets = roster, budgets
        self._all = sorted(candidates, key=lambda each: _rank(each.footprint))
        self._lead = next((each for each in self._all if each.footprint.role == Role.DIFFUSION.value), None)
        self.devices = {
            each.footprint.id: each.footprint.device for each in self._all if not each.footprint.is_free
        }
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
            roomy = [card for card in cards if self._budgets[card] > most - budget.CONTEXT_BYTES * 2]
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
            why = (
                f"this is the smallest card with room for the {size_text(candidate.needs[card].peak_bytes)} "
            )
            why += "that it needs to run whole"
        self._put(candidate, card, why)

    def fill_idle_cards(self) -> tuple[Finding, ...]:
        """A matching of cards to components, which moves as little as it can, and streams only if it must."""
        cards = sorted(self._budgets, key=lambda card: (-self._size(card), self._tie(card)))
        holders = {there[0].footprint.id: card for card in cards if (there := self._on(card))}
        for suits in (self._fits, lambda candidate, card: True):
            for card in cards:
                if card not in holders.values():
                    self._find_for(card, holders, suits, set())
        for each in self._all:
            if holders.get(each.footprint.id) not in (None, self.devices[each.footprint.id]):
                self._put(each, holders[each.footprint.id], "require_all asks for a component on every card")
        idle = [self._roster.machine.name_of(card) for card in cards if card not in holders.values()]
        message = (
            f"Policy: require_all is on, but no component is free to go to {' or '.join(idle)}. Turn it off, "
            "shorten eligible_devices, or leave more components to mode auto."
        )
        return (Finding("require_all", message),) if idle else ()

    def _find_for(
        self,
        card: torch.device,
        holders: dict[str, torch.device],
        suits: Callable[[Candidate, torch.device], bool],
        tried: set[str],
    ) -> bool:
        """Gives the card a component, if the card that loses it can get another."""
        for each in sorted(self._all, key=lambda each: (each.footprint.id in holders, each is self._lead)):
            name = each.footprint.id
            may_go = self.devices[name] == card or (card in each.needs and suits(each, card))
            if may_go and name not in tried:
                tried.add(name)
                if name not in holders or self._find_for(holders[name], holders, suits, tried):
                    holders[name] = card
                    return True
        return False

    def _put(self, candidate: Candidate, card: torch.device, why: str) -> None:
        self.devices[candidate.footprint.id] = card
        self.reasons[candidate.footprint.id] = (
            f"The Policy chose {self._roster.machine.name_of(card)}: {why}."
        )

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
        return self._roster.machine.visible[card].size_gib

    def _tie(self, card: torch.device) -> tuple[bool, str]:
        return card != self._roster.primary, self._roster.machine.id_of(card)

"""What to change in a graph. Each piece of advice has been checked by planning the changed graph."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...caches import CacheId
from ...devices.machine import CPU, Machine
from ...devices.names import RESTART
from ...errors import MEMORY_CODES, Finding
from ...pacing import OutOfTime, current_pace
from ...planning.budget import usable_bytes
from ...planning.plan import Advice, Change, Plan
from ...planning.timing import Bottleneck
from ...planning.verdict import Verdict, worst
from ...units import MIB, time_text
from ..session.state import SESSION
from .analyzer import Analysis, analyze
from .idle_cards import policy_changes, with_all_cards_shown
from .prompt import Prompt
from .remedies import Remedies, Remedy, Scale
from .sizes import identity

_WORTH_A_CHANGE = 0.9  # of the time
_SAME_BYTES = 32 * MIB
_UNFINISHED = Finding("out_of_time", "There was no time to check all advice. Plan again to go on from here.")


@dataclass(frozen=True)
class _Outcome:
    strain: Verdict
    seconds: float | None

    @classmethod
    def of(cls, plan: Plan) -> "_Outcome":
        """Its strain is the verdict of what is known, since no change makes an unknown stage fit."""
        known = (stage.verdict for stage in plan.stages if stage.verdict is not Verdict.UNKNOWN)
        strain = Verdict.BLOCKED if plan.blockers else worst(known)
        return cls(strain, plan.duration.seconds if plan.duration else None)


# So that a search which ran out of time goes on where it was.
_OUTCOMES = CacheId[_Outcome](512)


def advised(graph: Any, machine: Machine | None, analysis: Analysis) -> Analysis:
    plan, pace = analysis.plan, current_pace()
    if pace.is_late or any(each.code not in MEMORY_CODES for each in plan.blockers):
        return analysis
    adviser = _Adviser(graph, machine, analysis)
    with suppress(OutOfTime):
        adviser.search()
    warnings = (*plan.warnings, *adviser.warnings, *[_UNFINISHED] * pace.is_late)
    return replace(analysis, plan=replace(plan, advice=tuple(adviser.advice), warnings=warnings))


def changed(graph: Any, changes: Sequence[Change]) -> Any:
    graph = dict(graph)
    for change in changes:
        entry = graph.get(change.node_id) or {"class_type": change.class_type, "inputs": {}}
        graph[change.node_id] = {**entry, "inputs": {**entry["inputs"], change.input: change.value}}
    return graph


class _Adviser:
    def __init__(self, graph: Any, machine: Machine | None, analysis: Analysis) -> None:
        self._graph, self._machine, self._analysis = graph, machine, analysis
        self._now = _Outcome.of(analysis.plan)
        self.advice: list[Advice] = []
        self.warnings: list[Finding] = []

    def search(self) -> None:
        """Ranks what keeps the picture first, then what makes less of it, then what changes it."""
        plan = self._analysis.plan
        strained = [each for each in plan.stages if each.verdict not in (Verdict.FITS, Verdict.UNKNOWN)]
        for goal in (Verdict.FITS, Verdict.TIGHT):
            if goal.rank < self._now.strain.rank and not self.advice:
                self._to_fit(goal, self._remedies([each.footprint.node_id for each in strained]))
        slowed = [
            stage.footprint.node_id
            for stage in plan.stages
            if stage.duration and stage.streamed_bytes and stage.duration.bottleneck is not Bottleneck.COMPUTE
        ]
        if not strained and slowed and self._now.seconds:
            self._to_speed_up(self._now.seconds, self._remedies(slowed))
        self._to_use_idle_cards()

    def _to_use_idle_cards(self) -> None:
        """A hidden card is tried on a described machine, and so is what it is compared with."""
        plan = self._analysis.plan
        if not (remedies := list(policy_changes(Prompt(self._graph), plan))):
            return
        if len(plan.machine.visible) > 1:
            helpful = self._helpful(remedies, self._now, None)
            self.advice += [Advice(f"{_sentence([each])}. {gain}", each.changes) for each, gain in helpful]
            cause = "A card is idle while the model samples."
        else:
            shown = with_all_cards_shown(plan.machine)
            helpful = self._helpful(remedies, self._outcome([], shown), shown)
            hidden = " and ".join(card.name for card in plan.machine.cards if card.device is None)
            cause = f"{hidden} is hidden from this ComfyUI. {RESTART}."
        for remedy, gain in helpful[:1]:
            message = f"{cause} {_sentence([remedy])}. {gain}"
            self.warnings.append(Finding("idle_device", message, remedy.changes[-1].node_id))

    def _helpful(
        self, remedies: Sequence[Remedy], best: _Outcome, machine: Machine | None
    ) -> list[tuple[Remedy, str]]:
        """Those that do better than the ones before, each with a sentence on what it gains."""
        helpful, now_s = [], best.seconds
        for remedy in remedies:
            outcome = self._outcome([remedy], machine)
            if outcome.strain.rank > min(best.strain.rank, Verdict.TIGHT.rank):
                continue
            if best.strain.rank > Verdict.TIGHT.rank:
                helpful.append((remedy, self._fit_text(outcome)))
            elif (
                now_s
                and best.seconds
                and outcome.seconds
                and outcome.seconds <= _WORTH_A_CHANGE * best.seconds
            ):
                helpful.append((remedy, _saving_text(now_s, outcome.seconds)))
            else:
                continue
            best = outcome
        return helpful

    def _remedies(self, node_ids: Sequence[str]) -> Remedies:
        """A limit holds for the whole run, wherever it is connected."""
        prompt = Prompt(self._graph)
        limits = (*prompt.ids_of("StagehandVRAMLimit"), *prompt.ids_of("StagehandPolicy"))
        return Remedies(prompt, prompt.sources_of(node_ids) | set(limits).intersection(self._analysis.needed))

    def _limits(self, remedies: Remedies) -> list[Scale]:
        machine = self._analysis.plan.machine
        vram_bytes = max((card.total_bytes or 0 for card in machine.visible.values()), default=0)
        return list(remedies.limits(vram_bytes, machine.host.size_bytes))

    def _to_fit(self, goal: Verdict, remedies: Remedies) -> None:
        def works(together: Sequence[Remedy]) -> bool:
            return self._outcome(together).strain.rank <= goal.rank

        def try_each(alone: Iterator[Remedy]) -> None:
            for remedy in alone:
                if works([remedy]):
                    self._note([remedy], "")

        limits, sizes = self._limits(remedies), remedies.sizes()
        try_each(remedies.settings())
        for scale in (*limits, *sizes):
            self._mildest([], scale, works)
        try_each(remedies.narrower_weights())

        # Nothing is enough alone, so each is added to those before it.
        together = [*remedies.settings(), *(scale.at(0) for scale in limits)]
        if not self.advice and len(together) > 1 and works(together):
            self._note(together, "")
        for scale in sizes:
            if together and not self.advice:
                self._mildest(together, scale, works)
            together = [*together, scale.at(0)]

    def _mildest(self, beside: list[Remedy], scale: Scale, works: Callable[[Sequence[Remedy]], bool]) -> None:
        """Bisects. If time runs out, the mildest so far is noted."""
        good, bad = -1, scale.count
        try:
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if works([*beside, scale.at(middle)]) else (good, middle)
        finally:
            if good >= 0:
                self._note([*beside, scale.at(good)], scale.mildest if bad - good == 1 else "")

    def _to_speed_up(self, seconds: float, remedies: Remedies) -> None:
        limits = (scale.at(0) for scale in self._limits(remedies))
        for remedy in (*remedies.settings(), *limits, *remedies.narrower_weights()):
            outcome = self._outcome([remedy])
            is_sound = outcome.strain is Verdict.FITS
            if is_sound and outcome.seconds and outcome.seconds <= _WORTH_A_CHANGE * seconds:
                saving = _saving_text(seconds, outcome.seconds)
                self.advice.append(Advice(f"{_sentence([remedy])}. {saving}", remedy.changes))

    def _note(self, remedies: Sequence[Remedy], remark: str) -> None:
        message = f"{_sentence(remedies)}{remark and ', '}{remark}. {self._fit_text(self._outcome(remedies))}"
        self.advice.append(Advice(message, _changes(remedies)))

    def _fit_text(self, outcome: _Outcome) -> str:
        fit = "fits" if outcome.strain is Verdict.FITS else "just fits"
        time = f", in about {time_text(outcome.seconds)}" if outcome.seconds else ""
        subject = "what is known of the run" if self._has_unknown_stage else "the run"
        return f"Then {subject} {fit}{time}."

    @property
    def _has_unknown_stage(self) -> bool:
        plan = self._analysis.plan
        return not plan.is_complete or any(stage.verdict is Verdict.UNKNOWN for stage in plan.stages)

    def _outcome(self, remedies: Sequence[Remedy], described: Machine | None = None) -> _Outcome:
        described = described or self._machine
        graph, machine = changed(self._graph, _changes(remedies)), self._analysis.plan.machine

        def plan_it() -> _Outcome:
            pace = current_pace()
            with pace.with_fallback():
                outcome = _Outcome.of(analyze(graph, described).plan)
            if pace.is_late:
                raise OutOfTime
            return outcome

        memory = [
            (machine.name_of(each), usable_bytes(machine, each) // _SAME_BYTES)
            for each in (CPU, *machine.visible)
        ]
        files, seen = sorted(map(identity, self._analysis.files), key=str), SESSION.seen_outputs.changes
        key = json.dumps([graph, repr([described, memory, files, seen, SESSION.rates.book])])
        return SESSION.caches[_OUTCOMES].get_or_make(hashlib.sha256(key.encode()).digest(), plan_it)


def _saving_text(before_s: float, after_s: float) -> str:
    return f"That saves about {time_text(before_s - after_s)} of {time_text(before_s)}."


def _changes(remedies: Sequence[Remedy]) -> tuple[Change, ...]:
    return tuple(change for remedy in remedies for change in remedy.changes)


def _sentence(remedies: Sequence[Remedy]) -> str:
    text = ", and ".join(remedy.text for remedy in remedies)
    return text[0].upper() + text[1:]

"""Dividing a tape into phases: some run whole, and the others band by band.

A band goes as deep as it can, taking the halo that its kernels need. A phase ends where something needs all
rows at once: a group norm's statistics, or an operation that runs whole, such as attention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from .rows import CONVOLUTIONS, RESHAPES, RowRule, rule_for
from .tape import NotReplayable, Step, Tape, Value

Spans = dict[Value, range]


@dataclass(frozen=True)
class Phase:
    steps: Sequence[Step]
    rules: Mapping[Step, RowRule]  # empty if it runs whole
    reads: Sequence[Value]  # kept by earlier phases
    makes: Sequence[Value]  # for later phases, or as outputs
    axes: Mapping[Value, int]

    @cached_property
    def height(self) -> int:
        return max((rule.height for rule in self.rules.values()), default=1)

    @cached_property
    def last_uses(self) -> dict[Value, int]:
        """For each value, the index of the last step that uses it."""
        steps = enumerate(self.steps)
        return {value: index for index, step in steps for value in (*step.operands, *step.results)}

    @cached_property
    def lives(self) -> list[tuple[Value, int, int]]:
        """The values that take memory of their own, each with its first step and the last that needs it."""
        ends = dict(self.last_uses)
        for step in reversed(self.steps):
            if step.is_view and step.operands:
                ends[step.operands[0]] = max(ends[each] for each in (step.operands[0], *step.results))
        lives, seen = [], set()
        for index, step in enumerate(self.steps):
            # Reshaping rows that were cut from a larger tensor makes a copy.
            is_free = step.is_view and not (self.rules and step.name in RESHAPES)
            for value in (*step.operands, *step.results):
                if value not in seen and not (is_free and value in step.results):
                    lives.append((value, index, ends[value]))
                seen.add(value)
        return lives

    def band_count(self, rows: int) -> int:
        """How many bands there are, with that many rows where the picture is tallest."""
        if not self.rules:
            return 1
        return min(-(-self.height // rows), *(self.height_of(value) for value in self.makes))

    def height_of(self, value: Value) -> int:
        return value.shape[self.axes[value]]

    def band(self, index: int, count: int) -> Spans:
        """The rows of each made value that belong to a band."""
        heights = {value: self.height_of(value) for value in self.makes}
        return {
            value: range(size * index // count, size * (index + 1) // count)
            for value, size in heights.items()
        }

    def spans(self, band: Spans) -> Spans:
        """The rows of each value that a band needs, halos included."""
        spans = dict(band)
        for step in reversed(self.steps):
            rule = self.rules[step]
            rows = rule.needs(spans[step.results[0]])
            for value in rule.cut:
                other = spans.get(value, rows)
                spans[value] = range(min(rows.start, other.start), max(rows.stop, other.stop))
        return spans


@dataclass(frozen=True)
class Schedule:
    tape: Tape
    phases: Sequence[Phase]

    @cached_property
    def last_reads(self) -> dict[Value, Phase]:
        return {value: phase for phase in self.phases for value in phase.reads}

    @property
    def height(self) -> int:
        return max(phase.height for phase in self.phases)


def schedule(tape: Tape) -> Schedule:
    rules = _banded_steps(tape)
    makers = {result: step for step in tape.steps for result in step.results}
    depths, kept = _depths(tape, rules)

    # From the end, so that each phase knows what later ones read. Other banded values are made again.
    order = {step: index for index, step in enumerate(tape.steps)}
    wanted: dict[int, dict[Value, None]] = defaultdict(dict)
    for value in tape.outputs:
        wanted[depths[value]][value] = None
    phases = []
    for depth in range(max(wanted), -1, -1):
        makes = [value for value in wanted[depth] if value in makers]
        reads: dict[Value, None] = {}
        steps, waiting = set(), list(makes)
        while waiting:
            value = waiting.pop()
            maker = makers.get(value)
            if maker is None or (depths[value] < depth and (maker not in rules or value in kept)):
                reads[value] = wanted[depths[value]][value] = None
            elif maker not in steps:
                steps.add(maker)
                waiting += maker.operands
        if steps:
            own = {step: rules[step] for step in steps if step in rules}
            phases.append(Phase(sorted(steps, key=order.__getitem__), own, list(reads), makes, _axes(own)))
    return Schedule(tape, phases[::-1])


def _depths(tape: Tape, rules: Mapping[Step, RowRule]) -> tuple[dict[Value, int], set[Value]]:
    """Each value's phase, even if that runs whole, and the banded values that later phases find kept."""
    depths, kept = {tape.source: 0}, set(tape.outputs)
    normed_in: dict[Value, int] = {}
    for step in tape.steps:
        depth = max((depths[each] for each in step.operands), default=0)
        is_barrier = step not in rules or step.name == "group_norm"
        kept.update(each for each in step.operands if is_barrier or each not in rules[step].cut)
        if step not in rules:
            depth += depth % 2
        elif step.name in CONVOLUTIONS and step.operands[0] in normed_in and _growth(step) < 0:
            # A block's narrowing shortcut. Made beside the block's first norm, it lets the input go early.
            depth = normed_in[step.operands[0]]
            kept.update(step.results)
        else:
            depth += 1 if depth % 2 == 0 else 2 * is_barrier
            if is_barrier:
                normed_in[step.operands[0]] = depth
        depths.update(dict.fromkeys(step.results, depth))
    return depths, kept


def _axes(rules: Mapping[Step, RowRule]) -> dict[Value, int]:
    axes: dict[Value, int] = {step.results[0]: rule.axis for step, rule in rules.items()}
    for rule in rules.values():
        axes |= rule.cut
    for step, rule in rules.items():
        if any(axes.get(value) != rule.cut.get(value) for value in step.operands):
            raise NotReplayable("it cuts one tensor in two ways")
    return axes


def _banded_steps(tape: Tape) -> dict[Step, RowRule]:
    """Those above the latent's resolution, and the cheap ones beside them that grow or shrink a tensor."""
    axes = {tape.source: len(tape.source.shape) - 2}
    latent_height = min(value.shape[-2] for value in (tape.source, *tape.outputs))
    banded: dict[Step, RowRule] = {}
    cheap: dict[Step, RowRule] = {}
    in_bands: set[Value] = set()
    users: dict[Value, list[Step | None]] = defaultdict(list, {value: [None] for value in tape.outputs})
    for step in tape.steps:
        for value in step.operands:
            users[value].append(step)
        rule, result = rule_for(step, axes), step.results[0]
        if rule is None or (result in tape.outputs and rule.axis != len(result.shape) - 2):
            continue
        axes[result] = rule.axis
        if step.name not in (*CONVOLUTIONS, "group_norm"):
            cheap[step] = rule
        is_large = max(rule.height, result.shape[rule.axis]) > latent_height
        if is_large or (step in cheap and in_bands.issuperset(step.operands) and _growth(step) <= 0):
            banded[step] = rule
            in_bands.add(result)
    for step, rule in reversed(cheap.items()):
        if _growth(step) >= 0 and all(user in banded for user in users[step.results[0]]):
            banded[step] = rule
    return banded


def _growth(step: Step) -> int:
    return step.results[0].size_bytes - sum(each.size_bytes for each in step.operands)

"""Applying a graph's Policy. The graph is read again for each kind of card, and once more as assigned."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from ...config import Role
from ...errors import Finding, StagehandError
from ...planning.assignment import Assignment, assign, candidates_of, card_budgets
from ...planning.footprints import StageFootprint, Workload
from ...planning.roster import Roster
from ...policy import Policy, plain
from ..loading import seat_key
from ..seating import Seat, Seating
from ..target import Target
from .prompt import Prompt
from .reading import Reading

_POLICY = "StagehandPolicy"


def place(plain_reading: Reading, read: Callable[[Target], Reading]) -> tuple[Target, Workload, Seating]:
    """`plain_reading` is the graph read with no Policy in force."""
    target, workload = plain_reading.target, plain_reading.workload()
    node_id = next(iter(plain_reading.prompt.ids_of(_POLICY)), None)
    try:
        node_id, policy = _policy_of(plain_reading) or (node_id, None)
        roster = Roster.of(target.machine, policy)
    except StagehandError as error:
        return target, _blocked(workload, Finding(error.code, f"Policy: {error}", node_id)), Seating()
    if policy is None:
        unused = _unused(plain_reading, node_id) if node_id else ()
        workload = replace(workload, warnings=(*workload.warnings, *unused))
        return target, workload, _seating(plain_reading, plain_reading)

    target = replace(target, roster=roster)
    assignment = _assignment(target, read)
    reading = read(replace(target, assigned=assignment.devices))
    workload = reading.workload()
    components = {
        name: replace(each, why=assignment.reasons.get(name, each.why))
        for name, each in workload.components.items()
    }
    notes = [replace(note, message=f"Policy: {note.message}.") for note in roster.notes]
    faults: list[Finding] = []
    if not workload.blockers:  # a Loader that failed has no components to count or to name
        unknown, idle = _unmatched_overrides(reading, workload)
        faults, notes = [*assignment.blockers, *unknown], [*notes, *idle]
    workload = replace(
        workload,
        components=components,
        blockers=(*workload.blockers, *(replace(each, node_id=node_id) for each in faults)),
        warnings=(*(replace(each, node_id=node_id) for each in notes), *workload.warnings),
    )
    return target, workload, _seating(reading, plain_reading)


def _policy_of(reading: Reading) -> tuple[str, Policy] | None:
    """With its node. One on a branch that may not run counts only if no other is sure to."""
    linked = {
        loader: each for loader, each in sorted(reading.policies.items()) if isinstance(each[1], Policy)
    }
    found = [each for loader, each in linked.items() if loader in reading.needed] or list(linked.values())[:1]
    for node_id, policy in found[1:]:
        if policy != found[0][1]:
            raise StagehandError(
                f"nodes {found[0][0]} and {node_id} give different settings, but a graph has one Policy, "
                "which covers all its Loaders. Remove one of them.",
                "conflict",
            )
    return next(iter(found), None)


def _unused(reading: Reading, node_id: str) -> Iterator[Finding]:
    if not reading.policies:
        message = (
            "The Policy leads to no Loader that runs, so it has no effect. Connect it to any one of them."
        )
        yield Finding("unused_policy", message, node_id)
    elif not any(fault.node_id == node_id for fault in reading.faults):
        message = (
            "The Policy's settings are made during the run, so the plan leaves it out. It covers only the "
            "Loaders that it is connected to, and chooses no cards. Type its settings into the node."
        )
        yield Finding("unused_policy", message, node_id)


def _blocked(workload: Workload, fault: Finding) -> Workload:
    """The stages are not where they would be, so their figures refuse nothing."""
    steps = (
        replace(each, certain=False) if isinstance(each, StageFootprint) else each for each in workload.steps
    )
    return replace(workload, steps=tuple(steps), blockers=(fault, *workload.blockers))


def _assignment(target: Target, read: Callable[[Target], Reading]) -> Assignment:
    roster = target.roster
    if not roster.eligible or not roster.policy or not (roster.spreads or roster.policy.require_all):
        return Assignment()
    kinds = {target.alike(card): card for card in roster.eligible}
    read_on = {kind: read(replace(target, trial=card)).workload() for kind, card in kinds.items()}
    trials = {card: read_on[target.alike(card)] for card in roster.eligible}
    budgets = card_budgets(roster, next(iter(trials.values())), target.reserve_bytes)
    return assign(candidates_of(trials), roster, budgets)


def _unmatched_overrides(reading: Reading, workload: Workload) -> tuple[list[Finding], list[Finding]]:
    """Those that name nothing in the graph, and those that name something that does not run."""
    used, unknown, idle = workload.components, [], []
    names = {name: None for loaded in reading.loaders.values() for name in loaded.names(used)}
    known, elsewhere = set(map(plain, names)), set(map(plain, _names_in(reading.prompt)))
    for override, _ in reading.target.roster.overrides:
        subject = plain(override.subject)
        if subject in known:
            continue
        if subject in elsewhere:
            message = f"the override {override} has no effect: no such model from a Stagehand Loader runs"
            idle.append(Finding("adjusted", f"Policy: {message}."))
        else:
            valid = ", ".join(dict.fromkeys((*(role.value for role in Role), *names)))
            message = f"the override {override} names no role, label, file or component. Use one of: {valid}"
            unknown.append(Finding("unknown_role", f"Policy: {message}."))
    return unknown, idle


def _names_in(prompt: Prompt) -> Iterator[str]:
    """Those of branches that do not run included."""
    yield from (role.value for role in Role)
    for node_id in prompt.ids_of("StagehandLoader"):
        yield from (f"{node_id}:{role.value}" for role in Role)
    for node_id in prompt.ids_of("StagehandModelConfig"):
        inputs = prompt.entry(node_id)["inputs"]
        yield from (name for key in ("label", "file") if isinstance(name := inputs.get(key), str))


def _seating(reading: Reading, plain_reading: Reading) -> Seating:
    seats: dict[Hashable, Seat] = {}
    fingerprints: dict[str, str] = {}
    for node_id, loaded in sorted(reading.loaders.items()):
        without = plain_reading.loaders.get(node_id)
        mark = "" if without and without.build == loaded.build else repr(loaded.build)
        while True:
            own = {
                seat_key(loaded.configs, mark, each.id): Seat(each.device, each.cap_bytes)
                for each in loaded.footprints
            }
            if all(seats.get(key, seat) == seat for key, seat in own.items()):
                break
            mark += (
                "+"  # ComfyUI would share one output between two like Loaders, which are on different cards
            )
        seats |= own
        fingerprints[node_id] = mark
    target = reading.target
    return Seating(target.roster.policy, target.assigned, fingerprints, seats)

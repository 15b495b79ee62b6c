"""Applying a graph's Policy. The graph is read again for each kind of card, and once more as chosen."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from ...config import MAIN_ROLES, Role
from ...errors import Finding, StagehandError
from ...planning.card_choice import CardChoice, candidates_of, card_budgets, choose_cards
from ...planning.footprints import StageFootprint, Workload
from ...planning.resolved_policy import ResolvedPolicy
from ...policy import Policy, plain
from ..build.environment import Environment
from ..build.execution_device import DeviceChoice
from ..models.kinds import LOADER_NODES
from ..session.queued import QueuedPlan, model_key
from .prompt import Prompt
from .workload_builder import WorkloadBuilder

_POLICY = "StagehandPolicy"


def with_policy(
    without_policy: WorkloadBuilder, read: Callable[[Environment], WorkloadBuilder]
) -> tuple[Environment, Workload, QueuedPlan]:
    """Finds the Policy in the graph that was read without one, and gives the workload under it."""
    environment, workload = without_policy.environment, without_policy.workload()
    node_id = next(iter(without_policy.prompt.ids_of(_POLICY)), None)
    try:
        node_id, policy = _policy_of(without_policy) or (node_id, None)
        resolved = ResolvedPolicy.of(environment.machine, policy)
    except StagehandError as error:
        return environment, _blocked(workload, Finding(error.code, f"Policy: {error}", node_id)), QueuedPlan()
    if policy is None:
        unused = _unused(without_policy, node_id) if node_id else ()
        workload = replace(workload, warnings=(*workload.warnings, *unused))
        return environment, workload, _queued_plan(without_policy, without_policy)

    environment = replace(environment, resolved=resolved)
    chosen = _chosen_cards(environment, read)
    builder = read(replace(environment, execution_devices=chosen.devices))
    workload = builder.workload()
    components = {
        name: replace(each, why=chosen.reasons.get(name, each.why))
        for name, each in workload.components.items()
    }
    notes = [replace(note, message=f"Policy: {note.message}.") for note in resolved.notes]
    faults: list[Finding] = []
    if not workload.blockers:  # a Loader that failed has no components to count or to name
        unknown, idle = _unmatched_overrides(builder, workload)
        faults, notes = [*chosen.blockers, *unknown], [*notes, *idle]
    blockers = (*workload.blockers, *(replace(each, node_id=node_id) for each in faults))
    warnings = (*(replace(each, node_id=node_id) for each in notes), *workload.warnings)
    workload = replace(workload, components=components, blockers=blockers, warnings=warnings)
    return environment, workload, _queued_plan(builder, without_policy)


def _policy_of(builder: WorkloadBuilder) -> tuple[str, Policy] | None:
    """With its node. One on a branch that may not run counts only if no other is sure to."""
    given = sorted(builder.policies.items())
    linked = {loader: each for loader, each in given if isinstance(each[1], Policy)}
    found = [each for loader, each in linked.items() if loader in builder.needed] or list(linked.values())[:1]
    for node_id, policy in found[1:]:
        if policy != found[0][1]:
            raise StagehandError(
                f"nodes {found[0][0]} and {node_id} give different settings, but a graph has one Policy, "
                "which covers all its Loaders. Remove one of them.",
                "conflict",
            )
    return next(iter(found), None)


def _unused(builder: WorkloadBuilder, node_id: str) -> Iterator[Finding]:
    if not builder.policies:
        message = (
            "The Policy leads to no Loader that runs, so it has no effect. Connect it to any one of them."
        )
        yield Finding("unused_policy", message, node_id)
    elif not any(fault.node_id == node_id for fault in builder.faults):
        message = (
            "The Policy's settings are made during the run, so the plan leaves it out. It covers only the "
            "Loaders that it is connected to, and chooses no cards. Type its settings into the node."
        )
        yield Finding("unused_policy", message, node_id)


def _blocked(workload: Workload, fault: Finding) -> Workload:
    """The stages are not where they would be, so their figures refuse nothing."""
    steps = [replace(s, certain=False) if isinstance(s, StageFootprint) else s for s in workload.steps]
    return replace(workload, steps=tuple(steps), blockers=(fault, *workload.blockers))


def _chosen_cards(environment: Environment, read: Callable[[Environment], WorkloadBuilder]) -> CardChoice:
    resolved = environment.resolved
    if not resolved.eligible or not resolved.policy or not (resolved.spreads or resolved.policy.require_all):
        return CardChoice()
    kinds = {environment.alike(card): card for card in resolved.eligible}
    read_on = {kind: read(replace(environment, trial_card=card)).workload() for kind, card in kinds.items()}
    trials = {card: read_on[environment.alike(card)] for card in resolved.eligible}
    budgets = card_budgets(resolved, next(iter(trials.values())), environment.reserve_bytes)
    return choose_cards(candidates_of(trials), resolved, budgets)


def _unmatched_overrides(builder: WorkloadBuilder, workload: Workload) -> tuple[list[Finding], list[Finding]]:
    """Those that name nothing in the graph, and those that name something that does not run."""
    used, unknown, idle = workload.components, [], []
    names = {name: None for loaded in builder.loaders.values() for name in loaded.names(used)}
    known, elsewhere = set(map(plain, names)), set(map(plain, _names_in(builder.prompt)))
    for override, _ in builder.environment.resolved.overrides:
        subject = plain(override.subject)
        if subject in known:
            continue
        if subject in elsewhere:
            message = f"the override {override} has no effect: no such model from a Stagehand Loader runs"
            idle.append(Finding("adjusted", f"Policy: {message}."))
        else:
            valid = ", ".join(dict.fromkeys((*(role.value for role in MAIN_ROLES), *names)))
            message = f"the override {override} names no role, label, file or component. Use one of: {valid}"
            unknown.append(Finding("unknown_role", f"Policy: {message}."))
    return unknown, idle


def _names_in(prompt: Prompt) -> Iterator[str]:
    """Those of branches that do not run included."""
    yield from (role.value for role in Role)
    for node_id in (each for name in LOADER_NODES for each in prompt.ids_of(name)):
        yield from (f"{node_id}:{role.value}" for role in Role)
    for node_id in prompt.ids_of("StagehandModelConfig"):
        inputs = prompt.entry(node_id)["inputs"]
        yield from (name for key in ("label", "file") if isinstance(name := inputs.get(key), str))


def _queued_plan(builder: WorkloadBuilder, without_policy: WorkloadBuilder) -> QueuedPlan:
    choices: dict[Hashable, DeviceChoice] = {}
    fingerprints: dict[str, str] = {}
    keys: dict[str, Hashable] = {}
    for node_id, loaded in sorted(builder.loaders.items()):
        without = without_policy.loaders.get(node_id)
        fingerprint = "" if without and without.build_key == loaded.build_key else repr(loaded.build_key)
        while True:
            own = {
                model_key(loaded.configs, fingerprint, each.id): DeviceChoice(each.device, each.cap_bytes)
                for each in loaded.footprints
            }
            if all(choices.get(key, choice) == choice for key, choice in own.items()):
                break
            # ComfyUI would share one output between two like Loaders, which are on different cards.
            fingerprint += "+"
        choices |= own
        keys |= {each.id: model_key(loaded.configs, fingerprint, each.id) for each in loaded.footprints}
        fingerprints[node_id] = fingerprint
    environment = builder.environment
    return QueuedPlan(environment.resolved.policy, environment.execution_devices, fingerprints, choices, keys)

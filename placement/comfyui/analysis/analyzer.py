"""From a graph to its plan."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...devices.machine import Machine
from ...errors import Finding
from ...pacing import current_pace
from ...planning.plan import Plan
from ...planning.rates import RateBook
from ...planning.resolved_policy import ResolvedPolicy
from ..build.environment import Environment
from ..memory import survey
from ..models.kinds import LOADER_NODES
from ..session.queued import QueuedPlan, stock_stages_of, upcoming_of
from ..session.state import SESSION
from .apply_policy import with_policy
from .card_uses import plan_with_other_cards
from .prompt import Prompt
from .walk import walk
from .workload_builder import WorkloadBuilder

# ComfyUI checks these itself, and drops only the outputs that have them.
LEFT_TO_COMFYUI = ("bad_link", "bad_value", "cycle", "unknown_node", "missing_input")
_DROPPED = "ComfyUI leaves out the outputs that need it, and runs the others."
_LATE = Finding(
    "out_of_time",
    "There was no time to trace every stage, so some have a formula. Plan again to go on from here.",
)


@dataclass(frozen=True)
class Analysis:
    plan: Plan
    needed: Collection[str]  # the nodes that are sure to run, and those for which ComfyUI must drop an output
    has_output: bool
    queued: QueuedPlan
    files: Collection[str]  # that it rests on
    tokenizers: Mapping[str, Callable[..., Any]]  # of the nodes whose words count only by their tokens

    def to_json(self) -> dict[str, Any]:
        return {"ready_to_run": self.plan.valid and self.has_output, "placement_plan": self.plan.to_json()}


def analyze(graph: Any, machine: Machine | None = None, outputs: Collection[str] | None = None) -> Analysis:
    """Plans a graph, for this machine unless one is given, and for all output nodes unless some are."""
    prompt = Prompt(graph)
    roots = [each for each in prompt.output_ids() if outputs is None or each in outputs]
    first = _read(prompt, roots, Environment(ResolvedPolicy.of(machine or survey()), is_live=machine is None))
    dropping = [
        each for each in first.faults if each.node_id in first.needed and _drops_its_outputs(prompt, each)
    ]
    notes: list[Finding] = []
    if sound := _without_dropped_outputs(first, roots, dropping):
        first, roots = sound
        notes = [replace(each, message=f"{each.message} {_DROPPED}") for each in dropping]
    environment, workload, queued = with_policy(first, partial(_read, prompt, roots))
    workload = replace(workload, blockers=(*prompt.unknown_types(), *workload.blockers))
    plan, other_cards = plan_with_other_cards(
        environment, workload, RateBook() if machine else SESSION.rates.book
    )
    notes += [_LATE] * current_pace().is_late
    plan = replace(plan, warnings=(*notes, *plan.warnings, *SESSION.rates.warnings))
    upcoming = upcoming_of(plan, first.paths, first.extents)
    queued = replace(
        queued,
        limit=plan.limit,
        other_cards={queued.keys[name]: each for name, each in other_cards.items()},
        stock_stages=stock_stages_of(plan),
        upcoming=upcoming,
        unfollowed=first.unfollowed,
    )
    needed = {*first.needed, *(str(each.node_id) for each in dropping)}
    return Analysis(plan, needed, bool(roots), queued, first.files, _tokenizers(first))


def _tokenizers(builder: WorkloadBuilder) -> dict[str, Callable[..., Any]]:
    """A node that no rule reads is sized by its last run with the same inputs, words included."""
    before = builder.prompt.sources_of(filter(builder.prompt.is_linked_to, builder.unfollowed))
    return {node_id: each for node_id, each in builder.tokenizers.items() if node_id not in before}


def _read(prompt: Prompt, roots: list[str], environment: Environment) -> WorkloadBuilder:
    builder = WorkloadBuilder(environment, prompt)
    if not roots:
        message = "The graph has no output node. Add one, such as Save Image."
        builder.warnings.append(Finding("no_output", message))
    builder.needed = walk(prompt, builder, roots or prompt.last_ids())
    return builder


def _without_dropped_outputs(
    whole: WorkloadBuilder, roots: list[str], faults: list[Finding]
) -> tuple[WorkloadBuilder, list[str]] | None:
    """A reading of the outputs that ComfyUI would still run, and their ids."""
    dropped = whole.prompt.users_of(str(each.node_id) for each in faults)
    if not faults or not (kept := [each for each in roots if each not in dropped]):
        return None
    sound = _read(whole.prompt, kept, whole.environment)
    # A preview of an input is not the run that the user means.
    return (sound, kept) if sound.workload().components else None


def _drops_its_outputs(prompt: Prompt, fault: Finding) -> bool:
    """A missing file does so where its name is checked at the queue, which is at any node but a Loader."""
    is_loader = prompt.entry(str(fault.node_id))["class_type"] in LOADER_NODES
    return fault.code in LEFT_TO_COMFYUI or (fault.code == "missing_file" and not is_loader)

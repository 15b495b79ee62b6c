"""From a graph to its plan."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ...devices.machine import Machine
from ...errors import Finding
from ...planning.plan import Plan
from ...planning.resolved_policy import ResolvedPolicy
from ...planning.run_plan import plan_run
from ..build.environment import Environment
from ..memory import survey
from ..session.queued import QueuedPlan, stock_stages_of, upcoming_of
from ..session.state import SESSION
from .apply_policy import with_policy
from .prompt import Prompt
from .walk import walk
from .workload_builder import WorkloadBuilder

T = TypeVar("T")


@dataclass(frozen=True)
class Analysis:
    plan: Plan
    needed: Collection[str]  # the nodes that are sure to run
    has_output: bool
    queued: QueuedPlan
    files: Collection[str]  # that it rests on

    def to_json(self) -> dict[str, Any]:
        return {"ready_to_run": self.plan.valid and self.has_output, "placement_plan": self.plan.to_json()}


def analyze(graph: Any, machine: Machine | None = None, outputs: Collection[str] | None = None) -> Analysis:
    """Plans a graph, for this machine unless one is given, and for all output nodes unless some are."""
    prompt = Prompt(graph)
    roots = [each for each in prompt.output_ids() if outputs is None or each in outputs]

    def read(environment: Environment) -> WorkloadBuilder:
        builder = WorkloadBuilder(environment, prompt)
        if not roots:
            message = "The graph has no output node. Add one, such as Save Image."
            builder.warnings.append(Finding("no_output", message))
        builder.needed = walk(prompt, builder, roots or prompt.last_ids())
        return builder

    first = read(Environment(ResolvedPolicy.of(machine or survey()), is_live=machine is None))
    environment, workload, queued = with_policy(first, read)
    workload = replace(workload, blockers=(*prompt.unknown_types(), *workload.blockers))
    plan = plan_run(workload, environment.machine, environment.reserve_bytes)
    upcoming = upcoming_of(plan, first.paths, first.extents)
    queued = replace(queued, limit=plan.limit, stock_stages=stock_stages_of(plan), upcoming=upcoming)
    return Analysis(plan, first.needed, bool(roots), queued, first.files)


def in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(SESSION.analyzer, work)

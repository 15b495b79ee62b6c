"""From a graph to its plan."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ...devices.machine import Machine
from ...errors import Finding
from ...planning.plan import Plan
from ...planning.roster import Roster
from ...planning.run_plan import plan_run
from ..memory import survey
from ..seating import Seating
from ..target import Target
from ..upcoming import Upcoming, upcoming_of
from .placing import place
from .prompt import Prompt
from .reading import Reading
from .walk import walk

T = TypeVar("T")

# One at a time, off the server's event loop. The thread starts with the first analysis.
_WORKER = ThreadPoolExecutor(1, thread_name_prefix="analyzer")


@dataclass(frozen=True)
class Analysis:
    plan: Plan
    needed: Collection[str]  # the nodes that are sure to run
    has_output: bool
    seating: Seating
    upcoming: Sequence[Upcoming]
    files: Collection[str]  # that it rests on

    def to_json(self) -> dict[str, Any]:
        return {"ready_to_run": self.plan.valid and self.has_output, "placement_plan": self.plan.to_json()}


def analyze(graph: Any, machine: Machine | None = None, outputs: Collection[str] | None = None) -> Analysis:
    """For this machine unless one is given, and for all output nodes unless some are."""
    prompt = Prompt(graph)
    roots = [each for each in prompt.output_ids() if outputs is None or each in outputs]

    def read(target: Target) -> Reading:
        reading = Reading(target, prompt)
        if not roots:
            message = "The graph has no output node. Add one, such as Save Image."
            reading.warnings.append(Finding("no_output", message))
        reading.needed = walk(prompt, reading, roots or prompt.last_ids())
        return reading

    first = read(Target(Roster.of(machine or survey()), is_live=machine is None))
    target, workload, seating = place(first, read)
    workload = replace(workload, blockers=(*prompt.unknown_types(), *workload.blockers))
    plan = plan_run(workload, target.machine, target.reserve_bytes)
    return Analysis(
        plan, first.needed, bool(roots), seating, upcoming_of(plan, first.paths, first.extents), first.files
    )


def in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_WORKER, work)

"""Measures a workflow on a server of its own, so that no run inherits memory from another."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .memory import MIB
from .server import ComfyServer, Run
from .workflows import Workflow

# ComfyUI finishes starting, and collects garbage after a prompt, just after it says that it is done.
SETTLE_SECONDS = 2


@dataclass(frozen=True)
class Cost:
    """Resident memory as growth over the idle server."""

    peak_bytes: int
    kept_bytes: int
    seconds: float


@dataclass(frozen=True)
class Measurement:
    idle_bytes: int
    exact: bool
    stages: dict[str, Cost]
    whole: Cost
    queued_s: float  # from the request to the end of the run, planning included
    digest: dict[str, Any]
    picture: Path | None
    plan: Any
    reread_mib: float | None
    run: Run


def measure(
    workflow: Workflow,
    base_dir: Path,
    flags: Sequence[str],
    files: Sequence[tuple[str, Path]],
    plan: bool = False,
    again: Workflow | None = None,
) -> Measurement:
    """`measure_on` a server that is started for it."""
    with ComfyServer(base_dir, flags, model_folders=[(kind, path.parent) for kind, path in files]) as server:
        return measure_on(server, workflow, plan, again)


def measure_on(
    server: ComfyServer, workflow: Workflow, plan: bool = False, again: Workflow | None = None
) -> Measurement:
    """The server must be fresh. With `plan` the graph is analyzed first. `again` runs afterwards, to see
    what weights that reads."""

    def baseline_at(mapped_bytes: int) -> int:
        """Reading a large file makes the system drop the server's library pages, which would hide growth."""
        return idle_bytes - max(0, idle_mapped_bytes - mapped_bytes)

    time.sleep(SETTLE_SECONDS)
    idle_bytes = server.memory.resident_bytes()
    idle_mapped_bytes = server.memory.mapped_bytes()
    analysis = server.post("/stagehand/analyze", {"prompt": workflow.prompt}) if plan else {}
    start = time.perf_counter()
    run = server.run(workflow.prompt, timeout=math.inf)
    queued_s = time.perf_counter() - start
    time.sleep(SETTLE_SECONDS)
    baseline = baseline_at(server.memory.mapped_bytes())
    whole = Cost(run.peak_bytes - baseline, server.memory.resident_bytes() - baseline, run.seconds)
    reread_mib = None
    if again:
        report = server.get(f"/stagehand/runs/{server.run(again.prompt, timeout=math.inf).prompt_id}")
        assert len(report["stages"]) == len(again.stages), "a stage came from ComfyUI's cache"
        reread_mib = sum(stage["read_mb"] for stage in report["stages"])
    stages = {}
    for name, nodes in workflow.stages.items():
        runs = sorted((run.nodes[node.id] for node in nodes), key=lambda node: node.end)
        peak_bytes = max(node.peak_bytes for node in runs)
        seconds = sum(node.seconds for node in runs)
        baseline = baseline_at(runs[-1].end_mapped_bytes)
        stages[name] = Cost(peak_bytes - baseline, runs[-1].end_bytes - baseline, seconds)
    picture = None
    if workflow.picture is not None:
        picture = server.base_dir / "output" / run.output(workflow.picture)["images"][0]["filename"]
    return Measurement(
        idle_bytes,
        server.memory.exact,
        stages,
        whole,
        queued_s,
        run.digest(workflow.digest),
        picture,
        analysis.get("placement_plan"),
        reread_mib,
        run,
    )


def print_table(sides: Mapping[str, Measurement]) -> None:
    measurements = list(sides.values())
    print("\nThe server's resident memory in MiB above its idle size, mapped file pages included:\n")
    print(f"{'':10}" + "".join(f"{name:>28}" for name in sides))
    print(f"{'':10}" + f"{'peak':>11}{'after':>8}{'seconds':>9}" * len(sides))
    rows = {stage: [side.stages[stage] for side in measurements] for stage in measurements[0].stages}
    rows["whole run"] = [side.whole for side in measurements]
    for name, costs in rows.items():
        cells = (f"{c.peak_bytes / MIB:11,.0f}{c.kept_bytes / MIB:8,.0f}{c.seconds:9.1f}" for c in costs)
        print(f"{name:10}" + "".join(cells))
    idle = ", ".join(f"{name} {side.idle_bytes / MIB:,.0f} MiB" for name, side in sides.items())
    peaks = "exact" if all(side.exact for side in measurements) else "sampled, so a short one can be missed"
    print(f"\nThe whole run includes the loader nodes. Idle size: {idle}. Peaks are {peaks}.")

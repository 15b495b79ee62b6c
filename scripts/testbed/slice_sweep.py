"""A sampler under falling memory limits: the way that each gets, and its time against its working memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .graphs import Graph, Node
from .server import ComfyServer

MOST_SLICED, MOST_SPILLED = 1.15, 1.20  # times the whole step
_STEPS = 48  # from the whole pass's peak down to none of its working memory

# Gives a graph and its sampler for a limit in GiB, which 0 lifts.
Limited = Callable[[float], tuple[Graph, Node]]


@dataclass(frozen=True)
class Rung:
    limit_gb: float
    way: str
    slice_tokens: int | None
    working_mb: float

    @property
    def title(self) -> str:
        return f"{self.way}, {self.slice_tokens:,} tokens" if self.slice_tokens else self.way


def rungs(server: ComfyServer, limited: Limited, device_id: str) -> Iterator[Rung]:
    """The whole pass and each other way that the planner comes to, with the largest limit that gets it."""

    def planned(limit_gb: float) -> tuple[Rung | None, dict[str, Any]]:
        graph, sampler = limited(limit_gb)
        graph.add("TestbedDigest", value=sampler)
        plan = server.post("/stagehand/analyze", {"prompt": graph.prompt, "advice": False})["placement_plan"]
        stage = plan["stages"][-1]
        rung = Rung(limit_gb, stage["way"], stage["slice_tokens"], stage["parts_mb"][device_id]["working"])
        fits = plan["valid"] and not any(each["code"] == "tight" for each in plan["warnings"])
        return rung if fits else None, stage

    last, stage = planned(0)
    assert last is not None
    yield last
    parts = stage["parts_mb"][device_id]
    for step in range(1, _STEPS):
        less_mb = (parts["working"] + parts["allowance"]) * step / _STEPS
        rung, _ = planned((stage["peak_mb"][device_id] - less_mb) / 1024)
        if rung is None:
            return
        if rung.working_mb < last.working_mb:
            yield (last := rung)


def plot(points: Sequence[tuple[Rung, float]], title: str, path: Path) -> None:
    """Each point has its time as a ratio to the first one's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    whole_mb = points[0][0].working_mb
    for way in dict.fromkeys(rung.way for rung, _ in points):
        own = [(100 * rung.working_mb / whole_mb, ratio) for rung, ratio in points if rung.way == way]
        axes.plot(*zip(*own, strict=True), "o-", label=way)
    axes.set(title=title, xlabel="Planned working memory, % of the whole pass's", ylabel="Step time / whole")
    axes.set_xlim(0, 105)
    axes.set_ylim(min(0.9, *(ratio - 0.05 for _, ratio in points)), max(1.25, *(r + 0.05 for _, r in points)))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
    print(f"The plot is {path}")

"""A server on the card, with the probe that times steps and reads memory."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from testbed.graphs import Graph, Node
from testbed.server import PROBE, ComfyServer, ServerError, on_virtual_cards

from .graphs import Model, Size, sampling

_numbers = itertools.count()


@dataclass(frozen=True)
class Outcome:
    digest: dict[str, Any]
    card: dict[str, Any]  # the probe's answer
    # The last stage in the plan and in the run's report. Empty for a graph of stock nodes.
    planned: dict[str, Any]
    reported: dict[str, Any]


@contextlib.contextmanager
def serving(
    scratch: Path, name: str, virtual: bool, flags: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> Iterator[ComfyServer]:
    """Its models are in `scratch`/models."""
    launcher = on_virtual_cards() if virtual else None
    with ComfyServer(scratch / name, flags, launcher, scratch / "models", env=env, packs=PROBE) as server:
        yield server
    if "STREAM RACE" in server.log:
        raise ServerError(f"The virtual cards reported a stream race in {name}. Its log has the place.")


def read_card(server: ComfyServer) -> dict[str, Any]:
    return dict(server.post("/testbed/card"))


def unload_models(server: ComfyServer) -> None:
    """With a Release, which unlike /free is known to be done when the run is."""
    graph = Graph()
    fresh = graph.add("TestbedAgain", latent=graph.add("TestbedLatent", shape="1"), number=next(_numbers))
    graph.add("TestbedDigest", value=graph.add("StagehandRelease", value=fresh, scope="all"))
    server.run(graph.prompt)


def warm_up(server: ComfyServer, model: Model, size: Size, steps: int) -> None:
    """A first run is unlike the rest: kernels have yet to take their room, and no rate is known."""
    run_graph(server, *sampling(model, size, steps, staged=True, lora=False))


def run_graph(server: ComfyServer, graph: Graph, output: Node) -> Outcome:
    digest = graph.add("TestbedDigest", value=output)
    planned: dict[str, Any] = {}
    if any(node["class_type"] == "StagehandLoader" for node in graph.prompt.values()):
        plan = server.post("/stagehand/analyze", {"prompt": graph.prompt, "advice": False})["placement_plan"]
        if plan["blockers"]:
            raise ServerError(f"The planner refused it: {plan['blockers'][0]['message']}")
        planned = plan["stages"][-1]
    read_card(server)  # which starts its peaks anew
    run = server.run(graph.prompt)
    reported = server.get(f"/stagehand/runs/{run.prompt_id}")["stages"][-1] if planned else {}
    return Outcome(run.digest(digest), read_card(server), planned, reported)

"""Planned against measured time of a sampler, after one run at another size on a fresh server."""

from pathlib import Path

from testbed import comfyui
from testbed.graphs import Graph
from testbed.results import Result
from testbed.server import ComfyServer

from . import graphs
from .graphs import Model, Size
from .serving import serving, unload_models

MOST_ERROR = 0.25


def run(result: Result, scratch: Path) -> None:
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    small = result.virtual_cards
    cases: list[tuple[Model, Size, Size]] = [(graphs.narrow_wan(8), (128, 128, 1), (160, 160, 1))]
    if not small:
        cases = [
            (graphs.flux(0.1, 512), (768, 768, 1), (1280, 1280, 1)),
            (graphs.wan(0.1, 512), (832, 480, 9), (832, 480, 33)),
        ]
    for model, first, second in cases:
        model.write(scratch)
        for holding in ("cpu",) if small else (None, "cpu"):
            with serving(scratch, f"times-{model.file}-{holding}", small) as server:
                planned_s, measured_s = planned_and_measured(
                    server, model, holding, (first, second), 2 if small else 30
                )
            case = f"{model.title} {graphs.size_text(second)}, {'streamed' if holding else 'resident'}"
            result.add(
                f"{case}: {planned_s} s planned, {measured_s} measured",
                case=case,
                planned_s=planned_s,
                measured_s=measured_s,
            )
            holds = planned_s is not None and abs(planned_s / measured_s - 1) <= MOST_ERROR
            result.judge(f"{case}: its time is planned within {MOST_ERROR:.0%}", holds, True)


def planned_and_measured(
    server: ComfyServer, model: Model, holding: str | None, sizes: tuple[Size, Size], steps: int
) -> tuple[float | None, float]:
    """The seconds of the second size's stage. It begins with no model loaded, as a plan does."""
    for size in sizes:
        unload_models(server)
        graph = Graph()
        loader = graphs.add_loader(graph, "diffusion_models", model.file, holding)
        kind = "StagehandSamplerCustomAdvanced"
        graph.add(
            "TestbedDigest", value=graphs.add_sampling(graph, kind, loader[0], model, size, steps, False)
        )
        plan = server.post("/stagehand/analyze", {"prompt": graph.prompt, "advice": False})["placement_plan"]
        report = server.get(f"/stagehand/runs/{server.run(graph.prompt).prompt_id}")
    return plan["seconds"], report["stages"][-1]["seconds"]

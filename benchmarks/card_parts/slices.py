"""Sliced and spilled steps against the whole one, with the weights resident."""

import importlib.util
from pathlib import Path
from statistics import median

from testbed import comfyui, slice_sweep
from testbed.graphs import Graph, Node
from testbed.results import Result

from . import graphs
from .serving import run_graph, serving


def run(result: Result, scratch: Path) -> None:
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    small = result.virtual_cards
    model, size = (graphs.thin_wan(8), (512, 512, 5)) if small else (graphs.wan(0.05, 512), (1280, 720, 81))
    model.write(scratch)

    def limited(limit_gb: float) -> tuple[Graph, Node]:
        graph = Graph()
        limit = graph.add("StagehandVRAMLimit", vram_gb=limit_gb, ram_gb=0)
        loader = graphs.add_loader(graph, "diffusion_models", model.file, "cuda", vram_limit=limit)
        return graph, graphs.add_sampling(graph, "StagehandSamplerCustomAdvanced", loader[0], model, size, 2)

    title, points, whole_s = f"{model.title} {graphs.size_text(size)}", [], 0.0
    with serving(scratch, "slices", small) as server:
        uuid = next(card["uuid"] for card in server.get("/stagehand/devices")["gpus"] if card["main"])
        rungs = list(slice_sweep.rungs(server, limited, uuid))
        for rung in {each.way: each for each in rungs}.values() if small else rungs:
            found = run_graph(server, *limited(rung.limit_gb))
            step_s = median(found.card["step_seconds"][1:])
            whole_s = whole_s or step_s
            points.append((rung, ratio := step_s / whole_s))
            case, measured_mb = f"{title}, {rung.title}", found.reported["measured_mb"][uuid]
            line = f"{case}: {step_s:.3f} s a step, {rung.working_mb:,.0f} MiB planned beside the weights"
            result.add(
                f"{line}, peak {measured_mb:,.0f}", case=case, step_s=step_s, **vars(rung), **vars(found)
            )
            holds = found.reported["way"] == rung.way and not found.reported["overrun_mb"]
            result.judge(f"{case}: finite, as planned and within its limit", holds and found.digest["finite"])
            if rung.slice_tokens:
                most = slice_sweep.MOST_SLICED if rung.way == "sliced" else slice_sweep.MOST_SPILLED
                result.judge(
                    f"{case}: takes {ratio:.3f}x the whole step, at most {most}", ratio <= most, True
                )
    if not small and importlib.util.find_spec("matplotlib"):  # a bundle has none, and the figures are saved
        slice_sweep.plot(points, f"{title}, {result.machine['card']}", result.path.with_suffix(".png"))

"""How long POST /stagehand/analyze takes for full-size Flux and Wan 14B, which are sparse files here.

Each model gets a fresh server, and is planned for a 24 GiB card and for the CPU.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.graphs import Graph

if TYPE_CHECKING:
    from testbed.server import ComfyServer

FIRST_TARGET_S, REPEAT_TARGET_S, ANSWER_TARGET_S = 10, 0.2, 1
READ_TARGET_MIB = 64  # headers, tokenizers and Python's own imports
WAN_TARGET_S = 3
GROWTH_TARGET = 12
CARD, TWO_CARDS, LAPTOP = (
    json.loads((comfyui.ROOT / "tests" / "machines" / f"{name}.json").read_text())
    for name in ("one-24gb", "24gb-and-12gb", "laptop-6gb")
)


def analyze(server: "ComfyServer", graph: Graph, machine: Any) -> float:
    start = time.perf_counter()
    request = {"prompt": graph.prompt, "machine": machine, "advice": False}
    plan = server.post("/stagehand/analyze", request)["placement_plan"]
    seconds = time.perf_counter() - start
    if estimates := {stage["estimate"] for stage in plan["stages"]} - {"traced"}:
        sys.exit(f"error: the plan has {estimates} stages, so its time says nothing. {plan['warnings']}")
    return seconds


def repeated(server: "ComfyServer", graph: Graph, machine: Any) -> float:
    return statistics.median(analyze(server, graph, machine) for _ in range(5))


def first(server: "ComfyServer", graph: Graph, machine: Any) -> tuple[float, float]:
    """Its time, and the longest that another request took meanwhile."""
    slowest = 0.0
    with ThreadPoolExecutor(1) as pool:
        analysis = pool.submit(analyze, server, graph, machine)
        while not analysis.done():
            start = time.perf_counter()
            server.get("/queue")
            slowest = max(slowest, time.perf_counter() - start)
            time.sleep(0.05)
        return analysis.result(), slowest


def chain(files: Any, nodes: int) -> Graph:
    """Samplers in a row, with nine latent nodes before each."""
    graph = Graph()
    loader = workflows.add_loader(graph, files, holding=None)
    text = graph.add("StagehandTextEncode", clip=loader[1], positive="a lighthouse")
    latent = workflows.add_empty_latent(graph, 1024, 1024)
    while len(graph.prompt) < nodes - 1:
        if len(graph.prompt) % 10:
            latent = graph.add("LatentMultiply", samples=latent, multiplier=1.0)[0]
        else:
            latent = workflows.add_sampler(
                graph, "StagehandSampler", loader[0], text[0], text[0], latent, 4, 1
            )[0]
    graph.add("TestbedDigest", value=latent)
    return graph


def diamond(files: Any, merges: int) -> Graph:
    """Each Merge takes the one before it twice."""
    graph = chain(files, 20)
    loader = next(each["inputs"] for each in graph.prompt.values() if "model_configs" in each["inputs"])
    for _ in range(merges):
        merged = loader["model_configs"]
        loader["model_configs"] = list(
            graph.add("StagehandMergeModelConfigs", model_config_1=merged, model_config_2=merged)[0]
        )
    return graph


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    environment.enter()
    import psutil

    from testbed import full_size
    from testbed.server import ComfyServer

    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    benchmarking.print_machine()
    targets = {}
    with benchmarking.models_folder(None) as folder:
        flux, wan = full_size.write_flux(folder), full_size.write_wan(folder)
        picture = full_size.graph(flux, 1024, 1024, holding=None)
        video = full_size.graph(wan, 1280, 720, 81, holding=None)
        cases = {
            "Flux 1024x1024, card": (picture, CARD),
            "Flux 1024x1024, CPU": (picture, None),
            "Flux 1024x1024, Policy": (
                full_size.graph(flux, 1024, 1024, 1, {"mode": "auto"}, holding=None),
                TWO_CARDS,
            ),
            "Wan 14B 1280x720x81, card": (video, CARD),
            "Wan 14B 1280x720x81, CPU": (video, None),
            "Wan 14B 1280x720x81, 6 GB": (video, LAPTOP),
            "Wan 14B 640x640x1001, card": (full_size.graph(wan, 640, 640, 1001, holding=None), CARD),
        }

        def serve() -> ComfyServer:
            return ComfyServer(comfyui.CACHE / "benchmarks" / "analysis", benchmarking.FLAGS, None, folder)

        print(f"\n{'':32}{'first s':>9}{'repeat s':>10}{'other request s':>17}{'read MiB':>10}")
        for name, (graph, machine) in cases.items():
            with serve() as server:
                process = psutil.Process(server.pid)
                before = benchmarking.bytes_read(process)
                first_s, answer_s = first(server, graph, machine)
                repeat_s = repeated(server, graph, machine)
                read_mib = (benchmarking.bytes_read(process) - before) / (1 << 20)
            print(f"{name:32}{first_s:9.1f}{repeat_s:10.3f}{answer_s:17.2f}{read_mib:10.0f}", flush=True)
            most_s = WAN_TARGET_S if "Wan" in name else FIRST_TARGET_S
            targets[f"{name}: first within {most_s} s"] = first_s <= most_s
            targets[f"{name}: repeat within {REPEAT_TARGET_S} s"] = repeat_s <= REPEAT_TARGET_S
            targets[f"{name}: others answered within {ANSWER_TARGET_S} s"] = answer_s <= ANSWER_TARGET_S
            targets[f"{name}: no weights read"] = read_mib <= READ_TARGET_MIB
        with serve() as server:
            for noun, build in (("nodes", chain), ("merges", diamond)):
                small, large = (repeated(server, build(flux, count), CARD) for count in (200, 2000))
                print(
                    f"200 {noun} take {small:.2f} s and 2,000 take {large:.2f} s: {large / small:.1f} times."
                )
                targets[f"ten times the {noun}: at most {GROWTH_TARGET} times as long"] = (
                    large <= GROWTH_TARGET * small
                )
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

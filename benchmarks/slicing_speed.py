"""A sliced step against a whole one on the CPU: two blocks of Wan 2.1 1.3B, resident, at 8,190 tokens."""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.graphs import Graph, Node

WAN = (1536, 8960, 2)  # dim, ffn_dim, layers
LATENT = "1 16 7 60 78"
ROUNDS = 3
FLAGS = ("--cpu",)
PLOT = comfyui.CACHE / "slices.png"


def main() -> int:
    parser = benchmarking.argument_parser(__doc__)
    parser.set_defaults(steps=1)
    options = parser.parse_args()
    environment.enter(Path(__file__).with_name("requirements.txt"))
    comfyui.import_comfyui(comfyui.locate(), list(FLAGS))
    import torch

    from testbed import models, slice_sweep
    from testbed.server import ComfyServer

    benchmarking.print_machine(FLAGS)
    with benchmarking.models_folder(options.models) as folder:
        path = folder / "diffusion_models" / "two_blocks.safetensors"
        models.write_wan(path, *WAN, dtype=torch.float32)

        def limited(limit_gb: float, seed: int = 0) -> tuple[Graph, Node]:
            graph = Graph()
            loader = workflows.add_loader(
                graph, (("diffusion_models", path),), holding="cpu", ram_gb=limit_gb
            )
            text = graph.add("TestbedConditioning", seed=seed, tokens=512, width=4096)[0]
            latent = graph.add("TestbedLatent", shape=LATENT)[0]
            kind = "StagehandSampler"
            return graph, workflows.add_sampler(
                graph, kind, loader[0], text, text, latent, options.steps, 1.0
            )

        with ComfyServer(folder / "server", FLAGS, None, folder) as server:
            rungs = list(slice_sweep.rungs(server, limited, "cpu"))
            rungs = [rungs[0], *rungs[:0:-2][::-1]]  # every other size, with the smallest
            seconds: list[list[float]] = [[] for _ in rungs]
            reports = {}
            for seed in range(ROUNDS):
                for rung, times in zip(rungs, seconds, strict=True):
                    graph, sampler = limited(rung.limit_gb, seed)
                    graph.add("TestbedDigest", value=sampler)
                    run = server.run(graph.prompt)
                    times.append(run.nodes[sampler.id].seconds)
                    reports[rung] = server.get(f"/stagehand/runs/{run.prompt_id}")["stages"][-1]

    print(f"\n{'':24}{'working, MiB':>13}{'peak':>7}{'limit':>7}{'step, s':>9}{'/ whole':>9}   range")
    points, targets = [], {}
    for rung, times in zip(rungs, seconds, strict=True):
        ratios = [own / whole for own, whole in zip(times, seconds[0], strict=True)]
        points.append((rung, ratio := statistics.median(ratios)))
        report = reports[rung]
        memory = f"{rung.working_mb:13,.0f}{report['measured_mb']['cpu']:7,.0f}{rung.limit_gb * 1024:7,.0f}"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{rung.title:24}{memory}{statistics.median(times):9.1f}{ratio:8.2f}x   {spread}")
        if rung.slice_tokens:
            targets[f"{rung.title}: at most {slice_sweep.MOST_SLICED}x"] = ratio <= slice_sweep.MOST_SLICED
            targets[f"{rung.title}: as planned, within the limit"] = (
                report["way"] == rung.way and not report["overrun_mb"]
            )
    slice_sweep.plot(points, "Wan 2.1 1.3B at 8,190 tokens, on the CPU", PLOT)
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

"""The time of a sampling step with GGUF weights beside bfloat16, and what each takes at rest.

The model has Wan 2.1 1.3B's width and fewer blocks, and is resident on the CPU. Runs take turns, so that a
busy machine slows all alike. Unpacking alone is timed too, beside the `gguf` package's.
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.graphs import Graph

WAN = (1536, 8960, 6)  # dim, ffn_dim, layers
SIDE, TOKENS = 368, 529
ROUNDS = 3
REST_TARGET = 1.1
FLAGS = ("--cpu",)
MIB = 1 << 20


def sampling(path: Path, seed: int, steps: int) -> tuple[Any, str]:
    graph = Graph()
    loader = workflows.add_loader(graph, (("diffusion_models", path),), holding="cpu")
    text = graph.add("TestbedConditioning", seed=seed, tokens=16, width=4096)
    latent = graph.add("TestbedLatent", shape=f"1 16 1 {SIDE // 8} {SIDE // 8}")[0]
    sampler = workflows.add_sampler(
        graph, "StagehandSampler", loader[0], text[0], text[0], latent, steps, 1.0
    )
    graph.add("TestbedDigest", value=sampler)
    return graph.prompt, sampler.id


def best_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(5))


def time_unpacking() -> None:
    import gguf
    import numpy as np
    import torch

    from testbed.gguf_files import random_blocks

    weights = comfyui.import_from_pack("placement.weights.unpacking")
    allocate = comfyui.import_from_pack("placement.runtime.host_memory").allocate
    print(f"\n{'one layer':12}{'package / Stagehand':>21}")
    for kind in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"):
        kind_type = gguf.GGMLQuantizationType[kind]
        packing = weights.Packing(kind, *gguf.GGML_QUANT_SIZES[kind_type])
        blocks = random_blocks(kind, WAN[0] * WAN[1] // packing.block_values, np.random.default_rng(0))
        own = partial(weights.unpack, torch.from_numpy(blocks).view(-1), packing, torch.float32, allocate)
        theirs = partial(gguf.quants.dequantize, blocks, kind_type)
        print(f"{kind:12}{best_seconds(theirs) / best_seconds(own):20.1f}x", flush=True)


def main() -> int:
    options = benchmarking.argument_parser(__doc__).parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), list(FLAGS))
    from testbed import architectures, gguf_files, models
    from testbed.server import ComfyServer

    benchmarking.print_machine(FLAGS)
    time_unpacking()
    with benchmarking.models_folder(options.models) as folder, ExitStack() as stack:
        paths = {"bfloat16": folder / "diffusion_models" / "plain.safetensors"}
        models.write_wan(paths["bfloat16"], *WAN)
        for kind in ("Q8_0", "Q4_K"):
            paths[kind] = folder / "diffusion_models" / f"{kind}.gguf"
            gguf_files.write_gguf(paths[kind], "wan", architectures.wan(*WAN), kind)
        seconds: dict[str, list[float]] = {name: [] for name in paths}
        servers, rest = {}, {}
        for name, path in paths.items():
            server = servers[name] = stack.enter_context(ComfyServer(folder / name, FLAGS, None, folder))
            prompt, sampler = sampling(path, 0, 1)
            # Held against released, which leaves library code out of the figure.
            server.run(prompt)
            held = server.memory.resident_bytes()
            graph = Graph()
            graph.prompt = prompt
            graph.add("TestbedDigest", value=graph.add("StagehandRelease", value=[sampler, 0]))
            server.run(prompt)
            rest[name] = held - server.memory.resident_bytes()
            server.run(sampling(path, 1, 1)[0])
        for seed in range(2, 2 + ROUNDS):
            for name, path in paths.items():
                prompt, sampler = sampling(path, seed, options.steps)
                seconds[name].append(servers[name].run(prompt).nodes[sampler].seconds)
        sizes = {name: path.stat().st_size for name, path in paths.items()}

    print(f"\n{TOKENS} tokens  {'file MiB':>10}{'at rest':>9}{'step / bfloat16, median':>25}   range")
    for name in paths:
        ratios = [own / plain for own, plain in zip(seconds[name], seconds["bfloat16"], strict=True)]
        memory = f"{sizes[name] / MIB:10.0f}{rest[name] / sizes[name]:8.2f}x"
        print(f"{name:12}{memory}{statistics.median(ratios):24.2f}x   {min(ratios):.2f} to {max(ratios):.2f}")
    return benchmarking.verdict(
        {
            f"{name} rests in at most {REST_TARGET} times its file": rest[name] <= REST_TARGET * sizes[name]
            for name in paths
        }
    )


if __name__ == "__main__":
    sys.exit(main())

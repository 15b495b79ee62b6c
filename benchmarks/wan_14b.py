"""Host memory of Wan 2.1 14B sampling a small latent with its weights streamed from disk.

The weights are random and the work is on the CPU. It needs 28 GiB of disk. There is no stock side: the point
is a model that does not fit in RAM.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.arguments import whole_number
from testbed.benchmarking import GIB
from testbed.graphs import Graph
from testbed.workflows import WAN_14B

PEAK_TARGET_MIB = 2048
DIM, FFN_DIM, LAYERS = WAN_14B
SIZE, FRAMES = 64, 5


def parse_arguments() -> argparse.Namespace:
    parser = benchmarking.argument_parser(__doc__)
    parser.add_argument("--layers", type=whole_number(), default=LAYERS, help="blocks (default %(default)s)")
    return parser.parse_args()


def write_model(folder: Path, layers: int) -> Path:
    from testbed import architectures, models

    path = folder / "diffusion_models" / f"wan_14b_{layers}_blocks.safetensors"
    if not path.exists():
        parameters = architectures.count_parameters(architectures.wan(DIM, FFN_DIM, layers))
        benchmarking.require_disk(folder, 2 * parameters)
        print(f"Writing {path}", flush=True)
        models.write_wan(path, DIM, FFN_DIM, layers)
    print(f"Wan 2.1: {layers} blocks of width {DIM}, bfloat16, {path.stat().st_size / GIB:.1f} GiB")
    return path


def sampling(files: tuple[tuple[str, Path], ...], steps: int) -> workflows.Workflow:
    graph = Graph()
    loader = workflows.add_loader(graph, files)
    text = graph.add("TestbedConditioning", seed=1, tokens=16, width=4096)
    latent = workflows.add_empty_latent(graph, SIZE, SIZE, FRAMES)
    sampler = workflows.add_sampler(
        graph, "StagehandSampler", loader[0], text[0], text[0], latent, steps, 1.0
    )
    digest = graph.add("TestbedDigest", value=sampler)
    return workflows.Workflow(graph.prompt, {"sample": [sampler]}, digest)


def main() -> int:
    options = parse_arguments()
    environment.enter()
    from testbed.measurement import measure, print_table
    from testbed.memory import MIB
    from testbed.server import ServerError

    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    benchmarking.print_machine()
    with benchmarking.models_folder(options.models) as folder:
        files = (("diffusion_models", write_model(folder, options.layers)),)
        print(f"Sampling {SIZE}x{SIZE}, {FRAMES} frames, {options.steps} steps", flush=True)
        base_dir = comfyui.CACHE / "benchmarks" / "wan"
        try:
            staged = measure(sampling(files, options.steps), base_dir, benchmarking.FLAGS, files)
        except ServerError as error:
            sys.exit(f"error: {error}")

    print_table({"staged": staged})
    peak_mib = staged.whole.peak_bytes / MIB
    return benchmarking.verdict(
        {
            f"peak growth {peak_mib:,.0f} MiB, at most {PEAK_TARGET_MIB:,}": peak_mib <= PEAK_TARGET_MIB,
            "the latent is finite": staged.digest["finite"],
        }
    )


if __name__ == "__main__":
    sys.exit(main())

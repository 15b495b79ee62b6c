"""The peak that /stagehand/analyze plans for each stage, against the one measured from outside the server.

SD 1.5, Flux and Wan at three sizes each, on the CPU, each on a fresh server. It needs 10 GiB of disk.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.graphs import Graph
from testbed.workflows import Files

UNDER, OVER = -0.05, 0.25

# Width, height, frames, and where the weights wait: None is automatic.
CASES: dict[str, list[tuple[int, int, int, str | None]]] = {
    "SD 1.5": [(256, 256, 1, None), (512, 512, 1, "disk"), (640, 768, 1, None)],
    "Flux": [(256, 256, 1, "disk"), (512, 512, 1, None), (768, 768, 1, "disk")],
    "Wan": [(128, 128, 5, None), (192, 128, 9, "disk"), (256, 160, 9, None)],
}


def write_models(folder: Path, family: str) -> Files:
    """Flux and Wan 1.3B have their real width and fewer blocks. The rest is whole."""
    from testbed import models

    writers: dict[str, dict[str, Callable[[Path], None]]] = {
        "SD 1.5": {"checkpoints": lambda path: models.write_sd15(path, full_size=True)},
        "Flux": {
            "diffusion_models": lambda path: models.write_flux(path, 1, 2),
            "text_encoders": models.write_clip_l,
            "vae": models.write_flux_vae,
        },
        "Wan": {
            "diffusion_models": lambda path: models.write_wan(path, 1536, 8960, 6),
            "text_encoders": models.write_umt5,
            "vae": lambda path: models.write_wan_vae(path, 96),
        },
    }
    files = []
    for kind, write in writers[family].items():
        path = folder / kind / f"{family} {kind}.safetensors"
        if not path.exists():
            benchmarking.require_disk(folder, 6 * benchmarking.GIB)
            write(path)
        files.append((kind, path))
    return tuple(files)


def workflow(family: str, files: Files, case: Any, steps: int) -> workflows.Workflow:
    *size, holding = case
    graph = Graph()
    loader = workflows.add_loader(graph, files, "stable_diffusion" if family == "Flux" else "auto", holding)
    text = graph.add("StagehandTextEncode", clip=loader[1], positive="a lighthouse")
    latent = workflows.add_empty_latent(graph, *size)
    cfg = 1.0 if family == "Flux" else 4.0
    sampler = workflows.add_sampler(
        graph, "StagehandSampler", loader[0], text[0], text[0], latent, steps, cfg
    )
    decode = graph.add("StagehandVAEDecode", samples=sampler, vae=loader[2])
    stages = {"encode": [text], "sample": [sampler], "decode": [decode]}
    return workflows.Workflow(graph.prompt, stages, graph.add("TestbedDigest", value=decode))


def main() -> int:
    parser = benchmarking.argument_parser(__doc__)
    parser.add_argument("--family", choices=CASES, action="append", help="default: all")
    options = parser.parse_args()
    environment.enter()
    from testbed.measurement import measure
    from testbed.memory import MIB

    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    benchmarking.print_machine(["--cpu"])
    print("\nPlanned / measured growth in MiB, and the plan's error:\n")
    print("| Model | Size | Weights | Encode | Sample | Decode |\n|---|---|---|---|---|---|")
    errors, finite = [], True
    with benchmarking.models_folder(options.models) as folder:
        for family in options.family or CASES:
            files = write_models(folder, family)
            for case in CASES[family]:
                job = workflow(family, files, case, options.steps)
                found = measure(job, comfyui.CACHE / "benchmarks" / "accuracy", ["--cpu"], files, plan=True)
                finite &= found.digest["finite"]
                cells = [family, "x".join(str(each) for each in case[:3] if each > 1), case[3] or "auto"]
                for stage in found.plan["stages"]:
                    planned, measured = stage["peak_mb"]["cpu"], found.stages[stage["kind"]].peak_bytes / MIB
                    errors.append(planned / measured - 1)
                    cells.append(f"{planned:,.0f} / {measured:,.0f} ({errors[-1]:+.0%})")
                print(f"| {' | '.join(cells)} |", flush=True)
    return benchmarking.verdict(
        {
            f"lowest error {min(errors):+.1%}, at least {UNDER:+.0%}": min(errors) >= UNDER,
            f"highest error {max(errors):+.1%}, at most {OVER:+.0%}": max(errors) <= OVER,
            "the pictures are finite": finite,
        }
    )


if __name__ == "__main__":
    sys.exit(main())

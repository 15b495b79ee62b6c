"""Host memory of a 5.8 GiB Flux with CLIP-L and the Flux VAE at 256x256, beside stock.

It is streamed from disk, placed automatically within 3 GiB, and placed automatically with no limit.
The weights are random and the work is on the CPU. It needs 7 GiB of disk, and stock needs 13 GiB of RAM.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.arguments import whole_number
from testbed.benchmarking import GIB

PEAK_TARGET_MIB = 1200
KEPT_TARGET_MIB = 300
LIMIT_GB = 3


def parse_arguments() -> argparse.Namespace:
    parser = benchmarking.argument_parser(__doc__)
    parser.add_argument("--double", type=whole_number(), default=4, help="double blocks (default 4)")
    parser.add_argument("--single", type=whole_number(0), default=12, help="single blocks (default 12)")
    parser.add_argument("--skip-stock", action="store_true", help="for a machine that stock does not fit")
    return parser.parse_args()


def write_models(folder: Path, double: int, single: int) -> tuple[tuple[str, Path], ...]:
    from testbed import architectures, models

    flux = folder / "diffusion_models" / f"flux_{double}_double_{single}_single.safetensors"
    if not flux.exists():
        benchmarking.require_disk(
            folder, 2 * architectures.count_parameters(architectures.flux(double, single))
        )
        print(f"Writing {flux}", flush=True)
        models.write_flux(flux, double, single)
    small = (models.CLIP_L, models.FLUX_VAE)
    models.write_small_models(folder, small)
    print(f"Flux: {double} double and {single} single blocks, bfloat16, {flux.stat().st_size / GIB:.1f} GiB")
    return tuple((path.parent.name, path) for path in (flux, *(models.model_path(folder, n) for n in small)))


def main() -> int:
    options = parse_arguments()
    environment.enter()
    from testbed.measurement import measure, print_table
    from testbed.memory import MIB
    from testbed.server import ServerError

    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    benchmarking.print_machine()
    builders: dict[str, Callable[[workflows.Job], workflows.Workflow]] = {
        "disk": workflows.staged,
        "limited": partial(workflows.staged, holding=None, ram_gb=LIMIT_GB),
        "automatic": partial(workflows.staged, holding=None),
    }
    if not options.skip_stock:
        builders["stock"] = workflows.stock
    sides = {}
    with benchmarking.models_folder(options.models) as folder:
        files = write_models(folder, options.double, options.single)
        job = workflows.Job(files, clip_type="stable_diffusion", size=256, steps=options.steps)
        for name, build in builders.items():
            print(f"Running {name}: {job.size}x{job.size}, {job.steps} steps", flush=True)
            try:
                again = build(replace(job, prompt="a harbour", steps=1)) if name == "automatic" else None
                base_dir = comfyui.CACHE / "benchmarks" / name
                sides[name] = measure(build(job), base_dir, benchmarking.FLAGS, files, again=again)
            except ServerError as error:
                sys.exit(f"error: {error}")

    print_table(sides)
    staged, limited_mib = sides["disk"], sides["limited"].whole.peak_bytes / MIB
    peak_mib, kept_mib = staged.whole.peak_bytes / MIB, staged.whole.kept_bytes / MIB
    targets = {
        f"peak growth {peak_mib:,.0f} MiB, at most {PEAK_TARGET_MIB:,}": peak_mib <= PEAK_TARGET_MIB,
        f"kept afterwards {kept_mib:,.0f} MiB, at most {KEPT_TARGET_MIB:,}": kept_mib <= KEPT_TARGET_MIB,
        f"with ram_gb {LIMIT_GB}, peak growth {limited_mib:,.0f} MiB": limited_mib <= LIMIT_GB * 1024,
        "with no limit, a second run reads under 0.05 MiB": sides["automatic"].reread_mib == 0,
        "the picture is finite": staged.digest["finite"],
        f"the picture is the same, bit for bit: {', '.join(sides)}": all(
            side.digest == staged.digest for side in sides.values()
        ),
    }
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

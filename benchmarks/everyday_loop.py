"""What users do all day with a model that fits, timed beside stock: a new seed, prompt, LoRA strength and
checkpoint, and the first checkpoint again.

A stock server and a staged one with automatic placement take each step in turn. A time runs from the request
to the end of the run, so it includes planning. Each round's other checkpoint is new to both servers.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment
from testbed.arguments import whole_number

DEVICES = {"cpu": "the CPU", "virtual": "a virtual card", "cuda": "the GPU"}


def parse_arguments() -> argparse.Namespace:
    parser = benchmarking.argument_parser(__doc__)
    parser.add_argument("--size", type=whole_number(16, 16), default=64, help="pixels, default %(default)s")
    parser.add_argument("--full-size", action="store_true", help="SD 1.5's whole UNet, not one level of it")
    parser.add_argument("--rounds", type=whole_number(), default=7, help="default %(default)s")
    parser.add_argument("--device", choices=DEVICES, action="append", help="default: cpu and virtual")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    from testbed import everyday
    from testbed.server import ServerError

    benchmarking.print_machine(())
    targets: dict[str, bool] = {}
    with benchmarking.models_folder(options.models) as folder:
        loop = everyday.prepare(folder, options.full_size, options.size, options.steps, options.rounds)
        for device in options.device or ["cpu", "virtual"]:
            try:
                with everyday.serving(folder, device) as servers:
                    found = everyday.race(servers, loop)
            except ServerError as error:
                sys.exit(f"error: {error}")
            print(f"\nOn {DEVICES[device]}, medians, and the range of the ratio:")
            same = all(times.same_pictures for times in found.values())
            targets[f"on {DEVICES[device]}, every picture is stock's"] = same
            for step, times in found.items():
                print(f"{step:20}{times}")
                if step != everyday.FIRST:
                    targets[f"on {DEVICES[device]}, {step}: {everyday.TARGET}"] = times.is_on_target
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

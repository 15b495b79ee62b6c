"""Mixed prompts on one server, with cancels, /free, faults of files, memory and the driver, and analyses.

Every finished picture must be stock's. Memory, threads and open files must end where the warm-up left them.
"""

import argparse
import sys
from functools import partial

from testbed import benchmarking, comfyui, environment
from testbed.arguments import whole_number


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=whole_number(), default=200, help="default %(default)s")
    parser.add_argument("--seed", type=whole_number(0), default=0, help="default %(default)s")
    parser.add_argument(
        "--device", choices=("cpu", "virtual", "cuda"), default="cpu", help="default %(default)s"
    )
    parser.add_argument("--sparser", type=whole_number(), default=1, help="times fewer analyses and /free")
    options = parser.parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    from testbed import models, soaking
    from testbed.server import ComfyServer, ServerError, fully_loading_flags, on_virtual_cards

    models.write_small_models(folder := comfyui.CACHE / "test-models")
    launcher = on_virtual_cards("--nvml") if options.device == "virtual" else None
    # Stock's pictures are those of fully loaded models.
    flags = {"cpu": ["--cpu"], "virtual": [], "cuda": fully_loading_flags()}[options.device]
    try:
        with ComfyServer(comfyui.CACHE / "soak", flags, launcher, folder) as server:
            tell = partial(print, flush=True)
            outcome = soaking.soak(server, options.prompts, options.seed, tell=tell, sparser=options.sparser)
    except ServerError as error:
        sys.exit(f"error: {error}")
    print("\n" + ", ".join(f"{count} {end}" for end, count in outcome.ends.most_common()))
    for when, level in zip(("After the warm-up", "At the end"), outcome.levels, strict=True):
        private_mib = level.private_bytes >> 20
        print(f"{when}: {private_mib:,} MiB private, {level.threads} threads, {level.files} open files")
    faults = outcome.faults + ["The stream raced."] * ("STREAM RACE" in server.log)
    return benchmarking.verdict(
        dict.fromkeys(faults, False) or {"every picture is right, and nothing grew": True}
    )


if __name__ == "__main__":
    sys.exit(main())

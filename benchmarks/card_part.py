"""Runs one part of scripts/on_gpu.py, which starts this and gives it a result file and a scratch folder."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.parts import RESULT_VARIABLE, SCRATCH_VARIABLE
from testbed.results import Result
from testbed.server import ServerError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("tests", "steps", "full", "loop", "slices", "peaks", "times", "rates")
    parser.add_argument("part", choices=("machine", "virtual-machine", *parts))
    parser.add_argument("--vram-gb", type=float)
    parser.add_argument("--depth", type=float)
    options = parser.parse_args()
    if options.part.endswith("machine"):
        from card_parts import machine

        print(json.dumps(machine.describe(virtual=options.part != "machine")))
        return
    if RESULT_VARIABLE not in os.environ:
        parser.error(f"run it as python scripts/on_gpu.py --part {options.part}")
    result, scratch = Result.load(Path(os.environ[RESULT_VARIABLE])), Path(os.environ[SCRATCH_VARIABLE])
    sizes = (options.vram_gb, options.depth) if options.part == "steps" else ()
    try:
        # Only the one: the tests set variables that must come before torch.
        importlib.import_module(f"card_parts.{options.part}").run(result, scratch, *sizes)
    except ServerError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

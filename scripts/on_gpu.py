"""What needs a CUDA card, most useful first and within ten minutes. Each part saves its result as it goes.

With the bundle of scripts/gpu_bundle.py it uses this Python's torch and needs no network. Without one it
builds .cache/venv, and ends with benchmarks/streaming.py, which has no deadline. Any of that benchmark's
arguments (--only, --rounds, --tokens, --blocks, --cap-gb, --steps, --models, --cpu) asks for the tests and
the benchmark alone.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from testbed import bundle, environment
from testbed.comfyui import CACHE, ROOT, SetupError

sys.path.insert(0, str(ROOT / "benchmarks"))

import streaming

# In order, with their shares of the time: about the seconds that each takes on an H100.
SHARES = {
    "tests": 75,
    "steps": 240,
    "peaks": 75,
    "rates": 15,
    "full": 60,
    "slices": 65,
    "times": 100,
    "loop": 250,
    "streaming": 240,
}
# They do not fit in ten minutes with the others.
ON_REQUEST = {"times", "loop"}
RUN_PART = [sys.executable, str(ROOT / "benchmarks" / "card_part.py")]
# Leaves half a minute of the ten to end the servers and delete the model files.
MINUTES = 9.5


def number_up_to(most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 0 < number <= most:
            raise argparse.ArgumentTypeError(f"needs a number above 0 and at most {most:g}, not {text!r}")
        return number

    return parse


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    # An abbreviation belongs to the streaming benchmark.
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, default=CACHE / "gpu-results", metavar="DIR", help="default .cache/gpu-results")
    add(
        "--part",
        choices=SHARES,
        action="append",
        help="only this part; may be repeated. times and loop run only so",
    )
    add("--minutes", type=number_up_to(1440), default=MINUTES, help="the deadline (default %(default)s)")
    add("--vram-gb", type=number_up_to(1024), help="the cap on both tools in the steps part (default 8)")
    add("--depth", type=number_up_to(1), help="that part's share of Flux's and Wan's blocks (default 0.5)")
    add("--rehearse", action="store_true", help="run on virtual cards, with small sizes")
    add("--no-bundle", action="store_true", help="build .cache/venv although there is a bundle")
    options, rest = parser.parse_known_args(arguments)
    streaming.argument_parser(parser.prog).parse_args(rest)  # a mistake shows now, and not after the tests
    options.streaming_arguments = rest
    options.bundled = bundle.FOLDER.exists() and not options.no_bundle
    if rest and options.part and "streaming" not in options.part:
        parser.error(f"{' '.join(rest)} is for the streaming benchmark: add --part streaming")
    return options


def chosen_parts(options: argparse.Namespace) -> list[str]:
    if options.part:
        return [name for name in SHARES if name in options.part]
    if options.streaming_arguments:
        return ["tests", "streaming"]
    if options.rehearse:
        return [name for name in SHARES if name != "streaming"]
    left_out = ON_REQUEST | ({"streaming"} if options.bundled else set())
    return [name for name in SHARES if name not in left_out]


def command_of(name: str, options: argparse.Namespace) -> list[str]:
    if name == "streaming":
        return [sys.executable, streaming.__file__, *options.streaming_arguments]
    sizes = {"--vram-gb": options.vram_gb, "--depth": options.depth}
    return [*RUN_PART, name, *(f"{flag}={value}" for flag, value in sizes.items() if value)]


def make_folder(out: Path) -> Path:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise SetupError(f"--out needs a folder to write in, and {out} is none: {error.strerror}.") from None
    return out.resolve()


def describe_machine(virtual: bool, deadline: float) -> dict[str, Any]:
    """In a process of its own: a context held here would count as another program's on the card."""
    command = [*RUN_PART, "virtual-machine" if virtual else "machine"]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        raise SetupError("the time ran out before torch had listed the cards. Pass more --minutes.") from None
    if done.returncode:
        raise SetupError("torch could not list the cards. Fix the cause given above, then run again.")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def run(options: argparse.Namespace) -> int:
    out = make_folder(options.out)
    if not options.bundled:
        environment.enter()
    deadline = time.monotonic() + options.minutes * 60
    if options.bundled:
        os.environ.update(bundle.variables(bundle.FOLDER))
        sys.path[1:1] = os.environ["PYTHONPATH"].split(os.pathsep)  # psutil may be among the wheels
    if options.rehearse:
        # Virtual cards compute on the CPU, where spinning threads and page faults take most of the time.
        os.environ.update(OMP_NUM_THREADS="1", THP_MEM_ALLOC_ENABLE="1")
    from testbed.parts import Part, run_parts

    # Unwinding ends the servers and deletes the model files.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    machine = describe_machine(options.rehearse, deadline)
    if machine["card"] is None:
        print("Skipped: torch finds no CUDA card. --rehearse runs on virtual ones.")
        return 0
    shares = SHARES if options.bundled else SHARES | {"streaming": 0}
    parts = [Part(name, command_of(name, options), shares[name]) for name in chosen_parts(options)]
    results = run_parts(parts, deadline, out, CACHE, machine, options.rehearse)
    print(f"\nThe results are in {out}")
    return 0 if all(result.ok for result in results) else 1


def main(arguments: Sequence[str]) -> int:
    try:
        return run(parse_arguments(arguments))
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

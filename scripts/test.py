"""Runs the tests, setting up whatever they need first: python scripts/test.py [pytest arguments]

ComfyUI picks its device once a process, so the suite runs twice side by side: on the CPU and on virtual GPUs.
`--machine cpu` or `--machine gpu` runs one. COMFYUI_PATH names a ComfyUI to use in place of the pinned one.
`--pure` runs only the tests that need no ComfyUI, without importing it.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testbed import environment
from testbed.comfyui import CACHE, ROOT

TESTS = ROOT / "tests"
MACHINES = ("cpu", "gpu")
ONE_PROCESS = ("--machine", "--pure", "-h", "--help", "--version")
NOTHING_COLLECTED = 5


def pytest_command(arguments: list[str]) -> list[str]:
    # Not `python -m pytest`, which puts the pack's root on sys.path, where nodes/ hides ComfyUI's nodes.py.
    command = [str(environment.program("pytest")), "-c", str(TESTS / "pytest.ini"), *arguments]
    return command if names_tests(arguments) else [*command, str(TESTS)]


def names_tests(arguments: list[str]) -> bool:
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or previous in ("-k", "-m", "--ignore", "--deselect"):
            continue
        path = argument.split("::")[0]
        if os.path.exists(path) and Path(path).resolve().is_relative_to(TESTS):
            return True
    return False


def start(machine: str, arguments: list[str], log: Path) -> subprocess.Popen[bytes]:
    # A cache each, or the two would overwrite each other's list of failures.
    options = [f"--machine={machine}", "-o", f"cache_dir={CACHE / 'pytest' / machine}"]
    if sys.stdout.isatty():
        options.append("--color=yes")
    with log.open("wb") as output:
        return subprocess.Popen(
            pytest_command([*options, *arguments]),
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def relay(process: subprocess.Popen[bytes], log: Path) -> None:
    """Shows a run's output from its start, and follows it to its end."""
    with log.open("rb") as output:
        running = True
        while running:
            time.sleep(0.1)
            running = process.poll() is None
            sys.stdout.buffer.write(output.read())
            sys.stdout.buffer.flush()


def run_side_by_side(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        runs = {machine: start(machine, arguments, Path(logs, machine)) for machine in MACHINES}
        try:
            for machine, process in runs.items():
                print(f"\n#### --machine {machine}", flush=True)
                relay(process, Path(logs, machine))
        except KeyboardInterrupt:
            # The terminal interrupted both runs too. They need a moment to end their servers.
            for process in runs.values():
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()
            return 130
    statuses = {machine: process.returncode for machine, process in runs.items()}
    words = {0: "passed", NOTHING_COLLECTED: "no tests"}
    print("\n" + ", ".join(f"{machine}: {words.get(code, 'FAILED')}" for machine, code in statuses.items()))
    # A selection may hold tests for one machine only.
    return 0 if set(statuses.values()) - {NOTHING_COLLECTED} == {0} else 1


def main(arguments: list[str]) -> int:
    environment.prepare()
    if any(argument.split("=")[0] in ONE_PROCESS for argument in arguments):
        return subprocess.run(pytest_command(arguments)).returncode
    return run_side_by_side(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

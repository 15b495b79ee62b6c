"""Runs the tests, setting up whatever they need first: python scripts/test.py [pytest arguments]

ComfyUI picks its device once a process, so the suite runs twice side by side: on the CPU and on virtual GPUs.
`--machine cpu` or `--machine gpu` runs one. COMFYUI_PATH names a ComfyUI to use in place of the pinned one.
`--pure` runs only the tests that need no ComfyUI, without importing it.
`--windows` runs the CPU pass in Windows builds of Python and torch, under Wine. With `--quick` it is only the
tests of files, memory, the command and a server.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from testbed import environment, wine
from testbed.comfyui import CACHE, ROOT, SetupError

TESTS = ROOT / "tests"
MACHINES = ("cpu", "gpu")
ONE_PROCESS = ("--machine", "--pure", "-h", "--help", "--version")
NOTHING_COLLECTED = 5
# Not `-m pytest`, which puts the pack's root on sys.path, where nodes/ hides ComfyUI's nodes.py.
PYTEST = ("-c", "import sys; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.main())")
QUICK_ON_WINDOWS = (
    "windows",
    "devices",
    "runtime",
    "weights",
    "nodes/test_bad_input.py",
    "comfyui/session/test_refused_memory.py",
)


class Pass(NamedTuple):
    command: list[str]
    variables: dict[str, str]


def pytest_command(arguments: list[str]) -> list[str]:
    command = [str(environment.python()), *PYTEST, "-c", str(TESTS / "pytest.ini"), *arguments]
    return command if names_tests(arguments) else [*command, str(TESTS)]


def names_tests(arguments: list[str]) -> bool:
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or previous in ("-k", "-m", "--ignore", "--deselect"):
            continue
        path = argument.split("::")[0]
        if os.path.exists(path) and Path(path).resolve().is_relative_to(TESTS):
            return True
    return False


def machine_pass(machine: str, arguments: list[str]) -> Pass:
    # A cache each, or the two would overwrite each other's list of failures.
    options = [f"--machine={machine}", "-o", f"cache_dir={CACHE / 'pytest' / machine}"]
    if sys.stdout.isatty():
        options.append("--color=yes")
    return Pass(pytest_command([*options, *arguments]), dict(os.environ))


def windows_pass(half: int, arguments: list[str]) -> Pass:
    cache = wine.windows_path(CACHE / "pytest" / f"windows-{half}")
    options = ["-c", wine.windows_path(TESTS / "pytest.ini"), "-o", f"cache_dir={cache}", f"--half={half}"]
    folders = QUICK_ON_WINDOWS if "--quick" in arguments else (".",)
    tests = [] if names_tests(arguments) else [wine.windows_path(TESTS / each) for each in folders]
    others = [each for each in arguments if each not in ("--windows", "--quick")]
    return Pass(wine.python_command([*PYTEST, *options, *others, *tests]), wine.variables())


def start(one: Pass, log: Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as output:
        return subprocess.Popen(
            one.command,
            env={**one.variables, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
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


def run_side_by_side(passes: dict[str, Pass]) -> int:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        runs = {name: start(one, Path(logs, name)) for name, one in passes.items()}
        try:
            for name, process in runs.items():
                print(f"\n#### {name}", flush=True)
                relay(process, Path(logs, name))
        except KeyboardInterrupt:
            # The terminal interrupted both runs too. They need a moment to end their servers.
            for process in runs.values():
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()
            return 130
    statuses = {name: process.returncode for name, process in runs.items()}
    words = {0: "passed", NOTHING_COLLECTED: "no tests"}
    print("\n" + ", ".join(f"{name}: {words.get(code, 'FAILED')}" for name, code in statuses.items()))
    # A selection may hold tests for one machine only.
    return 0 if set(statuses.values()) - {NOTHING_COLLECTED} == {0} else 1


def run_on_windows(arguments: list[str]) -> int:
    try:
        wine.prepare()
    except SetupError as error:
        sys.exit(f"error: {error}")
    halves = [half for half in (1, 2) if f"--half={3 - half}" not in arguments]
    with wine.running():
        return run_side_by_side({f"windows, half {half}": windows_pass(half, arguments) for half in halves})


def main(arguments: list[str]) -> int:
    environment.prepare()
    if "--windows" in arguments:
        return run_on_windows(arguments)
    if any(argument.split("=")[0] in ONE_PROCESS for argument in arguments):
        return subprocess.run(pytest_command(arguments)).returncode
    return run_side_by_side({machine: machine_pass(machine, arguments) for machine in MACHINES})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

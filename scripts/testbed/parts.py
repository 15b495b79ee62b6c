"""Runs programs one after another within a deadline, and ends whatever each of them started."""

import contextlib
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from .results import Result, Status

REPORT, SERVER_LOGS = "report.txt", "servers.log"
# In a part's environment: its result file, and a folder that is deleted however the part ends.
RESULT_VARIABLE, SCRATCH_VARIABLE = "STAGEHAND_RESULT", "STAGEHAND_SCRATCH"
_POLL_SECONDS = 0.2
_LOG_TAIL_BYTES = 200_000


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    share: float  # of the time, kept for it whatever earlier parts do. With 0 it has no deadline.


def run_parts(
    parts: Sequence[Part], deadline: float, out: Path, scratch: Path, machine: dict[str, Any], virtual: bool
) -> list[Result]:
    """`deadline` is on the monotonic clock. Time that a part leaves goes to those after it."""
    results = [Result(out / f"{part.name}.json", virtual, machine) for part in parts]
    for result in results:
        result.save()  # so that no earlier run's result passes for this one's
    for name in (REPORT, SERVER_LOGS):
        (out / name).write_text(f"{results[0].source}\n", encoding="utf-8")
    _say(out, "\n".join(f"{name}: {value}" for name, value in machine.items()))
    for index, part in enumerate(parts):
        end = _end_of(part, parts[index + 1 :], deadline)
        if end > time.monotonic():
            _say(out, f"\n#### {part.name}. {results[index].source}")
            results[index] = _run_part(part, results[index], end, scratch)
    _say(out, "\n#### Summary\n" + "\n".join(result.summary() for result in results))
    return results


def _end_of(part: Part, later: Sequence[Part], deadline: float) -> float:
    if not part.share:
        return math.inf
    now = time.monotonic()
    return now + (deadline - now) * part.share / sum(each.share for each in (part, *later))


def _run_part(part: Part, result: Result, end: float, scratch: Path) -> Result:
    start, status, out = time.monotonic(), Status.INTERRUPTED, result.path.parent
    result.status = Status.RUNNING
    result.save()
    with tempfile.TemporaryDirectory(prefix="on-gpu-", dir=scratch, ignore_cleanup_errors=True) as folder:
        variables = {RESULT_VARIABLE: str(result.path), SCRATCH_VARIABLE: folder}
        try:
            status = _run_until(part.command, variables, end, out / REPORT)
        finally:
            result = Result.load(result.path)
            result.status, result.seconds = status, round(time.monotonic() - start, 1)
            result.save()
            _keep_server_logs(part, Path(folder), out / SERVER_LOGS)
    return result


def _run_until(command: Sequence[str], variables: Mapping[str, str], end: float, report: Path) -> Status:
    """Its output goes straight to `report`, which therefore survives even if this process is killed."""
    env = {**os.environ, **variables, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    with report.open("ab") as output, report.open(encoding="utf-8", errors="replace") as written:
        written.seek(0, os.SEEK_END)
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        # Noted as they appear, because a part that crashes leaves its servers with no parent to ask.
        family = {psutil.Process(process.pid)}
        try:
            while process.poll() is None and time.monotonic() < end:
                family |= _descendants(process.pid)
                print(written.read(), end="", flush=True)
                time.sleep(_POLL_SECONDS)
            code = process.poll()
        finally:
            if process.poll() is None:
                family |= _descendants(process.pid)
            _kill(family)
            process.poll()
            print(written.read(), end="", flush=True)
    return Status.OUT_OF_TIME if code is None else Status.FAILED if code else Status.FINISHED


def _descendants(pid: int) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def _kill(processes: set[psutil.Process]) -> None:
    """psutil checks that a pid still belongs to the same process."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    # The next part needs their memory on the card.
    end = time.monotonic() + 10
    while any(map(is_alive, processes)) and time.monotonic() < end:
        time.sleep(0.05)


def is_alive(process: psutil.Process) -> bool:
    """An orphan stays a zombie in a container that has no init."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _keep_server_logs(part: Part, folder: Path, kept: Path) -> None:
    with kept.open("ab") as output:
        for log in sorted(folder.rglob("server.log"), key=os.path.getmtime):
            output.write(f"\n#### {part.name}, {log.parent.name}\n".encode())
            output.write(log.read_bytes()[-_LOG_TAIL_BYTES:])


def _say(out: Path, text: str) -> None:
    print(text, flush=True)
    with (out / REPORT).open("a", encoding="utf-8") as report:
        print(text, file=report)

"""One tool in a process of its own, taking a step whenever it is asked."""

import hashlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch

from testbed.memory import ResidentMeter

from .tools import Load, Setup, Step, streamed_bytes

CAN_DROP = hasattr(os, "posix_fadvise")
# A virtual machine goes on to hand dropped pages to its host, which is no part of any tool's step.
_SETTLE_SECONDS = 4


def drop_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(_SETTLE_SECONDS)


def read_seconds(path: Path) -> float:
    """One plain pass over the file, which also leaves it in the cache."""
    buffer, start = bytearray(32 << 20), time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start


@dataclass
class Result:
    """Memory is growth over the process with its libraries imported."""

    first_step_s: float = 0.0  # from before loading to the end of that step, with a cold cache
    peak_bytes: int = 0
    private_bytes: int = 0
    card_bytes: int = 0
    streamed_bytes: int = 0  # in each step, by Stagehand's plan
    norm: float = 0.0
    digests: set[str] = field(default_factory=set)
    seconds: dict[str, list[float]] = field(default_factory=dict)  # by the state of the cache
    disk_bytes: dict[str, list[int]] = field(default_factory=dict)


class Entrant:
    def __init__(self, tool: Callable[[Setup], Load], setup: Setup) -> None:
        self.setup, self.result = setup, Result()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(tool, setup, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._receive()
        assert self._process.pid
        self._watched, self._meter = psutil.Process(self._process.pid), ResidentMeter(self._process.pid)
        self._idle_bytes = self._meter.resident_bytes()
        self._take_first_step()

    def step(self, cache: str) -> None:
        if cache == "cold":
            drop_cache(self.setup.path)
        elif self.setup.holding == "disk":
            read_seconds(self.setup.path)
        before = self._disk_bytes()
        self.result.seconds.setdefault(cache, []).append(self.ask(self.result))
        self.result.disk_bytes.setdefault(cache, []).append(self._disk_bytes() - before)

    def close(self) -> None:
        self._meter.close()
        self._process.kill()
        self._process.join()

    def _take_first_step(self) -> None:
        """Private memory has no high-water mark. It is sampled here, where that slows no timed step."""
        idle, done = self._meter.private_bytes(), threading.Event()

        def sample() -> None:
            while not done.wait(0.01):
                self.result.private_bytes = max(self.result.private_bytes, self._meter.private_bytes() - idle)

        if CAN_DROP:
            drop_cache(self.setup.path)
        threading.Thread(target=sample, daemon=True).start()
        start = time.perf_counter()
        self._pipe.send("load")
        try:
            self.ask(self.result)
        finally:
            done.set()
        self.result.first_step_s = time.perf_counter() - start

    def ask(self, result: Result, lodger: bool = False) -> float:
        self._pipe.send(lodger)
        seconds, digest, result.norm, result.card_bytes, result.streamed_bytes = self._receive()
        result.digests.add(digest)
        result.peak_bytes = max(result.peak_bytes, self._meter.take_peak_bytes() - self._idle_bytes)
        return float(seconds)

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            sys.exit("error: a tool's process ended. With no error above, RAM ran out: use fewer --blocks.")

    def _disk_bytes(self) -> int:
        return int(self._watched.io_counters().read_bytes) if CAN_DROP else 0


class Lodger:
    """A resident model in another entrant's process. Only its step times mean anything."""

    def __init__(self, host: Entrant) -> None:
        self._host, self.result = host, Result()
        host.ask(self.result, lodger=True)

    def step(self, cache: str) -> None:
        self.result.seconds.setdefault(cache, []).append(self._host.ask(self.result, lodger=True))


def _work(tool: Callable[[Setup], Load], setup: Setup, pipe: Any) -> None:
    def serve(*steps: Step) -> None:
        while True:
            step = steps[pipe.recv()]
            start = time.perf_counter()
            result = step().float().cpu()  # which waits for a card
            seconds = time.perf_counter() - start
            assert result.isfinite().all() and result.std() > 0
            card_bytes = 0 if setup.device == "cpu" else torch.cuda.max_memory_allocated()
            digest = hashlib.sha256(result.numpy().tobytes()).hexdigest()
            pipe.send((seconds, digest, float(result.norm()), card_bytes, streamed_bytes()))

    load = tool(setup)
    pipe.send("imported")
    pipe.recv()
    with torch.inference_mode():
        load(serve)

"""Sample rates of the bus, matrix work, host copies and the disk, in bytes and operations a second."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from testbed.memory import MIB
from testbed.results import Result

from .machine import use_virtual_card

THREADS = (1, 4)
Rates = Iterator[tuple[str, float]]


def run(result: Result, scratch: Path) -> None:
    small = result.virtual_cards
    if small:
        use_virtual_card()
    size_bytes = (32 if small else 512) * MIB
    groups = (
        ("bytes", bus_rates(size_bytes)),
        ("operations", matrix_rates(256 if small else 8192)),
        ("bytes", host_copy_rates(size_bytes)),
        ("bytes", disk_rates(scratch / "sample", 2 * size_bytes)),
    )
    for unit, rates in groups:
        for name, rate in rates:
            result.add(f"{name}: {rate:.3g} {unit}/s", **{"rate": name, f"{unit}_per_s": rate})


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def card_seconds(work: Callable[[], object], repeats: int = 4) -> float:
    """The median of five rounds after a warm-up. A round queues `repeats`, so the card never idles."""

    def round_of_work() -> None:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()

    round_of_work()
    return median(seconds_of(round_of_work) for _ in range(5)) / repeats


def bus_rates(size_bytes: int) -> Rates:
    pageable = torch.ones(size_bytes, dtype=torch.uint8)
    card = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
    for name, host in (("page-locked", pageable.pin_memory()), ("pageable", pageable)):
        for way, target, source in (("to", card, host), ("from", host, card)):
            seconds = card_seconds(partial(target.copy_, source, non_blocking=True), repeats=2)
            yield f"bus, {name}, {way} the card", size_bytes / seconds


def page_locked_upload_rate(virtual: bool = False) -> float:
    if virtual:
        use_virtual_card()
    return next(bus_rates((32 if virtual else 512) * MIB))[1]


def matrix_rates(side: int) -> Rates:
    # Random values: zeros draw less power, and so run faster than any model.
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        left, right = (torch.randn(side, side, device="cuda").to(dtype) for _ in range(2))
        seconds = card_seconds(partial(torch.nn.functional.linear, left, right))
        yield f"matrix product, {side} square, {str(dtype).removeprefix('torch.')}", 2 * side**3 / seconds


def in_threads(work: Callable[[slice], object], size_bytes: int, threads: int) -> float:
    """The rate at which that many threads get through equal parts."""
    parts = [slice(size_bytes * n // threads, size_bytes * (n + 1) // threads) for n in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return size_bytes / seconds_of(lambda: list(pool.map(work, parts)))


def host_copy_rates(size_bytes: int) -> Rates:
    # numpy copies on the calling thread alone. Both are filled, so no page fault is timed.
    source, target = np.ones(size_bytes, np.uint8), np.ones(size_bytes, np.uint8)

    def copy(part: slice) -> None:
        np.copyto(target[part], source[part])

    for threads in THREADS:
        yield f"host copy, {threads} at once", median(in_threads(copy, size_bytes, threads) for _ in range(3))


def disk_rates(path: Path, size_bytes: int) -> Rates:
    """A virtual machine's host may have a cache of its own, which cannot be dropped from here."""
    data = np.random.default_rng(0).integers(1 << 63, size=size_bytes // 8).view(np.uint8)

    def read(part: slice) -> None:
        with path.open("rb", buffering=0) as file:
            file.seek(part.start)
            left = data[part].data
            while left and (count := file.readinto(left)):
                left = left[count:]

    with path.open("wb") as file:
        file.write(data.data)
        file.flush()
        for threads in THREADS:
            yield f"file cache, {threads} at once", in_threads(read, size_bytes, threads)
        os.fsync(file.fileno())
        for threads in THREADS if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            yield f"disk, {threads} at once", in_threads(read, size_bytes, threads)

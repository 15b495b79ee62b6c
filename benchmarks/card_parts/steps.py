"""Resident, streamed and LoRA steps beside stock, with default settings.

The cap is ComfyUI's --reserve-vram, which both tools obey. Each one's peak is measured to show that it bound
them. Only one server runs at a time: Stagehand leaves room for any other program that it sees on the card.
"""

import multiprocessing
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from testbed import comfyui
from testbed.benchmarking import GIB
from testbed.memory import MIB
from testbed.results import Result
from testbed.server import ComfyServer, ServerError, fully_loading_flags

from . import graphs, rates
from .graphs import Model, Size
from .serving import read_card, run_graph, serving, unload_models, warm_up

MOST_OVER_LIMIT, MOST_WITH_LORA = 1.05, 1.03
OWN_SPEED = "at this card's own speed"


@dataclass(frozen=True)
class Entry:
    staged: bool
    capped: bool
    lora: bool = False

    @property
    def title(self) -> str:
        tool = "Stagehand" if self.staged else "stock"
        return f"{tool}, {'capped' if self.capped else 'resident'}{', LoRA' * self.lora}"


STOCK, STOCK_LORA, RESIDENT = Entry(False, False), Entry(False, False, True), Entry(True, False)
STREAMED, STREAMED_LORA = Entry(True, True), Entry(True, True, True)
STOCK_CAPPED, STOCK_CAPPED_LORA = Entry(False, True), Entry(False, True, True)


@dataclass(frozen=True)
class Timing:
    step_s: float  # the median from the second step on
    sha256: str
    finite: bool
    peak_bytes: int
    streamed_bytes: int  # in each step, by Stagehand's plan


Timings = Mapping[Entry, Timing]


@dataclass(frozen=True)
class Case:
    model: Model
    steps: Mapping[Size, int]
    cap_gb: float
    lora_layers: str = "blocks."


def real_cases(depth: float) -> list[Case]:
    """Each size has its number of steps. One of 81 frames takes seconds."""
    return [
        Case(graphs.flux(depth, 512), {(1024, 1024, 1): 10}, 8),
        Case(graphs.wan(depth, 512), {(832, 480, 1): 10, (832, 480, 81): 3}, 8),
    ]


def small_cases() -> list[Case]:
    """Merging a LoRA into the largest layers would not fit under such caps."""
    return [
        Case(graphs.flux(0, 8), {(32, 32, 1): 2}, 0.875, "img_attn"),
        Case(graphs.narrow_wan(8), {(32, 32, 1): 3, (32, 32, 5): 2}, 0.25, "self_attn"),
    ]


def run(result: Result, scratch: Path, cap_gb: float | None, depth: float | None) -> None:
    # The measuring process takes its context with it when it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        measuring = pool.submit(rates.page_locked_upload_rate, result.virtual_cards)
        comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
        cases = small_cases() if result.virtual_cards and not depth else real_cases(depth or 0.5)
        bus_rate = measuring.result()
    result.add(f"The bus carries {bus_rate / 1e9:.1f} GB/s.", bus_bytes_per_s=bus_rate)
    for case in cases:
        model, cap_bytes = case.model, int((cap_gb or case.cap_gb) * GIB)
        if model.size_bytes <= cap_bytes:
            sys.exit(
                f"error: {model.title} takes {model.size_bytes / GIB:.1f} GiB, so nothing would stream under "
                f"a cap of {cap_bytes / GIB:g}. Pass a smaller --vram-gb or a larger --depth."
            )
        start = time.perf_counter()
        path = model.write(scratch)
        model.write_lora(scratch, case.lora_layers)
        print(f"Wrote {model.size_bytes / GIB:.1f} GiB in {time.perf_counter() - start:.0f} s.")
        try:
            Comparison(result, scratch, model, case.steps, cap_bytes, bus_rate).run()
        except (ServerError, OSError) as error:  # its server died, and the next model gets new ones
            result.add(f"{model.title}: {error}", case=model.title, error=str(error))
            result.judge(f"{model.title} runs to the end", False)
        path.unlink()


@dataclass(frozen=True)
class Comparison:
    """Of all entries, on one model."""

    result: Result
    scratch: Path
    model: Model
    steps: Mapping[Size, int]
    cap_bytes: int
    bus_bytes_per_s: float

    def run(self) -> None:
        virtual, name = self.result.virtual_cards, Path(self.model.file).stem
        timings: dict[Size, dict[Entry, Timing]] = {size: {} for size in self.steps}
        with serving(self.scratch, f"{name}-resident", virtual, fully_loading_flags()) as server:
            idle = read_card(server)
            free_bytes = idle["free_bytes"]
            if self.model.size_bytes + GIB > free_bytes:
                sys.exit(
                    f"error: {self.model.title} takes {self.model.size_bytes / GIB:.1f} GiB, and cannot be "
                    f"resident in the {free_bytes / GIB:.1f} that are free. Pass a smaller --depth."
                )
            self._take_turns(server, (STOCK, STOCK_LORA, RESIDENT), timings)
        reserve_bytes = free_bytes - self.cap_bytes
        with serving(self.scratch, f"{name}-capped", virtual, reserving(reserve_bytes)) as server:
            size, steps = next(iter(self.steps.items()))
            warm_up(server, self.model, size, steps + 1)  # with the same number, the next run would be cached
            self._take_turns(server, (STREAMED, STREAMED_LORA), timings)
        if fully_loading_flags() and sys.platform == "linux":
            reserve_bytes += idle["outside_torch_bytes"]  # there dynamic VRAM takes the context to be free
        with serving(self.scratch, f"{name}-stock-capped", virtual, reserving(reserve_bytes)) as server:
            self._take_turns(server, (STOCK_CAPPED, STOCK_CAPPED_LORA), timings)

    def _take_turns(
        self, server: ComfyServer, entries: Sequence[Entry], timings: Mapping[Size, dict[Entry, Timing]]
    ) -> None:
        idle_outside_bytes = read_card(server)["outside_torch_bytes"]
        for index, entry in enumerate(entries):
            if index and entry.staged != entries[index - 1].staged:
                unload_models(server)
            for size in self.steps:
                case = f"{self.model.title} {graphs.size_text(size)}"
                try:
                    timings[size][entry] = self._time(server, entry, size, case, idle_outside_bytes)
                except ServerError as error:
                    line = f"{case}, {entry.title}: {error}"
                    self.result.add(line, case=case, entry=entry.title, error=str(error))
                    self.result.judge(f"{case}: {entry.title} runs", False)
                # After every run, so that the deadline cuts off no verdict that could be given.
                for target, met, timed in verdicts(timings[size], self.cap_bytes, self.bus_bytes_per_s):
                    self.result.judge(f"{case}: {target}", met, timed)

    def _time(self, server: ComfyServer, entry: Entry, size: Size, case: str, idle_bytes: int) -> Timing:
        job = graphs.sampling(self.model, size, self.steps[size], entry.staged, entry.lora)
        found = run_graph(server, *job)
        seconds, peak_bytes = found.card["step_seconds"], found.card["peak_bytes"]
        if found.card["dynamic_vram"] and not entry.staged:  # its weights are not in torch's count
            peak_bytes += found.card["outside_torch_bytes"] - idle_bytes
        streamed_bytes = int(found.planned.get("streamed_mb", 0) * MIB)
        timing = Timing(
            median(seconds[1:]), found.digest["sha256"], found.digest["finite"], peak_bytes, streamed_bytes
        )
        note = f"under a cap of {self.cap_bytes / GIB:g} GiB, {OWN_SPEED}" if entry.capped else "with no cap"
        self.result.add(
            f"{case}, {entry.title}: {timing.step_s:.3f} s a step after a first of {seconds[0]:.3f}, "
            f"peak {peak_bytes / MIB:,.0f} MiB, {note}",
            case=case,
            entry=entry.title,
            note=note,
            model_bytes=self.model.size_bytes,
            **vars(timing),
            card=found.card,
            planned=found.planned,
            reported=found.reported,
        )
        return timing


def reserving(size_bytes: int) -> list[str]:
    return ["--reserve-vram", f"{size_bytes / GIB:.4f}"]


def verdicts(timings: Timings, cap_bytes: int, bus_bytes_per_s: float) -> list[tuple[str, bool, bool]]:
    """Each target that `timings` can answer, whether it is met, and whether it is about time."""
    found = []
    for entry, reference in ((RESIDENT, STOCK), (STREAMED, STOCK), (STREAMED_LORA, STOCK_LORA)):
        if entry in timings and reference in timings:
            same = timings[entry].finite and timings[entry].sha256 == timings[reference].sha256
            found.append((f"{entry.title} gives the bits of {reference.title}", same, False))
    if STOCK in timings and STOCK_LORA in timings:
        found.append(
            ("the LoRA changes the result", timings[STOCK].sha256 != timings[STOCK_LORA].sha256, False)
        )
    if RESIDENT in timings:
        found.append((f"{RESIDENT.title} streams nothing", not timings[RESIDENT].streamed_bytes, False))
    for entry in (STREAMED, STREAMED_LORA, STOCK_CAPPED):
        if entry in timings:
            peak_bytes = timings[entry].peak_bytes
            target = f"{entry.title} peaks at {peak_bytes / MIB:,.0f} MiB, at most {cap_bytes / MIB:,.0f}"
            found.append((target, peak_bytes <= cap_bytes, False))

    def compare(entry: Entry, baseline: str, baseline_s: float, most: float) -> None:
        ratio = timings[entry].step_s / baseline_s
        target = f"{entry.title} takes {ratio:.3f}x {baseline}, at most {most:g}, {OWN_SPEED}"
        found.append((target, ratio <= most, True))

    if STREAMED in timings and RESIDENT in timings:
        compute_s, bus_s = timings[RESIDENT].step_s, timings[STREAMED].streamed_bytes / bus_bytes_per_s
        larger = f"the larger of compute ({compute_s:.3f} s) and bus ({bus_s:.3f} s)"
        compare(STREAMED, larger, max(compute_s, bus_s), MOST_OVER_LIMIT)
    if STREAMED in timings and STOCK_CAPPED in timings:
        compare(STREAMED, "stock's step under the same cap", timings[STOCK_CAPPED].step_s, 1)
    if STREAMED in timings and STREAMED_LORA in timings:
        compare(STREAMED_LORA, "the step without", timings[STREAMED].step_s, MOST_WITH_LORA)
    return found

"""The heats: who takes turns with whom, and what each must achieve. All at once would not fit in RAM."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from testbed.benchmarking import GIB
from testbed.memory import MIB

from . import tools
from .entrant import CAN_DROP, Entrant, Result, drop_cache, read_seconds
from .figures import Ratio, plot_budgets, print_memory, print_steps
from .tools import Load, Setup

Targets = dict[str, bool]
Entry = tuple[Callable[[Setup], Load], Setup, Sequence[str]]  # with the states of the cache to step in

WARM, COLD = ("warm",), ("cold",) if CAN_DROP else ("warm",)
BOTH = tuple(dict.fromkeys(WARM + COLD))
PEAK_TARGET_MIB = 400
_LAYERS_SLACK_MIB = 32  # for the allocator, whose peak varies that much between equal runs


def race(entries: Mapping[str, Entry], rounds: int) -> dict[str, Result]:
    with ExitStack() as stack:
        entrants = {}
        for name, (tool, setup, _) in entries.items():
            print(f"Starting {name}", flush=True)
            entrants[name] = stack.enter_context(closing(Entrant(tool, setup)))
        turns = [(name, cache) for cache in BOTH for name, entry in entries.items() if cache in entry[2]]
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", flush=True)
            # To and fro, so that a drifting machine favours nobody.
            for name, cache in turns[:: -1 if number % 2 else 1]:
                entrants[name].step(cache)
    results = {name: entrant.result for name, entrant in entrants.items()}
    print_memory(results)
    return results


def peers(setup: Setup, lora: Path, rounds: int) -> Targets:
    disk = replace(setup, holding="disk")
    entries: dict[str, Entry] = {
        "Stagehand, resident": (tools.stagehand, setup, WARM),
        "Stagehand, disk": (tools.stagehand, disk, BOTH),
        "Stagehand, disk, LoRA": (tools.stagehand, replace(disk, lora=lora), WARM),
        "peers' model, resident": (tools.diffsynth, setup, WARM),
        "DiffSynth, disk": (tools.diffsynth, disk, BOTH),
        "accelerate, disk": (tools.accelerate, disk, BOTH),
    }
    resident, own, with_lora, plain, diffsynth, accelerate = race(entries, rounds).values()
    pairs = {"Stagehand": (own, resident), "DiffSynth": (diffsynth, plain), "accelerate": (accelerate, plain)}
    ratios = {f"{name}, {cache}": Ratio(*pair, cache) for cache in BOTH for name, pair in pairs.items()}
    ratios["LoRA / none, warm"] = Ratio(with_lora, own, "warm")
    print_steps(ratios)
    compute_s = median(resident.seconds["warm"])
    for cache in BOTH:
        read_s = median(_read_seconds(setup.path, cache) for _ in range(3))
        limit = f"the limit is {max(compute_s, read_s) / compute_s:.2f}x"
        print(f"{cache}: computing takes {compute_s:.2f} s and reading {read_s:.2f} s, so {limit}")

    targets = {}
    for cache, most in zip(BOTH, (1.10, 1.25), strict=False):
        ours, theirs = ratios[f"Stagehand, {cache}"].median, ratios[f"DiffSynth, {cache}"].median
        targets[f"streamed step, {cache}: {ours:.2f}x resident, at most {most:.2f}"] = ours <= most
        targets[f"streamed step, {cache}: ahead of DiffSynth's {theirs:.2f}x"] = ours < theirs
    merging, peak_mib = ratios["LoRA / none, warm"].median, own.peak_bytes / MIB
    return targets | {
        f"with a LoRA: {merging:.2f}x, at most 1.15": merging <= 1.15,
        f"peak growth {peak_mib:.0f} MiB, at most {PEAK_TARGET_MIB}": peak_mib <= PEAK_TARGET_MIB,
        "streamed and resident give the same bits": len(own.digests | resident.digests) == 1,
        "the LoRA gives one other result": len(with_lora.digests - own.digests)
        == len(with_lora.digests)
        == 1,
        "the peers compute their model's result": all(
            abs(each.norm / plain.norm - 1) < 1e-3 for each in (diffsynth, accelerate)
        ),
    }


def budgets(setup: Setup, tenth: Setup, rounds: int, plot: Path) -> Targets:
    disk, size_gb = replace(setup, holding="disk"), setup.path.stat().st_size / GIB
    sizes_gb = {f"Stagehand, {size_gb * n / 3:.1f} GiB": size_gb * n / 3 for n in (0, 1, 2)}
    entries: dict[str, Entry] = {
        "stock, resident": (tools.stock, setup, WARM),
        "Stagehand, resident": (tools.stagehand, setup, WARM),
        "Stagehand, a tenth of the layers": (tools.stagehand, replace(tenth, holding="disk"), COLD),
        **{name: (tools.stagehand, replace(disk, budget_gb=size), COLD) for name, size in sizes_gb.items()},
    }
    stock, resident, few, *partial = race(entries, rounds).values()
    ratios = {name: Ratio(result, resident, *COLD) for name, result in zip(sizes_gb, partial, strict=True)}
    beside_stock = Ratio(resident, stock, "warm")
    print_steps({"resident / stock": beside_stock, **ratios})
    plot_budgets(dict(zip(sizes_gb.values(), ratios.values(), strict=True)), size_gb, plot)
    rise_mib = (partial[0].peak_bytes - few.peak_bytes) / MIB
    return {
        f"resident step: {beside_stock.median:.2f}x stock, at most 1.03": beside_stock.median <= 1.03,
        f"ten times the layers change the peak by {rise_mib:+.0f} MiB": rise_mib <= _LAYERS_SLACK_MIB,
        "every budget gives stock's bits": all(
            each.digests == stock.digests for each in (resident, *partial)
        ),
    }


def capped(setup: Setup, cap_gb: float, rounds: int) -> Targets:
    """On a card: both stream from RAM what does not fit under the cap."""
    entries: dict[str, Entry] = {
        "Stagehand, resident": (tools.stagehand, setup, WARM),
        "Stagehand, capped": (tools.stagehand, replace(setup, holding="cpu", budget_gb=cap_gb), WARM),
        "stock, capped": (tools.stock, replace(setup, budget_gb=cap_gb), WARM),
    }
    resident, own, stock = race(entries, rounds).values()
    ratios = {"capped / resident": Ratio(own, resident, "warm"), "capped / stock": Ratio(own, stock, "warm")}
    print_steps(ratios)
    compute_s, bus_s = median(resident.seconds["warm"]), own.streamed_bytes / _bus_bytes_per_second()
    print(
        f"Computing takes {compute_s:.3f} s, and {own.streamed_bytes / MIB:,.0f} MiB on the bus {bus_s:.3f} s"
    )
    over, ahead = median(own.seconds["warm"]) / max(compute_s, bus_s), ratios["capped / stock"].median
    return {
        f"capped step: {over:.2f}x the larger of compute and bus, at most 1.05": over <= 1.05,
        f"capped step: {ahead:.2f}x stock's under the same cap, at most 1": ahead <= 1,
        f"the card's peak is within {cap_gb} GiB": own.card_bytes <= cap_gb * GIB,
        "capped and resident give the same bits": own.digests == resident.digests,
    }


def _read_seconds(path: Path, cache: str) -> float:
    (drop_cache if cache == "cold" else read_seconds)(path)
    return read_seconds(path)


def _bus_bytes_per_second() -> float:
    source = torch.empty(256 * MIB, dtype=torch.uint8).pin_memory()
    target, seconds = source.cuda(), []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return len(source) / min(seconds)

"""The heats: who takes turns with whom, and what each must achieve. All at once would not fit in RAM."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from card_parts.rates import page_locked_upload_rate

from testbed.benchmarking import GIB
from testbed.memory import MIB

from . import tools
from .entrant import CAN_DROP, Entrant, Lodger, Result, drop_cache, read_seconds
from .figures import Ratio, plot_budgets, print_starts, print_steps
from .tools import Load, Setup

Targets = dict[str, bool]
# A tool or the name of the entry whose lodger it is, and the states of the cache to step in.
Entry = tuple[Callable[[Setup], Load] | str, Setup, Sequence[str]]

WARM, COLD = ("warm",), ("cold",) if CAN_DROP else ("warm",)
BOTH = tuple(dict.fromkeys(WARM + COLD))
PEAK_TARGET_MIB = 400


def race(entries: Mapping[str, Entry], rounds: int) -> dict[str, Result]:
    with ExitStack() as stack:
        entrants: dict[str, Any] = {}
        for name, (tool, setup, _) in entries.items():
            print(f"Starting {name}", flush=True)
            entrants[name] = (
                Lodger(entrants[tool])
                if isinstance(tool, str)
                else stack.enter_context(closing(Entrant(tool, setup)))
            )
        turns = [(name, cache) for cache in BOTH for name, entry in entries.items() if cache in entry[2]]
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", flush=True)
            # To and fro, so that a drifting machine favours nobody.
            for name, cache in turns[:: -1 if number % 2 else 1]:
                entrants[name].step(cache)
    return {name: entrant.result for name, entrant in entrants.items()}


def starts(setup: Setup, rounds: int) -> Targets:
    """Each is alone on the machine, in a new process, until the end of its first step."""
    disk = replace(setup, holding="disk")
    entries = {
        "stock, resident": (tools.stock, setup),
        "Stagehand, disk": (tools.stagehand, disk),
        "DiffSynth, disk": (tools.diffsynth, disk),
        "accelerate, disk": (tools.accelerate, disk),
    }
    results: dict[str, list[Result]] = {name: [] for name in entries}
    for number in range(rounds):
        for name in list(entries)[:: -1 if number % 2 else 1]:
            with closing(Entrant(*entries[name])) as entrant:
                results[name].append(entrant.result)
    print_starts(results)
    return _peak_target("in the first step", max(each.peak_bytes for each in results["Stagehand, disk"]))


def peers(setup: Setup, lora: Path, rounds: int) -> Targets:
    disk = replace(setup, holding="disk")
    entries: dict[str, Entry] = {
        "stock, resident": (tools.stock, setup, WARM),
        "Stagehand, resident": (tools.stagehand, setup, WARM),
        "Stagehand, disk": (tools.stagehand, disk, BOTH),
        "Stagehand, disk, LoRA": (tools.stagehand, replace(disk, lora=lora), WARM),
        "peers' model, resident": ("stock, resident", setup, WARM),
        "DiffSynth, disk": (tools.diffsynth, disk, BOTH),
        "accelerate, disk": (tools.accelerate, disk, BOTH),
    }
    stock, resident, own, with_lora, plain, diffsynth, accelerate = race(entries, rounds).values()
    pairs = {"Stagehand": (own, resident), "DiffSynth": (diffsynth, plain), "accelerate": (accelerate, plain)}
    ratios = {f"{name}, {cache}": Ratio(*pair, cache) for cache in BOTH for name, pair in pairs.items()}
    ratios["LoRA / none, warm"] = Ratio(with_lora, own, "warm")
    ratios["resident / stock"] = Ratio(resident, stock, "warm")
    print_steps(ratios)
    compute_s = median(resident.seconds["warm"])
    for cache in BOTH:
        read_s = median(_read_seconds(setup.path, cache) for _ in range(3))
        limit = f"the limit is {max(compute_s, read_s) / compute_s:.2f}x"
        print(f"{cache}: computing takes {compute_s:.2f} s and reading {read_s:.2f} s, so {limit}")

    beside_stock = ratios["resident / stock"].median
    targets = {f"resident step: {beside_stock:.2f}x stock, at most 1.03": beside_stock <= 1.03}
    for cache, most in zip(BOTH, (1.10, 1.25), strict=False):
        ours, theirs = ratios[f"Stagehand, {cache}"].median, ratios[f"DiffSynth, {cache}"].median
        targets[f"streamed step, {cache}: {ours:.2f}x resident, at most {most:.2f}"] = ours <= most
        targets[f"streamed step, {cache}: ahead of DiffSynth's {theirs:.2f}x"] = ours < theirs
    merging = ratios["LoRA / none, warm"].median
    return targets | {
        f"with a LoRA: {merging:.2f}x, at most 1.15": merging <= 1.15,
        **_peak_target("in all steps", own.peak_bytes),
        "streamed and resident give stock's bits": len(own.digests | resident.digests | stock.digests) == 1,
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
        "Stagehand, resident": (tools.stagehand, setup, WARM),
        "Stagehand, a tenth of the layers": (tools.stagehand, replace(tenth, holding="disk"), COLD),
        **{name: (tools.stagehand, replace(disk, budget_gb=size), COLD) for name, size in sizes_gb.items()},
    }
    resident, few, *partial = race(entries, rounds).values()
    ratios = {name: Ratio(result, resident, *COLD) for name, result in zip(sizes_gb, partial, strict=True)}
    print_steps(ratios)
    plot_budgets(dict(zip(sizes_gb.values(), ratios.values(), strict=True)), size_gb, plot)
    less, more = few.peak_bytes / MIB, partial[0].peak_bytes / MIB
    return {
        f"ten times the layers: a peak of {more:.0f} MiB, at most {less:.0f}": more <= less,
        "every budget gives the same bits": all(each.digests == resident.digests for each in partial),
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
    compute_s, bus_s = median(resident.seconds["warm"]), own.streamed_bytes / page_locked_upload_rate()
    print(
        f"Computing takes {compute_s:.3f} s, and {own.streamed_bytes / MIB:,.0f} MiB on the bus {bus_s:.3f} s"
    )
    print("The cap limits the card's memory. The figures are at its own speed.")
    over, ahead = median(own.seconds["warm"]) / max(compute_s, bus_s), ratios["capped / stock"].median
    return {
        f"capped step: {over:.2f}x the larger of compute and bus, at most 1.05": over <= 1.05,
        f"capped step: {ahead:.2f}x stock's under the same cap, at most 1": ahead <= 1,
        f"the card's peak is within {cap_gb} GiB": own.card_bytes <= cap_gb * GIB,
        f"stock's peak is within {cap_gb} GiB": stock.card_bytes <= cap_gb * GIB,
        "capped and resident give the same bits": own.digests == resident.digests,
    }


def _peak_target(when: str, peak_bytes: int) -> Targets:
    peak_mib = peak_bytes / MIB
    return {f"peak growth {when}: {peak_mib:.0f} MiB, at most {PEAK_TARGET_MIB}": peak_mib <= PEAK_TARGET_MIB}


def _read_seconds(path: Path, cache: str) -> float:
    (drop_cache if cache == "cold" else read_seconds)(path)
    return read_seconds(path)

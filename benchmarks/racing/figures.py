"""Tables and the plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from testbed.memory import MIB

from .entrant import Result


@dataclass(frozen=True)
class Ratio:
    """Of step times, each to the baseline's in the same round."""

    result: Result
    baseline: Result
    cache: str

    @property
    def values(self) -> list[float]:
        pairs = zip(self.result.seconds[self.cache], self.baseline.seconds["warm"], strict=True)
        return [own / base for own, base in pairs]

    @property
    def median(self) -> float:
        return median(self.values)


def print_starts(starts: Mapping[str, Sequence[Result]]) -> None:
    def spread(values: Sequence[float]) -> str:
        return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})".rjust(26)

    titles = ("first step, s", "peak, MiB", "private", "card")
    print(f"\n{'':20}" + "".join(title.rjust(26) for title in titles))
    for name, results in starts.items():
        rows = [
            (each.first_step_s, each.peak_bytes / MIB, each.private_bytes / MIB, each.card_bytes / MIB)
            for each in results
        ]
        print(f"{name:20}" + "".join(map(spread, zip(*rows, strict=True))), flush=True)


def print_steps(ratios: Mapping[str, Ratio]) -> None:
    print(f"\n{'':34}{'median':>8}{'range':>15}{'step, s':>9}{'baseline':>10}{'MiB from the drive':>20}")
    for name, ratio in ratios.items():
        spread = f"{min(ratio.values):.2f} to {max(ratio.values):.2f}"
        seconds = (
            f"{median(ratio.result.seconds[ratio.cache]):9.2f}{median(ratio.baseline.seconds['warm']):10.2f}"
        )
        read = median(ratio.result.disk_bytes[ratio.cache]) / MIB
        print(f"{name:34}{ratio.median:7.2f}x{spread:>15}{seconds}{read:20,.0f}", flush=True)


def plot_budgets(ratios: Mapping[float, Ratio], size_gb: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot([*ratios, size_gb], [*(each.median for each in ratios.values()), 1], "o-", label="median")
    rounds = [(budget, value) for budget, each in ratios.items() for value in each.values]
    axes.scatter([x for x, _ in rounds], [y for _, y in rounds], s=12, color="grey", label="one round")
    axes.set(xlabel="Budget, GiB (0 keeps no layer; the last keeps all)", ylabel="Step time / resident")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
    print(f"The plot is {path}")

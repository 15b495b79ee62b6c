"""How often a sampler calls its model."""

import re
from dataclasses import dataclass
from typing import Any

from .prompt import Node
from .values import UNKNOWN
from .workload_builder import WorkloadBuilder

# Those that call it more than once a step, though only once in the last.
_CALLS_A_STEP = {
    2: re.compile(r"heun|exp_heun.*|dpm_2.*|dpmpp_2s_.*|dpmpp_sde.*|seeds_2"),
    3: re.compile("heunpp2|seeds_3"),
}
_NUMBER = re.compile(r"\d*\.?\d+")


@dataclass(frozen=True)
class Sigmas:
    steps: int


@dataclass(frozen=True)
class Method:
    sampler_name: str


def schedule(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """Reads a stock node that gives SIGMAS."""
    given, steps = inputs.get("sigmas"), inputs.get("steps")
    if isinstance(given, str):
        return [Sigmas(max(0, len(_NUMBER.findall(given)) - 1))]
    if given is None:
        return [Sigmas(steps)] if isinstance(steps, int) else None
    if isinstance(given, Sigmas) and isinstance(step := inputs.get("step"), int):
        return [Sigmas(min(step, given.steps)), Sigmas(max(0, given.steps - step))]
    return [given] if node.class_type in ("FlipSigmas", "SetFirstSigma") else None


def method(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    """Reads a stock node that gives a SAMPLER. Those other than KSamplerSelect are named after theirs."""
    name = inputs.get("sampler_name", node.class_type.removeprefix("Sampler").lower())
    return [Method(name) if isinstance(name, str) else UNKNOWN]


def model_calls(inputs: dict[str, Any]) -> int | None:
    """None if that is only known during the run."""
    steps: Any = getattr(inputs.get("sigmas"), "steps", inputs.get("steps"))
    name = getattr(inputs.get("sampler"), "sampler_name", inputs.get("sampler_name"))
    start, end = inputs.get("start_at_step", 0), inputs.get("end_at_step", steps)
    if (
        not all(isinstance(each, int) for each in (steps, start, end))
        or not isinstance(name, str)
        or "adaptive" in name
    ):
        return None
    calls = next((count for count, names in _CALLS_A_STEP.items() if names.fullmatch(name)), 1)
    return int(max(0, (min(steps, end) - start - 1) * calls + 1))

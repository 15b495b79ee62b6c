"""Encoding a prompt."""

from collections.abc import Hashable
from dataclasses import replace
from functools import reduce
from typing import Any

import comfy.model_management as management
import torch

from ...devices.machine import CPU
from ...planning.footprints import Moment, Way, Working
from ...tracing.outline import outline, size_bytes
from ...tracing.tracer import Trace, Tracer
from ..recipes import Recipe
from ..twins import trace, twin_of
from .demand import Demand, by_formula, traced


def trace_encoding(recipe: Recipe, device: torch.device, tokens: Any) -> Trace | None:
    """Its result is that of `encode_token_weights`."""

    def one_pass(clip: Any, tracer: Tracer) -> Any:
        clip.cond_stage_model.reset_clip_options()
        clip.cond_stage_model.set_clip_options({"execution_device": CPU})
        return clip.cond_stage_model.encode_token_weights(tokens)

    return trace(recipe, device, ("encode", _sizes(tokens)), one_pass)


def encoding(recipe: Recipe, device: torch.device, tokens: Any, unit: int | None = None) -> Demand:
    """`unit` picks one encoder of several."""

    def whole() -> Working:
        if (found := trace_encoding(recipe, device, tokens)) is None:
            least = management.minimum_inference_memory() - management.extra_reserved_memory()
            return by_formula(least, Way.WHOLE, 0, 0)
        result = size_bytes(found.result)
        if unit is not None and (twin := twin_of(recipe)):
            found = _share(found, {layer.name for layer in twin.units[unit].layers})
            result *= unit == 0  # counted once
        return replace(traced(found, Way.WHOLE, 0, result, result), once=True)

    return Demand("encode", "Encoding the prompt", [whole()], "Shorten the prompt")


def _share(whole: Trace, names: set[str]) -> Trace:
    peak = reduce(Moment.or_more, (span for name, span in whole.spans.items() if name in names), Moment())
    layers = {name: each for name, each in whole.layers.items() if name in names}
    return replace(
        whole, peak=peak, layers=layers, calls=[call for call in whole.calls if call.layer in names]
    )


def _sizes(tokens: Any) -> Hashable:
    """The same for prompts that differ only in their words."""
    if isinstance(tokens, dict):
        return tuple((name, _sizes(each)) for name, each in tokens.items())
    if not isinstance(tokens, list):
        return outline(tokens)
    if not all(isinstance(each, tuple) and len(each) > 1 for each in tokens):
        return tuple(map(_sizes, tokens))
    embedded = tuple(outline(each[0]) for each in tokens if not isinstance(each[0], int))
    return len(tokens), any(each[1] != 1.0 for each in tokens), embedded

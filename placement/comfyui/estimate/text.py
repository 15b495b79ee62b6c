"""Encoding a prompt."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch

from ...devices.machine import CPU
from ...measures import Peak
from ...planning.footprints import Way, WorkingMemory
from ...tracing.outline import outline, size_bytes
from ...tracing.tracer import Trace, Tracer
from .. import compat
from ..build.twins import Twin
from .passes import PassFootprint, by_formula, idle_layers, traced
from .traces import trace


@dataclass(frozen=True)
class Encoding:
    tokens: Any
    encoder: int | None = None  # picks one of several


def describe_encoding(twin: Twin, device: torch.device, work: Encoding) -> PassFootprint:
    def one_pass(clip: Any, tracer: Tracer) -> Any:
        clip.cond_stage_model.reset_clip_options()
        clip.cond_stage_model.set_clip_options({"execution_device": CPU})
        return clip.cond_stage_model.encode_token_weights(work.tokens)

    found = trace(twin, device, ("encode", token_sizes(work.tokens)), one_pass)
    if found is None:
        working = by_formula(compat.least_working_bytes(), Way.WHOLE, 0, 0)
    else:
        result_bytes = 0 if work.encoder else size_bytes(found.result)  # counted once
        if work.encoder is not None:
            found = _share(found, {layer.name for layer in twin.built.components[work.encoder].layers})
        working = replace(traced(found, Way.WHOLE, 0, result_bytes, result_bytes), once=True)
    result, idle = found and found.result, idle_layers(twin, working) | _only_looked_up(twin, working)
    title, advice = "Encoding the prompt", "Shorten the prompt"
    return PassFootprint("encode", title, [working], advice, result, idle_layers=idle)


def _only_looked_up(twin: Twin, working: WorkingMemory) -> frozenset[str]:
    """The tables that no product uses, as a language model's head does, and whose rows can be read alone."""
    multiplied = {call.layer for call in working.calls if call.operations}
    tables = ((layer.name, layer.table()) for layer in twin.built.layers if working.calls)
    return frozenset(
        name
        for name, slot in tables
        if slot and slot.weights[0].held.reads_in_pieces and name not in multiplied
    )


def _share(whole: Trace, names: set[str]) -> Trace:
    peak = reduce(Peak.or_more, (span for name, span in whole.spans.items() if name in names), Peak())
    layers = {name: each for name, each in whole.layers.items() if name in names}
    calls = [call for call in whole.calls if call.layer in names]
    return replace(whole, peak=peak, layers=layers, calls=calls)


def token_sizes(tokens: Any) -> Hashable:
    """The same for prompts that differ only in their words."""
    if isinstance(tokens, dict):
        return tuple((name, token_sizes(each)) for name, each in tokens.items())
    if not isinstance(tokens, list):
        return outline(tokens)
    if not all(isinstance(each, tuple) and len(each) > 1 for each in tokens):
        return tuple(map(token_sizes, tokens))
    embedded = tuple(outline(each[0]) for each in tokens if not isinstance(each[0], int))
    return len(tokens), any(each[1] != 1.0 for each in tokens), embedded

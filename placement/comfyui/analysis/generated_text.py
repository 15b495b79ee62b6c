"""A text encoder that writes a prompt. The plan takes the longest that its node allows."""

from dataclasses import replace
from typing import Any

from ...planning.footprints import Estimate
from ..estimate.passes import describe_pass
from ..estimate.text import Encoding
from .prompt import Node
from .values import Model
from .workload_builder import WorkloadBuilder

_WORD = "a "  # one token in every vocabulary
_MAX_TOKENS = 4096  # no template's longest comes near it, and more would take long to count
_CACHED = ("k_proj", "v_proj")
_CACHE_VALUE_BYTES = 4


def generate(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """Its peak is reading the prompt, beside the keys and values of every token that it may come to."""
    clip, prompt, length = inputs["clip"], inputs["prompt"], inputs["max_length"]
    if not isinstance(clip, Model) or not isinstance(prompt, str) or not isinstance(length, int):
        return None
    pictures = {"image": inputs["image"]} if hasattr(inputs.get("image"), "shape") else {}
    with builder.weightless(node):
        tokens = clip.twin.built.stock.tokenize(prompt, **pictures)
    count = length + max(sum(map(len, rows)) for rows in tokens.values())
    for each in clip.each():
        layers = each.twin.built.components[each.encoder or 0].layers
        modules = (layer.module() for layer in layers if layer.name.endswith(_CACHED))
        cache_bytes = count * _CACHE_VALUE_BYTES * sum(getattr(one, "out_features", 0) for one in modules)
        footprint = describe_pass(each.twin, each.footprint.device, Encoding(tokens, each.encoder))
        reading = next(iter(footprint.ways))
        working = replace(
            reading, estimate=Estimate.FORMULA, peak=reading.peak.plus(cache_bytes), layers=None
        )
        builder.add_stage(
            node, replace(footprint, title="Writing the prompt", ways=[working]), each, steps=None
        )
    builder.guessed.add(node.id)
    message = f"{node.name} writes its text during the run. The plan takes the longest, {length:,} tokens."
    builder.warn(node, "longest_text", message)
    return [_WORD * min(length, _MAX_TOKENS)]

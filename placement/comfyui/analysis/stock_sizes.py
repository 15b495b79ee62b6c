"""What those of ComfyUI's nodes give that cannot run on weightless tensors, or would take too long."""

from typing import Any

import torch

from .prompt import Node
from .values import UNKNOWN
from .weightless_nodes import MAX_TEXT
from .workload_builder import WorkloadBuilder

# Each with the input whose size it keeps.
KEEPING_SIZE = {
    **dict.fromkeys(("Canny", "LTXVPreprocess", "ImageBlur", "ImageSharpen", "ImageQuantize"), "image"),
    **dict.fromkeys(("GrowMask", "FeatherMask"), "mask"),
}


def same_size(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    given = inputs[KEEPING_SIZE[node.class_type]]
    return [builder.picture(node, given.shape)] if isinstance(given, torch.Tensor) else None


def stitch(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    first, second = inputs["image1"], inputs.get("image2")
    if any(each is UNKNOWN for each in inputs.values()):
        return None
    if second is None:
        return [first]
    along, across = (2, 1) if inputs["direction"] in ("left", "right") else (1, 2)
    shape, added = list(map(max, first.shape, second.shape)), second.shape[along]
    if inputs["match_image_size"]:
        shape[across], added = first.shape[across], int(added * first.shape[across] / second.shape[across])
    shape[along] = first.shape[along] + added + inputs["spacing_width"] + inputs["spacing_width"] % 2
    return [builder.picture(node, shape)]


def camera(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    return [UNKNOWN, inputs["width"], inputs["height"], inputs["length"]]


def zeroed(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    return [inputs["conditioning"]]


def as_text(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    return [str(inputs["source"])] if isinstance(inputs["source"], str | int | float) else None


def replaced_text(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    text, old, new = (inputs[name] for name in ("string", "find", "replace"))
    if not all(isinstance(each, str) for each in (text, old, new)):
        return None
    return [text.replace(old, new)] if len(text) + text.count(old) * len(new) <= MAX_TEXT else None

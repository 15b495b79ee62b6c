"""The most used nodes of other packs, read by the rows of other_packs.json. None of their code runs."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import folder_paths
import torch

from . import loaders
from .prompt import Node
from .values import UNKNOWN, Model
from .workload_builder import WorkloadBuilder

Row = Mapping[str, Any]


class _Bundle(dict[str, Any]):
    """Several values on one link."""


@cache
def table() -> Mapping[str, Row]:
    rows: Mapping[str, Row] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return rows


def read(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    row = table()[node.class_type]
    return _READERS[row["is"]](builder, node, inputs, row)


def chosen_branch(node: Node, inputs: dict[str, Any]) -> str | None:
    """The input that a switch takes, if that is known."""
    row = table().get(node.class_type, {})
    condition = inputs.get(row.get("condition", ""), UNKNOWN)
    return None if condition is UNKNOWN else str(row["branches"][bool(condition)])


def _switch(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any] | None:
    return [inputs.get(name, UNKNOWN)] if (name := chosen_branch(node, inputs)) else None


def _passing(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any]:
    return [inputs.get(name, UNKNOWN) for name in row["outputs"]]


def _bundle(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any]:
    base = inputs.get("base_ctx")
    own = {name: inputs[name] for name in row["fields"] if name in inputs}
    bundle = _Bundle({**base, **own} if isinstance(base, _Bundle) else own)
    return [bundle, *(bundle.get(name, UNKNOWN) for name in row["fields"])]


def _first(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any] | None:
    """Takes the first input that is connected, in the graph's order."""
    names = [name for name in builder.prompt.entry(node.id)["inputs"] if name.startswith(row["prefix"])]
    value = inputs.get(names[0], UNKNOWN) if names else UNKNOWN
    if isinstance(value, _Bundle) and not value:  # it may be empty, and then the next is taken
        return None
    return _bundle(builder, node, {"base_ctx": value}, table()[row["then"]]) if "then" in row else [value]


def _loras(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any]:
    """Each `lora_N` is an object with all its settings, or a name with a `strength_N` beside it."""
    paths, listed = [], folder_paths.get_filename_list("loras")
    for key, entry in {**builder.prompt.entry(node.id)["inputs"], **inputs}.items():
        if not key.lower().startswith("lora_"):
            continue
        if not isinstance(entry, dict):
            entry = {"on": True, "lora": entry, "strength": inputs.get(key.replace("lora", "strength"))}
        if not entry.get("on") or entry.get("lora") == "None":
            continue
        if entry.get("strength") == 0 and not entry.get("strengthTwo"):
            continue
        if entry.get("lora") in listed:
            paths.append(folder_paths.get_full_path("loras", entry["lora"]))
        else:
            builder.warn_of_uncounted(node, f"the LoRA in {key:.40}")
    loras = [loaders.lora_of(builder, node, path, number) for number, path in enumerate(paths, 1) if path]
    models = (inputs.get(name, UNKNOWN) for name in ("model", "clip"))
    return [
        replace(each, loras=(*each.loras, *loras)) if isinstance(each, Model) else each for each in models
    ]


def _measure(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any] | None:
    image = inputs["image"]
    return [image, *image.shape[2::-1]] if isinstance(image, torch.Tensor) else None


def _resize(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any] | None:
    image, like = inputs["image"], inputs.get("get_image_size")
    settings = [inputs[name] for name in ("width", "height", "keep_proportion", "divisible_by")]
    if not isinstance(image, torch.Tensor) or any(each is UNKNOWN for each in (like, *settings)):
        return None
    frames, old_height, old_width, channels = image.shape
    width, height = _resized((old_width, old_height), row, *settings) if like is None else like.shape[2:0:-1]
    mask = builder.picture(node, (frames, height, width)) if "mask" in inputs else UNKNOWN
    return [builder.picture(node, (frames, height, width, channels)), width, height, mask]


def _resized(old: tuple[int, int], row: Row, width: int, height: int, mode: Any, step: int) -> list[int]:
    step, is_padded = max(step, 1), mode in row.get("padded", ())
    sides = [width or old[0], height or old[1]]
    if mode in row.get("same_area", ()):
        sides = [
            int(math.sqrt(width * height * old[0] / old[1])),
            int(math.sqrt(width * height * old[1] / old[0])),
        ]
    elif mode in row["within"] or is_padded:
        scale = min((new / own for new, own in zip((width, height), old, strict=True) if new), default=1)
        sides = [round(own * scale) for own in old]
    margins = [new - side for new, side in zip((width, height), sides, strict=True)]
    sides = [side - side % step for side in sides]
    if is_padded and max(margins) > 0:
        return [math.ceil((side + margin) / step) * step for side, margin in zip(sides, margins, strict=True)]
    return sides


def _loader(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], row: Row) -> list[Any] | None:
    return loaders.stock_loader(builder, node, inputs)


_READERS = {
    "bundle": _bundle,
    "first": _first,
    "loader": _loader,
    "loras": _loras,
    "measure": _measure,
    "passing": _passing,
    "resize": _resize,
    "switch": _switch,
}

"""The sizes that nodes gave in earlier runs, for those that the analyzer cannot follow."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ...caches import LruCache
from ...tracing.outline import outline
from .. import compat

_KEPT_NODES = 1000


class SeenOutputs:
    """Goes by a node's signature, which stands for all that leads to it."""

    def __init__(self) -> None:
        self._outputs: LruCache[list[Hashable]] = LruCache(_KEPT_NODES)
        self.changes = 0

    def get(self, signature: str) -> list[Hashable] | None:
        """For each output a number, an outline, or None."""
        return self._outputs.get(signature)

    def look_at(self, signatures: Mapping[str, str]) -> None:
        """Notes the outputs of these nodes of the executing prompt, by id, if they have run."""
        for node_id, signature in signatures.items():
            sizes = [_sizes(values) for values in compat.cached_outputs(node_id) or ()]
            if any(each is not None for each in sizes) and sizes != self.get(signature):
                self._outputs.pop(signature)
                self._outputs.put(signature, sizes)
                self.changes += 1


def _sizes(values: Any) -> Hashable:
    if not isinstance(values, list) or len(values) != 1:  # ComfyUI runs the next node for each of several
        return None
    (value,) = values
    if type(value) in (int, float):
        return value
    if isinstance(value, list) and value and all(map(_is_condition, value)):
        return outline([[tensor, {**options, "control": None}] for tensor, options in value])
    tensor = value.get("samples") if isinstance(value, dict) else value
    return outline(value) if isinstance(tensor, torch.Tensor) else None


def _is_condition(entry: Any) -> bool:
    is_pair = isinstance(entry, list | tuple) and len(entry) == 2
    return is_pair and isinstance(entry[0], torch.Tensor) and isinstance(entry[1], dict)

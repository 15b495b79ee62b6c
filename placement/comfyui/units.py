"""The parts of a built model that can compute on different devices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from comfy.sd1_clip import SDClipModel

from ..runtime.layer import Layer
from .settings import Settings


@dataclass(frozen=True)
class Unit:
    """A whole model, or one text encoder of several. Each is a component of the plan."""

    indices: tuple[int, ...]  # of its files, in the recipe
    layers: list[Layer]
    encoder: SDClipModel | None = None

    def parts_of(self, parts: Sequence[Settings]) -> list[Settings]:
        return [parts[index] for index in self.indices]

    def id_in(self, parts: Sequence[Settings]) -> str:
        return parts[self.indices[0]].ids[0 if self.encoder else -1]


def whole(layers: list[Layer], parts: Sequence[Settings]) -> Unit:
    return Unit(tuple(range(len(parts))), layers)


def units_of(model: torch.nn.Module, layers: list[Layer], parts: Sequence[Settings]) -> tuple[Unit, ...]:
    """Encoders run one after another and hand their results back, so each can have a device of its own.
    A file that is no encoder, such as a projection, keeps the whole CLIP together."""
    encoders = {each: set(each.modules()) for each in model.modules() if isinstance(each, SDClipModel)}
    units = []
    for index, part in enumerate(parts):
        own = [layer for layer in layers if layer.component is part.component]
        for encoder, modules in encoders.items():
            if own == [layer for layer in layers if layer.module() in modules]:
                units.append(Unit((index,), own, encoder))
                break
    return tuple(units) if len(units) == len(parts) > 1 else (whole(layers, parts),)

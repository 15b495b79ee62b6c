"""The pieces of a built model that can compute on different devices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from comfy.sd1_clip import SDClipModel

from ...runtime.layer import Layer
from .settings import ConfiguredFile


@dataclass(frozen=True)
class Component:
    """A whole model, or one text encoder of several."""

    indices: tuple[int, ...]  # of its files, in the recipe
    layers: Sequence[Layer]
    encoder: SDClipModel | None = None

    def files_of(self, files: Sequence[ConfiguredFile]) -> list[ConfiguredFile]:
        return [files[index] for index in self.indices]

    def id_in(self, files: Sequence[ConfiguredFile]) -> str:
        return files[self.indices[0]].ids[0 if self.encoder else -1]


def whole(layers: Sequence[Layer], files: Sequence[ConfiguredFile]) -> Component:
    return Component(tuple(range(len(files))), layers)


def components_of(
    module: torch.nn.Module, layers: Sequence[Layer], files: Sequence[ConfiguredFile]
) -> tuple[Component, ...]:
    """Makes a component of each encoder, unless some file is none, such as a projection."""
    encoders = {each: set(each.modules()) for each in module.modules() if isinstance(each, SDClipModel)}
    components = []
    for index, file in enumerate(files):
        own = [layer for layer in layers if layer.file is file.tiers]
        for encoder, modules in encoders.items():
            if own == [layer for layer in layers if layer.module() in modules]:
                components.append(Component((index,), own, encoder))
                break
    return tuple(components) if len(components) == len(files) > 1 else (whole(layers, files),)

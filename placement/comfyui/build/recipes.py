"""What to build, and what comes of it. The Loader builds a recipe to run, and the analyzer to measure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ...runtime.layer import Layer
from ...weights.deferring import deferring
from ...weights.file import raising_read_faults
from .adoption import adopt
from .components import Component, components_of
from .dropped_axes import with_axes_restored
from .kind import ModelKind
from .settings import ConfiguredFile


@dataclass(frozen=True)
class Recipe:
    kind: ModelKind
    files: tuple[ConfiguredFile, ...]
    clip_type: Any = None
    is_stock: bool = False  # it describes what a stock loader builds


@dataclass(frozen=True)
class Built:
    stock: Any  # ComfyUI's model patcher, CLIP, VAE, ControlNet or the like
    module: Any
    files: tuple[ConfiguredFile, ...]  # as far as the model could follow their settings
    weight_dtype: torch.dtype  # ComfyUI's choice, where the settings left that open
    compute_dtype: torch.dtype
    layers: Sequence[Layer] = ()
    own_patcher: Any = None  # where `stock` is none, and has none under the usual name

    @property
    def patcher(self) -> Any:
        return self.own_patcher or getattr(self.stock, "patcher", self.stock)

    @cached_property
    def components(self) -> tuple[Component, ...]:
        return components_of(self.module, self.layers, self.files)


@raising_read_faults()
def build(recipe: Recipe, to_run: bool) -> Built | None:
    """Builds the model around placeholders. None if the file is a checkpoint without that kind."""
    with deferring():
        files = [file.weights for file in recipe.files]
        built: Built | None = with_axes_restored(files, lambda: recipe.kind.build(recipe, to_run))
    if built is None:
        return None
    with torch.inference_mode():
        layers, adopted = adopt(built.module, built.files, built.weight_dtype)
    return replace(built, layers=layers, files=adopted)

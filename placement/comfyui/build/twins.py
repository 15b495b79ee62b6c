"""Weightless twins of the Loader's models, to measure and to trace while the real ones may be running."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import comfy.model_management as management

from ...caches import CacheId, Caches
from ...devices.machine import CPU
from ...tracing.weightless import NoRandomness, apart
from ...weights.identity import identity_of
from .adoption import set_cast_flags
from .recipes import Built, Recipe, build

_TWINS = CacheId[Built | None](12, is_large=True)


@dataclass(frozen=True)
class Twin:
    """Reaches a recipe's twin for one analysis or pass. Finetunes of one model share that twin."""

    recipe: Recipe
    caches: Caches

    @cached_property
    def trace_key(self) -> Hashable:
        """Equal for recipes that compute alike, whatever their weights are and wherever those wait."""
        recipe = self.recipe
        files = [(file.weights.layout, file.config.part, file.build_device) for file in recipe.files]
        dtypes = [(f.model_dtype, f.compute_dtype, f.native_dtypes, f.holds_fp8) for f in recipe.files]
        # ComfyUI's own choice of dtype follows its flags and the card.
        own_choice = management.unet_dtype(recipe.files[0].build_device)
        return recipe.kind, recipe.clip_type, *files, *dtypes, own_choice

    @property
    def prefix(self) -> str:
        """Of its layers' names in the trace of a model that it accompanies."""
        return f"{hash(self.trace_key):x}/"

    @property
    def key(self) -> Hashable:
        """Equal for recipes that also hold their weights in the same dtypes."""
        holding = ((file.holding_dtypes, file.may_be_held_widened) for file in self.recipe.files)
        return self.trace_key, *holding

    @cached_property
    def built(self) -> Built:
        built = self.find_or_build()
        assert built is not None
        return built

    def find_or_build(self) -> Built | None:
        """Builds the twin, unless there is one whose files have not changed. None as for `build`."""
        twins = self.caches[_TWINS]
        known = twins.get(self.key)
        if known and any(identity_of(file.weights.path) != file.weights.identity for file in known.files):
            twins.pop(self.key)
        return twins.get_or_make(self.key, lambda: _build_twin(self.recipe))


def _build_twin(recipe: Recipe) -> Built | None:
    with apart(), NoRandomness():
        # Its notes are then only those of the building, which hold for every Loader that shares it.
        files = tuple(replace(file, notes=()) for file in recipe.files)
        built = build(replace(recipe, files=files), to_run=False)
        if built is None:
            return None
        built.patcher.patch_model(load_weights=False)
        for prefix, module in built.module.named_modules():
            set_cast_flags(built.patcher, prefix, module)
        for layer in built.layers:
            for slot in layer.all_slots:
                slot.compute_on(CPU)
        return built

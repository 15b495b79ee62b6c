"""The exact sizes of models, from the headers of their files."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import comfy.lora
import comfy.lora_convert
import torch

from ...config import ModelConfig, Role, Stage, dtype_name
from ...errors import StagehandError
from ...planning.footprints import ComponentFootprint, LayerFootprint
from ...recent import Recent
from ...runtime.layer import Layer
from ...tracing.weightless import NoRandomness, apart
from ...weights.deferring import deferring, placeholders
from ...weights.file import Extent, WeightFile, identity_of
from ..detection import ModelFile
from ..recipes import Built, Recipe, inspect_files
from ..twins import twin_key
from ..units import Unit
from ..upcoming import LayerExtents
from .values import Model

_FILES: Recent[ModelFile] = Recent(32)
_HEADERS: Recent[WeightFile | None] = Recent(32)
_PATCHED: Recent[frozenset[str]] = Recent(256)
_LAYERS: Recent[tuple[LayerFootprint, ...]] = Recent(64)
_EXTENTS: Recent[LayerExtents] = Recent(16)
_SIZES: Recent[tuple[int, int, str, str]] = Recent(64)


def identity(path: str) -> Hashable:
    return path, identity_of(path)


def inspected(config: ModelConfig) -> ModelFile:
    def inspect() -> ModelFile:
        with apart(), NoRandomness():
            return inspect_files([config])[0]

    return replace(_FILES.get_or_make((identity(config.path), config.folder), inspect), config=config)


def header_of(path: str) -> WeightFile | None:
    """None for a file that Stagehand cannot read."""

    def read() -> WeightFile | None:
        try:
            return WeightFile(path, os.path.basename(path))
        except StagehandError:
            return None

    return _HEADERS.get_or_make(identity(path), read)


def component_footprint(
    node_id: str, recipe: Recipe, twin: Built, unit: Unit, managed: bool
) -> ComponentFootprint:
    held_bytes, built_bytes, held_dtype, compute_dtype = _SIZES.get_or_make(
        (twin_key(recipe), unit.indices), lambda: _sizes(twin, unit, recipe.role)
    )
    parts = unit.parts_of(recipe.parts)
    largest = max(parts, key=lambda part: part.file.weights.size_bytes)
    dtypes = dict.fromkeys(Stage, held_dtype if managed else compute_dtype) | {
        Stage.COMPUTATION: compute_dtype
    }
    return ComponentFootprint(
        id=unit.id_in(recipe.parts),
        role=recipe.role.value,
        title=" + ".join(dict.fromkeys(part.component.title for part in parts)),
        node_id=node_id,
        weight_bytes=held_bytes if managed else built_bytes,
        managed=managed,
        device=largest.device,
        places=largest.component.places if managed else None,
        dtypes=dtypes,
        is_free=all(part.site.is_free for part in parts),
        why=largest.site.why,
        cap_bytes=largest.site.cap_bytes,
        unstreamable={
            part.file.config.path: part.file.weights.unstreamable_bytes for part in parts if managed
        },
    )


def _sizes(twin: Built, unit: Unit, role: Role) -> tuple[int, int, str, str]:
    """Bytes as held and as ComfyUI builds it, the main dtype as held, and that of its activations."""
    weights = [weight for layer in unit.layers for slot in layer.all_slots for weight in slot.weights]
    held: Counter[str] = Counter()
    for weight in weights:
        held[weight.packing.name if weight.packing else dtype_name(weight.held.dtype)] += (
            weight.held.size_bytes
        )
    model: Any = twin.model
    if role is Role.DIFFUSION:
        compute = model.manual_cast_dtype or model.get_dtype()
    else:
        compute = twin.stock.vae_dtype if role is Role.VAE else torch.float32
    built = sum(weight.source.size_bytes for weight in weights)
    return held.total(), built, held.most_common(1)[0][0], dtype_name(compute)


def layer_footprints(model: Model, device: torch.device) -> tuple[LayerFootprint, ...]:
    """The twin may have been built for another Loader, so the places come from this one's recipe."""
    recipe, twin = model.recipe, model.twin
    components = tuple(part.component for part in recipe.parts)
    loras = frozenset(identity(lora.path) for lora in model.loras)

    def measure() -> Iterator[LayerFootprint]:
        patched = {
            key for path in {lora.path for lora in model.loras} for key in _patched_weights(model, path)
        }
        own = {id(built.component): each for built, each in zip(twin.parts, components, strict=True)}
        for layer in twin.units[model.unit or 0].layers:
            component = own[id(layer.component)]
            places = component.places.moved(model.footprint.device, device)
            yield replace(layer.footprint(places, patched), title=component.title)

    key = (twin_key(recipe), model.unit, components, model.footprint.device, device, loras)
    return _LAYERS.get_or_make(key, lambda: tuple(measure()))


def layer_extents(recipe: Recipe, twin: Built, unit: Unit) -> LayerExtents:
    """The twin may have been built from another file of the same layout, so the offsets are the recipe's."""
    files = {
        built.file.weights: part.file.weights for built, part in zip(twin.parts, recipe.parts, strict=True)
    }

    def extents_of(layer: Layer) -> list[Extent]:
        sources = (weight.held for slot in layer.all_slots for weight in slot.weights)
        found = (
            files[each.file].extent_of(name) for each in sources if each.file for name in each.stored_names
        )
        return list(filter(None, found))

    key = twin_key(recipe), unit.indices, *((file.path, file.identity) for file in files.values())
    return _EXTENTS.get_or_make(key, lambda: {layer.name: extents_of(layer) for layer in unit.layers})


def _patched_weights(model: Model, lora_path: str) -> frozenset[str]:
    """By ComfyUI's own table of the names that LoRAs give to weights."""

    def match() -> frozenset[str]:
        if (file := header_of(lora_path)) is None:
            return frozenset(_weight_name(layer) for layer in model.twin.layers if layer.borrows)
        names = comfy.lora.model_lora_keys_unet
        if model.recipe.role is Role.TEXT_ENCODER:
            names = comfy.lora.model_lora_keys_clip
        with apart(), deferring():
            targets = names(model.twin.model, {})
            parts = (name.split(".") for name in comfy.lora_convert.convert_lora(placeholders(file)))
        prefixes = {".".join(each[:end]) for each in parts for end in range(1, len(each))}
        found = (targets[prefix] for prefix in prefixes & targets.keys())
        return frozenset(each if isinstance(each, str) else each[0] for each in found)

    return _PATCHED.get_or_make((twin_key(model.recipe, held=False), identity(lora_path)), match)


def _weight_name(layer: Layer) -> str:
    return f"{layer.name}.weight"

"""The exact sizes of models, from the headers of their files."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

import comfy.lora_convert
import torch

from ...caches import CacheId
from ...config import ModelConfig, Role, Tier, dtype_name
from ...errors import StagehandError
from ...planning.footprints import ComponentFootprint, LayerFootprint
from ...runtime.layer import FileTiers, Layer
from ...tracing.weightless import NoRandomness, apart
from ...weights.deferring import deferring, placeholders
from ...weights.file import Extent, WeightFile
from ...weights.identity import identity_of
from ..build.assembly import inspect_files
from ..build.components import Component
from ..build.detection import ModelFile
from ..build.twins import Twin
from ..session.queued import LayerExtents
from ..session.state import SESSION
from .values import Model

_FILES = CacheId[ModelFile](32)
_HEADERS = CacheId[WeightFile | None](32)
_PATCHED = CacheId[frozenset[str]](256)
_LAYERS = CacheId[tuple[LayerFootprint, ...]](64)
_EXTENTS = CacheId[LayerExtents](16)
_SIZES = CacheId[tuple[int, int, str]](64)


def identity(path: str) -> Hashable:
    return path, identity_of(path)


def inspected(config: ModelConfig, role: Role | None = None) -> ModelFile:
    def inspect() -> ModelFile:
        with apart(), NoRandomness():
            return inspect_files([config], SESSION.caches, role)[0]

    known = SESSION.caches[_FILES].get_or_make((identity(config.path), config.folder, role), inspect)
    return replace(known, config=config)


def header_of(path: str) -> WeightFile | None:
    """The file with its header read, or None if Stagehand cannot read it."""

    def read() -> WeightFile | None:
        try:
            return WeightFile(path, os.path.basename(path), SESSION.caches)
        except StagehandError:
            return None

    return SESSION.caches[_HEADERS].get_or_make(identity(path), read)


def component_footprint(node_id: str, twin: Twin, component: Component, managed: bool) -> ComponentFootprint:
    sizes = SESSION.caches[_SIZES].get_or_make((twin.key, component.indices), lambda: _sizes(component))
    held_bytes, built_bytes, held_dtype = sizes
    files, compute_dtype = component.files_of(twin.recipe.files), dtype_name(twin.built.compute_dtype)
    largest = max(files, key=lambda file: file.weights.size_bytes)
    dtypes = dict.fromkeys(Tier, held_dtype if managed else compute_dtype)
    return ComponentFootprint(
        id=component.id_in(twin.recipe.files),
        role=twin.recipe.kind.role.value,
        title=" + ".join(dict.fromkeys(file.title for file in files)),
        node_id=node_id,
        weight_bytes=held_bytes if managed else built_bytes,
        managed=managed,
        device=largest.device,
        tiers=largest.tiers.devices if managed else None,
        dtypes=dtypes | {Tier.COMPUTATION: compute_dtype},
        is_free=all(file.execution.is_free for file in files),
        why=largest.execution.why,
        cap_bytes=largest.execution.cap_bytes,
        unstreamable={file.config.path: file.weights.unstreamable_bytes for file in files if managed},
    )


def _sizes(component: Component) -> tuple[int, int, str]:
    """Bytes as held and as ComfyUI builds it, and the main dtype as held."""
    weights = [weight for layer in component.layers for slot in layer.all_slots for weight in slot.weights]
    held: Counter[str] = Counter()
    for weight in weights:
        name = weight.packing.name if weight.packing else dtype_name(weight.held.dtype)
        held[name] += weight.held.size_bytes
    built = (weight.held if weight.packing else weight.source for weight in weights)
    return held.total(), sum(each.size_bytes for each in built), held.most_common(1)[0][0]


def layer_footprints(model: Model, device: torch.device) -> tuple[LayerFootprint, ...]:
    """Measures the twin's layers, with the tiers of this Loader and not of the one that it was built for."""
    twin, tiers = model.twin, tuple(file.tiers for file in model.twin.recipe.files)
    loras = {lora.path for lora in model.loras}

    def measure() -> Iterator[LayerFootprint]:
        patched = {key for path in loras for key in _patched_weights(twin, path)}
        own = {
            id(file.tiers): FileTiers(each.title, each.devices.moved(model.footprint.device, device))
            for file, each in zip(twin.built.files, tiers, strict=True)
        }
        for layer in twin.built.components[model.encoder or 0].layers:
            yield layer.footprint(own[id(layer.file)], patched)

    key = twin.key, model.encoder, tiers, model.footprint.device, device, frozenset(map(identity, loras))
    return SESSION.caches[_LAYERS].get_or_make(key, lambda: tuple(measure()))


def layer_extents(twin: Twin, component: Component) -> LayerExtents:
    """Finds each layer in this Loader's files, which may not be those that the twin was built from."""
    pairs = zip(twin.built.files, twin.recipe.files, strict=True)
    files = {built.weights: own.weights for built, own in pairs}

    def extents_of(layer: Layer) -> list[Extent]:
        sources = (weight.held for slot in layer.all_slots for weight in slot.weights)
        stored = ((files[each.file], name) for each in sources if each.file for name in each.stored_names)
        return list(filter(None, (file.extent_of(name) for file, name in stored)))

    key = twin.key, component.indices, *((file.path, file.identity) for file in files.values())
    layers = component.layers
    return SESSION.caches[_EXTENTS].get_or_make(key, lambda: {each.name: extents_of(each) for each in layers})


def _patched_weights(twin: Twin, lora_path: str) -> frozenset[str]:
    """By ComfyUI's own table of the names that LoRAs give to weights."""

    def match() -> frozenset[str]:
        file, lora_keys = header_of(lora_path), twin.recipe.kind.lora_keys
        if file is None or lora_keys is None:
            return frozenset(f"{layer.name}.weight" for layer in twin.built.layers if layer.borrows)
        with apart(), deferring():
            targets = lora_keys(twin.built.module, {})
            parts = (name.split(".") for name in comfy.lora_convert.convert_lora(placeholders(file)))
        prefixes = {".".join(each[:end]) for each in parts for end in range(1, len(each))}
        found = (targets[prefix] for prefix in prefixes & targets.keys())
        return frozenset(each if isinstance(each, str) else each[0] for each in found)

    return SESSION.caches[_PATCHED].get_or_make((twin.trace_key, identity(lora_path)), match)

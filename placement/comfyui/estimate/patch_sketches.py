"""The objects with which ComfyUI's nodes attach a model patch, as keys that a trace can build again."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...tracing.outline import filled, outline
from ..build.twins import Twin
from ..redirecting import without_loading

TwinOf = Callable[[Any], Twin | None]  # of a patcher


class _Foreign(Exception):
    """The patch has code or a model that a trace must not run."""


@dataclass(frozen=True)
class _Object:
    cls: type
    fields: tuple[tuple[str, Hashable], ...]


@dataclass(frozen=True)
class _Patcher:
    key: Hashable
    twin: Twin = field(compare=False)


@dataclass(frozen=True)
class _Vae:
    """For a patch that encodes its picture again at the latent's size."""

    latent_channels: int
    latent_dim: int
    in_space: int
    in_time: int | None

    def spacial_compression_encode(self) -> int:
        return self.in_space

    def temporal_compression_decode(self) -> int | None:
        return self.in_time

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        count, height, width = pixels.shape[0], *(side // self.in_space for side in pixels.shape[-3:-1])
        if self.latent_dim == 2:
            return torch.zeros(count, self.latent_channels, height, width)
        return torch.zeros(1, self.latent_channels, (count - 1) // (self.in_time or 1) + 1, height, width)


Sketches = tuple[tuple[str, Hashable], ...]  # each patch with the name of the list that it is in


def sketches_of(model_options: Mapping[str, Any], twin_of: TwinOf) -> Sketches:
    """None at all unless every patch is ComfyUI's own, and every model in them has a twin."""
    lists = model_options.get("transformer_options", {}).get("patches", {})
    try:
        return tuple((name, _sketch(each, twin_of)) for name, patches in lists.items() for each in patches)
    except (_Foreign, RecursionError):
        return ()


def patches_from(sketches: Sketches) -> dict[str, list[Any]]:
    """For use under `Weightless`. A patch that is in two lists is one object, as it was."""
    made: dict[Hashable, Any] = {}

    def build(sketch: Any) -> Any:
        if isinstance(sketch, _Patcher):
            return sketch.twin.built.patcher
        if not isinstance(sketch, _Object):
            return filled(sketch)
        if sketch not in made:
            methods = inspect.getmembers(sketch.cls, inspect.isfunction)
            cls = type(sketch.cls.__name__, (sketch.cls,), {name: without_loading(f) for name, f in methods})
            made[sketch] = object.__new__(cls)
            vars(made[sketch]).update((name, build(each)) for name, each in sketch.fields)
        return made[sketch]

    lists: dict[str, list[Any]] = {}
    for name, sketch in sketches:
        lists.setdefault(name, []).append(build(sketch))
    return lists


def _sketch(value: Any, twin_of: TwinOf) -> Hashable:
    if value is None or isinstance(value, torch.Tensor | int | float | str | dict | list | tuple):
        return outline(value)
    if twin := twin_of(value):
        return _Patcher(twin.trace_key, twin)
    if hasattr(value, "spacial_compression_encode"):
        ratios = value.spacial_compression_encode(), value.temporal_compression_decode()
        return _Vae(value.latent_channels, value.latent_dim, *ratios)
    module = type(value).__module__
    is_stock = module.startswith("comfy.") or "comfy_extras" in module
    if not is_stock or isinstance(value, torch.nn.Module) or hasattr(value, "load_device"):
        raise _Foreign
    return _Object(type(value), tuple((name, _sketch(each, twin_of)) for name, each in vars(value).items()))

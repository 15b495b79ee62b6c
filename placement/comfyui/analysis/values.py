"""What flows along a graph's links while it is being read. Numbers, text and settings are themselves;
latents, pictures and conditioning are what they would be, with weightless tensors."""

from __future__ import annotations

from collections.abc import Container, Hashable
from dataclasses import dataclass, replace
from typing import Any

from ...config import ModelConfig
from ...planning.footprints import ComponentFootprint
from ..build.twins import Twin
from ..estimate.patch_sketches import Sketches
from ..estimate.windows import Window
from .prompt import Node


class _Unknown:
    def __bool__(self) -> bool:
        raise TypeError("this value is only known once the run has made it")


UNKNOWN: Any = _Unknown()


@dataclass(frozen=True, eq=False)
class Lora:
    footprint: ComponentFootprint
    path: str


@dataclass(frozen=True, eq=False)
class Model:
    """A model of any kind that has a twin."""

    footprint: ComponentFootprint
    twin: Twin
    loras: tuple[Lora, ...] = ()
    patched_by: tuple[Node, ...] = ()  # whose effect on memory is not known
    window: Window | None = None
    companions: tuple[Model | AuxiliaryModel, ...] = ()  # its model patches
    patches: Sketches = ()  # which call them
    encoders: tuple[ComponentFootprint, ...] = ()  # of a CLIP that has several
    encoder: int | None = None  # which of those this is

    def each(self) -> list[Model]:
        """The model's components, each as a model of its own."""
        apart = enumerate(self.encoders)
        return [replace(self, footprint=each, encoders=(), encoder=index) for index, each in apart] or [self]


@dataclass(frozen=True)
class Loaded:
    """What a Stagehand Loader was given, and what that came to."""

    configs: tuple[ModelConfig, ...]
    build_key: Hashable
    footprints: list[ComponentFootprint]
    aliases: dict[str, list[str]]  # by component, what overrides can call it

    def names(self, used: Container[str]) -> list[str]:
        return [name for component, names in self.aliases.items() if component in used for name in names]


@dataclass(frozen=True, eq=False)
class AuxiliaryModel:
    """A model that only its size is known of, such as a T2I adapter."""

    footprint: ComponentFootprint
    path: str


@dataclass(frozen=True)
class Guider:
    model: Any
    conds: tuple[Any, ...]  # those that run
    altered: bool = False


def unknown_conditioning(auxiliaries: tuple[Model | AuxiliaryModel, ...] = ()) -> list[Any]:
    """Conditioning of an unknown size. Nodes can add to it, and it carries ControlNets on."""
    return [[None, {"control": auxiliaries} if auxiliaries else {}]]


def controls_of(conditioning: Any) -> tuple[Model | AuxiliaryModel, ...]:
    entries = conditioning if isinstance(conditioning, list) else []
    found = (each[1].get("control") or () for each in entries if isinstance(each, list) and len(each) == 2)
    return tuple(dict.fromkeys(auxiliary for auxiliaries in found for auxiliary in auxiliaries))

"""Nested values with their tensors reduced to shapes, so that they can be keys of a cache."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Blank:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class _Table:
    items: tuple[tuple[str, Hashable], ...]


@dataclass(frozen=True)
class _Sequence:
    kind: type
    items: tuple[Hashable, ...]


@dataclass(frozen=True)
class _Record:
    fields: Hashable


class Record:
    """An object of named tensors, like a CLIP vision model's output."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def outline(value: Any) -> Hashable:
    """Leaves out what no shape depends on: the values of floats, and objects that hold no tensor."""
    if isinstance(value, torch.Tensor):
        return Blank(tuple(value.shape), value.dtype)
    if isinstance(value, dict):
        items = ((key, outline(value[key])) for key in sorted(key for key in value if isinstance(key, str)))
        return _Table(tuple(item for item in items if item[1] is not None or value[item[0]] is None))
    if isinstance(value, list | tuple):
        return _Sequence(list if isinstance(value, list) else tuple, tuple(map(outline, value)))
    if isinstance(value, float):
        return 1.0
    if isinstance(value, int | str):
        return value
    attributes = getattr(value, "__dict__", {}).items()
    tensors = {name: each for name, each in attributes if isinstance(each, torch.Tensor)}
    return _Record(outline(tensors)) if tensors else None


def filled(outlined: Any) -> Any:
    """The inverse of `outline`, for use under `Weightless`. Ones, because a mask of zeros selects nothing."""
    if isinstance(outlined, Blank):
        return torch.ones(outlined.shape, dtype=outlined.dtype)
    if isinstance(outlined, _Table):
        return {key: filled(each) for key, each in outlined.items}
    if isinstance(outlined, _Sequence):
        return outlined.kind(map(filled, outlined.items))
    return Record(**filled(outlined.fields)) if isinstance(outlined, _Record) else outlined


def with_blanks(outlined: Any, change: Callable[[Blank], Blank]) -> Hashable:
    if isinstance(outlined, _Table):
        return _Table(tuple((key, with_blanks(each, change)) for key, each in outlined.items))
    if isinstance(outlined, _Sequence):
        return _Sequence(outlined.kind, tuple(with_blanks(each, change) for each in outlined.items))
    return change(outlined) if isinstance(outlined, Blank) else outlined


def size_bytes(outlined: Any) -> int:
    if isinstance(outlined, Blank):
        return outlined.size_bytes
    if isinstance(outlined, _Table):
        return sum(size_bytes(each) for _, each in outlined.items)
    if isinstance(outlined, _Sequence):
        return sum(map(size_bytes, outlined.items))
    return size_bytes(outlined.fields) if isinstance(outlined, _Record) else 0

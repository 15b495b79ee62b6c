"""Layers that a pass does not run, such as a VAE's encoder in a decode, stay in their file."""

from collections.abc import Container, Iterable

import torch

from ..config import Keyword
from .footprints import LayerFootprint


def left_unread(layers: Iterable[LayerFootprint], idle: Container[str]) -> frozenset[str]:
    """Those of the idle layers for which no VRAM Config names a place. A trace does not see a fixture's
    use outside its module."""
    return frozenset(each.name for each in layers if each.name in idle and _is_free_to_stay(each))


def without_room_for(layers: Iterable[LayerFootprint], unread: Container[str]) -> list[LayerFootprint]:
    """The layers in their order, with no size for those that stay unread."""
    return [
        LayerFootprint(each.name, each.title, each.tiers, 0, 0) if each.name in unread else each
        for each in layers
    ]


def _is_free_to_stay(layer: LayerFootprint) -> bool:
    tiers = layer.tiers
    is_automatic = tiers.onload is tiers.preparing is Keyword.AUTO
    return is_automatic and not isinstance(tiers.offload, torch.device) and not layer.fixture

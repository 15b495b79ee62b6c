"""Idle layers stay in their file: those that a pass does not run, such as a VAE's encoder in a decode, and
embedding tables in which it only looks up a prompt's rows."""

from collections.abc import Container, Iterable

import torch

from ..config import Keyword
from .footprints import LayerFootprint


def left_unread(layers: Iterable[LayerFootprint], idle: Container[str]) -> frozenset[str]:
    """Those of the idle layers for which no VRAM Config names a place. A trace does not see a fixture's
    use outside its module."""
    return frozenset(each.name for each in layers if each.name in idle and _is_free_to_stay(each))


def never_loaded(layers: Iterable[LayerFootprint], idle: Container[str]) -> frozenset[str]:
    """Those that stay unread, and those that a VRAM Config keeps on disk."""
    return frozenset(
        each.name for each in layers if each.name in idle and _is_free_to_stay(each, Keyword.DISK)
    )


def without_room_for(layers: Iterable[LayerFootprint], unread: Container[str]) -> list[LayerFootprint]:
    """The layers in their order, with no size for those that stay unread."""
    return [
        LayerFootprint(each.name, each.title, each.tiers, 0, 0, borrows=False)
        if each.name in unread
        else each
        for each in layers
    ]


def _is_free_to_stay(layer: LayerFootprint, *keywords: Keyword) -> bool:
    if layer.fixture or (layer.is_table and not layer.by_rows):  # a patched table is merged whole
        return False
    tiers = layer.tiers
    has_no_place = {tiers.onload, tiers.preparing} <= {Keyword.AUTO, *keywords}
    return has_no_place and not isinstance(tiers.offload, torch.device)

"""Merging patches before a card has filled, so that no room stays free for that all through the stage."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence

import torch

from .footprints import LayerFootprint
from .layer_map import LayerDevices


def outsized_merges(layers: Sequence[LayerFootprint]) -> frozenset[str]:
    """The layers whose patches take more to merge than those of any repeated one. They are always first."""
    sizes = Counter(layer.merge_bytes for layer in layers)
    typical = max((size for size, count in sizes.items() if count > 1), default=0)
    return frozenset(layer.name for layer in layers if layer.merge_bytes > typical and layer.waits_merged)


def further_merges(layers: Sequence[LayerFootprint], first: Container[str]) -> list[set[str]]:
    """The other layers that could be first, in sets of one size from the largest down."""
    by_size = defaultdict(set)
    for layer in layers:
        if layer.waits_merged and layer.name not in first:
            by_size[layer.merge_bytes].add(layer.name)
    return [by_size[size] for size in sorted(by_size, reverse=True)]


def room_for_merges(
    layers: Sequence[LayerFootprint],
    device_map: LayerDevices,
    compute: torch.device,
    first: Container[str],
    working_bytes: int,
) -> tuple[frozenset[str], int]:
    """The resident layers that come only after the first merges, and what those merges lack even so.

    They also have the pass's `working_bytes`.
    """
    pairs = list(zip(layers, device_map, strict=True)) if first else []
    sizes = (
        layer.merge_bytes + layer.held_bytes * (at != compute) for layer, at in pairs if layer.name in first
    )
    missing_bytes, last = max(sizes, default=0) - working_bytes, []
    for layer, device in pairs:
        if missing_bytes > 0 and device == compute and not (layer.fixture or layer.name in first):
            last.append(layer.name)
            missing_bytes -= layer.resident_bytes
    return frozenset(last), max(0, missing_bytes)

"""The rules that put each layer on a device: for its stage, and for offload."""

from collections.abc import Callable, Mapping, Sequence, Set

import torch

from ..config import Keyword
from .footprints import LayerFootprint, Place

Homes = list[torch.device | None]  # the device from which each layer reaches compute; None is its file


def spread(count: int) -> list[int]:
    """An order whose every prefix is spread evenly, so that transfers hide behind resident layers and
    a slightly different budget keeps nearly the same ones."""
    return sorted(range(count), key=lambda index: index * 0.6180339887 % 1)


def find_homes(
    layers: Sequence[LayerFootprint],
    compute: torch.device,
    ram: torch.device,
    budgets: Mapping[torch.device, int],
    order: Sequence[int],
    stop_at_first_miss: bool = False,
) -> Homes:
    """Layers claim room in `order`. With `stop_at_first_miss` a larger budget takes the same and more."""
    left = dict(budgets)
    homes: Homes = [None] * len(layers)

    def put(index: int, device: Place, required: bool) -> None:
        if homes[index] is None and isinstance(device, torch.device):
            cost = layers[index].bytes_on(device, compute)
            if required or cost <= left[device]:
                homes[index] = device
                left[device] -= cost
            elif stop_at_first_miss:
                left[device] = -1

    preparing = [
        compute if layer.places.preparing is Keyword.AUTO else layer.places.preparing for layer in layers
    ]
    # Layers with no choice go first, so that one file's wishes cannot crowd out another's needs.
    for index in order:
        if layers[index].fixture:
            put(index, compute, required=True)
        elif preparing[index] in (Keyword.DISK, layers[index].places.onload):
            put(index, layers[index].places.onload, required=True)
    for index in order:
        put(index, preparing[index], required=False)
    for index in order:
        put(index, layers[index].places.onload, required=True)
    for index in order:
        if layers[index].places.onload is Keyword.AUTO:
            put(index, ram, required=False)
    return homes


def offload_copy(layer: LayerFootprint, ram: torch.device) -> torch.device | None:
    """Where a copy stays through the stage, so that going back to offload moves nothing."""
    if not layer.places.may_wait_in_ram:
        return None
    if isinstance(layer.places.offload, torch.device):
        return layer.places.offload
    return ram if layer.prefers_ram else None


def offload_holders(
    layers: Sequence[LayerFootprint],
    holders: Sequence[Set[torch.device]],
    compute: torch.device,
    unused_bytes: Callable[[torch.device], int | None],
) -> tuple[list[Set[torch.device]], bool]:
    """Where each layer rests, and whether there was room for every wish.

    `unused_bytes` gives None for a device that is to get no new copies.
    """
    unused: dict[torch.device, int | None] = {}
    resting: list[Set[torch.device]] = []
    for layer, now in zip(layers, holders, strict=True):
        place = layer.places.offload
        if not isinstance(place, torch.device):
            resting.append(now if place is Keyword.AUTO else set())
            continue
        if place not in now and place not in unused:
            unused[place] = unused_bytes(place)
        if place in now or (left := unused[place]) is None:
            resting.append(now & {place})
        else:
            unused[place] = left = left - layer.bytes_on(place, compute)
            resting.append({place} if left >= 0 else set())
    return resting, all(left is None or left >= 0 for left in unused.values())

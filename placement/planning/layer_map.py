"""The rules that put each layer on a device: for its stage, and for offload."""

from collections.abc import Callable, Mapping, Sequence, Set

import torch

from ..config import Keyword
from .footprints import LayerFootprint, TierDevice

LayerDevices = list[torch.device | None]  # the device from which each layer reaches compute; None is its file


def spread(count: int) -> list[int]:
    """An order whose every prefix is spread evenly, so that transfers hide behind resident layers and
    a slightly different budget keeps nearly the same ones."""
    return sorted(range(count), key=lambda index: index * 0.6180339887 % 1)


def map_layers(
    layers: Sequence[LayerFootprint],
    compute: torch.device,
    ram: torch.device,
    budgets: Mapping[torch.device, int],
    order: Sequence[int],
    stop_at_first_miss: bool = False,
) -> LayerDevices:
    """Gives layers their devices in `order`. With `stop_at_first_miss` a larger budget only adds."""
    left = dict(budgets)
    device_map: LayerDevices = [None] * len(layers)

    def put(index: int, device: TierDevice, required: bool) -> None:
        if device_map[index] is None and isinstance(device, torch.device):
            cost = layers[index].bytes_on(device, compute)
            if required or cost <= left[device]:
                device_map[index] = device
                left[device] -= cost
            elif stop_at_first_miss:
                left[device] = -1

    overflows = [each.tiers.is_on_another_card(compute) for each in layers]
    preparing = [compute if each.tiers.preparing is Keyword.AUTO else each.tiers.preparing for each in layers]
    # Layers with no choice go first, so that one file's wishes cannot crowd out another's needs.
    for index in order:
        if layers[index].fixture:
            put(index, compute, required=True)
        elif preparing[index] in (Keyword.DISK, layers[index].tiers.onload):
            put(index, layers[index].tiers.onload, required=not overflows[index])
    for index in order:
        put(index, preparing[index], required=False)
    for index in order:
        put(index, layers[index].tiers.onload, required=not overflows[index])
    for index in order:
        if overflows[index] or layers[index].tiers.onload is Keyword.AUTO:
            # A copy between cards goes through the host, so it takes longer than one from there.
            for device in (ram, *layers[index].tiers.lenders):
                put(index, device, required=False)
    return device_map


def offload_copy(layer: LayerFootprint, ram: torch.device) -> torch.device | None:
    """Where a copy stays through the stage, so that going back to offload moves nothing."""
    if not layer.tiers.may_wait_in_ram:
        return None
    if isinstance(layer.tiers.offload, torch.device):
        return layer.tiers.offload
    return ram if layer.prefers_ram else None


def offload_devices(
    layers: Sequence[LayerFootprint],
    copy_devices: Sequence[Set[torch.device]],
    compute: torch.device,
    unused_bytes: Callable[[torch.device], int | None],
) -> tuple[list[Set[torch.device]], bool]:
    """Where each layer rests, and whether there was room for every wish.

    `unused_bytes` gives None for a device that is to get no new copies.
    """
    unused: dict[torch.device, int | None] = {}
    resting: list[Set[torch.device]] = []
    for layer, now in zip(layers, copy_devices, strict=True):
        device = layer.tiers.offload
        if not isinstance(device, torch.device):
            resting.append(now if device is Keyword.AUTO else set())
            continue
        if device not in now and device not in unused:
            unused[device] = unused_bytes(device)
        if device in now or (left := unused[device]) is None:
            resting.append(now & {device})
        else:
            unused[device] = left = left - layer.bytes_on(device, compute)
            resting.append({device} if left >= 0 else set())
    return resting, all(left is None or left >= 0 for left in unused.values())

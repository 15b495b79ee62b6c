"""From the name that a workflow gives a device to that device on a machine."""

from collections.abc import Callable

import torch

from ..errors import Finding, StagehandError
from .machine import CPU, Machine


def find_device(name: str, machine: Machine, setting: str, warn: Callable[[Finding], None]) -> torch.device:
    """The device behind a name from `parse_device`, other than `disk` and `auto`."""
    if name == "cpu":
        return CPU
    if name == "cuda":
        return machine.main
    visible = dict(sorted(machine.visible.items(), key=lambda item: item[1].uuid))
    if name == "second":
        if others := [device for device in visible if device != machine.main]:
            return max(others, key=lambda device: visible[device].total_bytes or 0)
        warn(Finding("adjusted", f"{setting} is second, but there is no second GPU, so it is {machine.main}"))
        return machine.main
    if name.startswith("cuda:"):
        matches = [card for device, card in visible.items() if f"cuda:{device.index or 0}" == name]
        if matches:
            note = f"{setting} is {name}; card numbers can change between starts, and UUIDs do not"
            warn(Finding("unstable_device_index", note))
    else:
        matches = [card for card in machine.cards if card.uuid.lower().startswith(name.lower())]
    if len(matches) == 1:
        if matches[0].device is not None:
            return matches[0].device
        raise StagehandError(
            f"{setting} is {matches[0].name}, which is hidden from this ComfyUI. Restart it with "
            "--cuda-device all, without --cpu or CUDA_VISIBLE_DEVICES, or choose another device.",
            "hidden_device",
        )
    known = ", ".join(f"{card.uuid} ({card.name})" for card in visible.values())
    cause = "fits several GPUs" if matches else "is not a GPU that ComfyUI sees"
    raise StagehandError(
        f"{setting} is {name}, which {cause}. Use cuda or cpu{f', or one of: {known}' if known else ''}.",
        "unknown_device",
    )

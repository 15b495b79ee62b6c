"""From the name that a workflow gives a device to that device on a machine."""

from collections.abc import Callable

import torch

from ..errors import Finding, StagehandError
from .machine import CPU, Machine

RESTART = (
    "Restart ComfyUI with --cuda-device all (on versions that reject it, with no --cuda-device), and "
    "without --cpu or CUDA_VISIBLE_DEVICES"
)


def find_device(name: str, machine: Machine, setting: str, warn: Callable[[Finding], None]) -> torch.device:
    """The device behind a name from `parse_device`, other than `disk` and `auto`."""
    if name == "cpu":
        return CPU
    if name == "cuda":
        return machine.main
    visible = dict(sorted(machine.visible.items(), key=lambda item: item[1].uuid))
    hidden = [card for card in machine.cards if card.device is None]
    if name == "second":
        if others := [device for device in visible if device != machine.main]:
            return max(others, key=lambda device: visible[device].total_bytes or 0)
        note = f"{setting} is second, but there is no second GPU, so it is {machine.name_of(machine.main)}"
        warn(Finding("adjusted", note + (f". {hidden[0].name} is hidden. {RESTART}" if hidden else "")))
        return machine.main
    if name.startswith("cuda:"):
        index = int(name.removeprefix("cuda:"))
        matches = [card for device, card in visible.items() if (device.index or 0) == index]
        if matches:
            note = f"{setting} is {name}; card numbers can change between starts, and UUIDs do not"
            warn(Finding("unstable_device_index", note))
        elif index < len(machine.cards):
            matches = hidden[:1]
    else:
        wanted = _digits(name)
        exact = [card for card in machine.cards if _digits(card.uuid) == wanted]
        matches = exact or [card for card in machine.cards if _digits(card.uuid).startswith(wanted)]
    if len(matches) != 1:
        cause = "fits several GPUs" if matches else "is not a GPU that ComfyUI sees"
        raise unknown_device(f"{setting} is {name}, which {cause}", machine)
    if matches[0].device is None:
        raise StagehandError(
            f"{setting} is {name}, but {matches[0].name} is hidden from this ComfyUI. {RESTART}, or choose "
            "another device.",
            "hidden_device",
        )
    return matches[0].device


def unknown_device(cause: str, machine: Machine) -> StagehandError:
    known = ", ".join(sorted(f"{card.uuid} ({card.name})" for card in machine.visible.values()))
    return StagehandError(
        f"{cause}. Use cuda or cpu{f', or one of: {known}' if known else ''}.", "unknown_device"
    )


def _digits(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu").replace("-", "")

"""The GPUs that this process sees, and the names that workflows call them by."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..errors import StagehandError
from .host import CPU


@dataclass(frozen=True)
class Card:
    device: torch.device
    name: str
    uuid: str | None
    total_bytes: int


def visible_cards(main: torch.device) -> list[Card]:
    """The cards of the main device's maker. Reading properties opens no context on them."""
    if main.type == "cpu":
        return []
    backend = getattr(torch, main.type, None)
    if backend is None or not hasattr(backend, "get_device_properties"):
        return [Card(main, str(main), None, 0)]
    cards = []
    for index in range(backend.device_count()):
        properties = backend.get_device_properties(index)
        uuid = getattr(properties, "uuid", None)
        device = torch.device(main.type, index)
        cards.append(Card(device, properties.name, uuid and f"GPU-{uuid}", properties.total_memory))
    return cards


def find_device(name: str, main: torch.device, setting: str, warn: Callable[[str], None]) -> torch.device:
    """The device behind a name from `parse_device`, other than `disk` and `auto`."""
    if name == "cpu":
        return CPU
    if name == "cuda":
        return main
    cards = visible_cards(main)
    if name == "second":
        if others := [card for card in cards if card.device != main]:
            return max(others, key=lambda card: card.total_bytes).device
        warn(f"{setting} is second, but there is no second GPU, so it is {main}")
        return main
    if name.startswith("cuda:"):
        index = int(name.removeprefix("cuda:"))
        matches = cards[index : index + 1]
        if matches:
            warn(f"{setting} is {name}; card numbers can change between starts, and UUIDs do not")
    else:
        matches = [card for card in cards if (card.uuid or "").lower().startswith(name.lower())]
    if len(matches) == 1:
        return matches[0].device
    known = ", ".join(f"{card.uuid or card.device} ({card.name})" for card in cards)
    cause = "fits several GPUs" if matches else "is not a GPU that ComfyUI sees"
    raise StagehandError(
        f"{setting} is {name}, which {cause}. Use cuda or cpu{f', or one of: {known}' if known else ''}."
    )

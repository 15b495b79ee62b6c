"""ComfyUI's view of the machine, and its list of loaded models."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_management as management
import torch

from ..devices import cards, host
from ..devices.machine import Machine
from ..planning import budget
from ..policy import Policy
from ..units import MIB
from . import compat

MORE_THAN_ANY_DEVICE = 1e20  # but less than what ComfyUI asks for to unload everything


class _FreeParts(NamedTuple):
    """What ComfyUI takes to be free on a card."""

    unreserved_bytes: int
    cached_bytes: int
    overlooked_bytes: int


def survey() -> Machine:
    """Describes this machine as it is now."""
    main, ram = main_device(), host.survey()
    found = []
    for card in cards.survey(main, ram):
        outside_bytes = compat.bytes_outside_torch(card.device)
        found.append(replace(card, reclaimable_bytes=(card.reclaimable_bytes or 0) + outside_bytes))
    return Machine(tuple(found), ram, main)


def main_device() -> torch.device:
    device: torch.device = management.get_torch_device()
    return device


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes a card the current one, for kernels from outside torch and for ComfyUI's memory queries."""
    is_numbered = device.type in ("cuda", "xpu")
    return getattr(torch, device.type).device(device) if is_numbered else nullcontext()


def card_reserve_bytes(policy: Policy | None = None) -> int:
    wanted = policy.reserve_bytes if policy else budget.CARD_RESERVE_BYTES
    return max(wanted, int(management.extra_reserved_memory()) + compat.headroom_bytes())


def free_card_bytes(device: torch.device) -> int:
    parts = _free_parts(device)
    return parts.unreserved_bytes + parts.cached_bytes


def overlooked_bytes(device: torch.device) -> int:
    """What other programs hold of the memory that ComfyUI takes to be free. On Windows CUDA misses them."""
    return _free_parts(device).overlooked_bytes


def unreserved_bytes(device: torch.device) -> int:
    """What no program has taken of a card, not even for torch's cache."""
    return _free_parts(device).unreserved_bytes


def _free_parts(device: torch.device) -> _FreeParts:
    free_bytes, cached_bytes = map(int, management.get_free_memory(device, torch_free_too=True))
    by_torch, by_driver = free_bytes - cached_bytes, cards.free_by_driver(device)
    unreserved = by_torch if by_driver is None else min(by_torch, by_driver)
    return _FreeParts(unreserved, cached_bytes, by_torch - unreserved)


def free_memory(device: torch.device, size_bytes: float, keep: Callable[[Any], object]) -> None:
    """Has ComfyUI unload models until that much is free, but for those whose patcher `keep` accepts."""
    kept = [loaded for loaded in management.current_loaded_models if keep(loaded.model)]
    management.free_memory(size_bytes + overlooked_bytes(device), device, keep_loaded=kept)


def unload_others(patcher: object, device: torch.device) -> bool:
    """Has ComfyUI take every other model off a card. Returns whether that freed anything."""
    before = management.get_free_memory(device)
    free_memory(device, MORE_THAN_ANY_DEVICE, keep=lambda other: other is patcher)
    return bool(management.get_free_memory(device) > before + MIB)


def unload_only(patcher: object, device: torch.device) -> None:
    """Takes one patcher off ComfyUI's list of loaded models."""
    if any(loaded.model is patcher for loaded in management.current_loaded_models):
        free_memory(device, 1e30, keep=lambda other: other is not patcher)

"""The pack's ledger, over ComfyUI's view of the machine."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import comfy.model_management as management
import torch

from ..devices import cards, host
from ..devices.machine import CPU, Machine
from ..planning import budget
from ..planning.footprints import Estimate, Moment, Working
from ..policy import Policy
from ..runtime.ledger import Ledger
from ..runtime.residency import Residency
from ..units import MIB
from . import compat
from .pins import ComfyPins

MORE_THAN_ANY_DEVICE = 1e20  # but less than what ComfyUI asks for to unload everything


def survey() -> Machine:
    """This machine, now."""
    main, ram = main_device(), host.survey()
    found = tuple(
        replace(
            card, reclaimable_bytes=(card.reclaimable_bytes or 0) + compat.bytes_outside_torch(card.device)
        )
        for card in cards.survey(main, ram)
    )
    return Machine(found, ram, main)


def main_device() -> torch.device:
    device: torch.device = management.get_torch_device()
    return device


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Kernels from outside torch, and ComfyUI's questions about free memory, go to the current card."""
    is_numbered = device.type in ("cuda", "xpu")
    return getattr(torch, device.type).device(device) if is_numbered else nullcontext()


def card_reserve_bytes(policy: Policy | None = None) -> int:
    wanted = policy.reserve_bytes if policy else budget.CARD_RESERVE_BYTES
    return max(wanted, int(management.extra_reserved_memory()))


class ComfySurroundings:
    pins = ComfyPins()

    @functools.cached_property
    def ram(self) -> torch.device:
        return survey().ram

    def free_bytes(self, device: torch.device) -> int:
        return host.survey().available_bytes if device == CPU else int(management.get_free_memory(device))

    def reserve_bytes(self, device: torch.device) -> int:
        return budget.host_reserve_bytes(host.survey()) if device == CPU else card_reserve_bytes()

    def return_memory(self) -> None:
        management.soft_empty_cache()
        host.trim()

    def cancelled(self) -> bool:
        return bool(management.processing_interrupted())

    def outside_forward(self) -> AbstractContextManager[object]:
        return compat.pause_allocation_graph()


LEDGER = Ledger(ComfySurroundings())


def give_way_to_comfyui(residency: Residency, device: torch.device, size_bytes: float) -> int:
    """Unless the room is for one of the pack's passes, a stock model may need the page-locked memory too."""
    freed_bytes = residency.give_way(device, size_bytes)
    if not any(model.is_announced for model in LEDGER.models):
        residency.unpin()
    return freed_bytes


def implied_working(device: torch.device, weights_allowance: float) -> Working:
    """For an unknown pass: what ComfyUI expects, recovered from what it lets a model add on a card."""
    if device == CPU:
        return Working()
    kept_free = max(
        management.get_free_memory(device) - weights_allowance, management.minimum_inference_memory()
    )
    size = int(kept_free - management.extra_reserved_memory())
    return Working(Estimate.FORMULA, peak=Moment(size, size))


def unload_others(patcher: object, device: torch.device) -> bool:
    """Has ComfyUI take every other model off a card. Returns whether that freed anything."""
    before = management.get_free_memory(device)
    own = [loaded for loaded in management.current_loaded_models if loaded.model is patcher]
    management.free_memory(MORE_THAN_ANY_DEVICE, device, keep_loaded=own)
    return bool(management.get_free_memory(device) > before + MIB)


def unload_only(patcher: object, device: torch.device) -> None:
    """Take one patcher off ComfyUI's list of loaded models."""
    others = [loaded for loaded in management.current_loaded_models if loaded.model is not patcher]
    if len(others) < len(management.current_loaded_models):
        management.free_memory(1e30, device, keep_loaded=others)

"""Letting ComfyUI reach a model on every card, though it lists a patcher under one device only."""

import weakref
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ..devices.machine import CPU
from ..runtime.residency import Residency
from .memory import LEDGER, MORE_THAN_ANY_DEVICE, give_way_to_comfyui


class Watch(ModelPatcher):
    """An empty model on ComfyUI's list for one device."""

    def __init__(self, residency: Residency, device: torch.device, is_main: bool, has_patcher: bool) -> None:
        super().__init__(_StagehandWeights(), device, CPU)
        self._residency, self._is_main, self._has_patcher = weakref.ref(residency), is_main, has_patcher

    def watched(self) -> Residency | None:
        """None while the model's own patcher answers for this device."""
        residency = self._residency()
        return None if residency and self._has_patcher and residency.device == self.load_device else residency

    def loaded_size(self) -> int:
        residency = self.watched()
        return residency.bytes_on(self.load_device) if residency else 0

    model_size = loaded_size

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def detach(self, unpatch_all: bool = True) -> Any:
        return self.model

    def give_way(self, size_bytes: float) -> None:
        # `/free` on older ComfyUI looks at the main device alone, so that one speaks for all cards.
        if self._is_main and size_bytes > MORE_THAN_ANY_DEVICE and (residency := self._residency()):
            residency.leave(residency.cards() | {self.load_device})
            residency.unpin()
        elif residency := self.watched():
            give_way_to_comfyui(residency, self.load_device, size_bytes)


class _StagehandWeights(torch.nn.Module):
    """Gives a watch its name in ComfyUI's log."""


class _Listing(management.LoadedModel):
    """Only here is it known how much ComfyUI wants, which tells `/free` from making room."""

    def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
        size_bytes = float("inf") if memory_to_free is None else memory_to_free
        self.model.give_way(size_bytes)
        return size_bytes > MORE_THAN_ANY_DEVICE and bool(super().model_unload(None, *args, **kwargs))


_WATCHES: weakref.WeakKeyDictionary[Residency, dict[torch.device, Watch]] = weakref.WeakKeyDictionary()


def watch_cards(residency: Residency, main: torch.device, has_patcher: bool) -> None:
    """`has_patcher` says that ComfyUI lists the model itself, under the device that it computes on."""
    devices = residency.cards() - ({residency.device} if has_patcher else set())
    if devices or residency.device != main or not has_patcher:
        devices.add(main)
    watches = _WATCHES.setdefault(residency, {})
    listed = [loaded.model for loaded in management.current_loaded_models]
    for device in devices:
        if device not in watches:
            watches[device] = Watch(residency, device, device == main, has_patcher)
        if watches[device] not in listed:
            # load_models_gpu would first clear the card's working memory, for a model that needs none there.
            loaded = _Listing(watches[device])
            loaded.model_load()
            management.current_loaded_models.append(loaded)


def clear_other_cards(residency: Residency, compute: torch.device) -> None:
    """ComfyUI makes room only on the device that a model computes on."""
    for device in residency.cards() - {compute}:
        if (missing := residency.wanted_bytes(device, compute) - residency.bytes_on(device)) > 0:
            clear_card(residency, device, missing + LEDGER.reserve_bytes(device))


def clear_card(residency: Residency, device: torch.device, free_bytes: int) -> None:
    """Has ComfyUI unload other models until that much is free."""
    own = _WATCHES.get(residency, {}).values()
    keep = [
        loaded
        for loaded in management.current_loaded_models
        if loaded.model in own or residency in getattr(loaded.model, "residencies", ())
    ]
    management.free_memory(free_bytes, device, keep_loaded=keep)

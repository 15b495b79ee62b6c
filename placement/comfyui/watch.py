"""Letting ComfyUI reach a model from GPUs other than the one it computes on."""

import weakref
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ..devices.machine import CPU
from ..runtime.residency import Residency
from .memory import LEDGER


class Watch(ModelPatcher):
    """An empty model on ComfyUI's list for one GPU. Unloading it makes the real model give way there."""

    def __init__(self, residency: Residency, device: torch.device) -> None:
        super().__init__(_StagehandWeights(), device, CPU)
        self._residency = weakref.ref(residency)

    def loaded_size(self) -> int:
        residency = self._residency()
        return residency.bytes_on(self.load_device) if residency else 0

    model_size = loaded_size

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any
    ) -> int:
        residency = self._residency()
        return residency.give_way(self.load_device, memory_to_free) if residency else 0

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:
            self.partially_unload(CPU, float("inf"))
        return self.model


class _StagehandWeights(torch.nn.Module):
    """Gives a watch its name in ComfyUI's log."""


_WATCHES: weakref.WeakKeyDictionary[Residency, dict[torch.device, Watch]] = weakref.WeakKeyDictionary()


def watch_other_cards(residency: Residency) -> None:
    """The main card is always among them, because `/free` looks at no model that runs on the CPU."""
    watches = _WATCHES.setdefault(residency, {})
    listed = [loaded.model for loaded in management.current_loaded_models]
    for device in (residency.devices() | {management.get_torch_device()}) - {residency.device, CPU}:
        if device not in watches:
            watches[device] = Watch(residency, device)
        if watches[device] not in listed:
            # load_models_gpu would first clear the card's working memory, for a model that needs none there.
            loaded = management.LoadedModel(watches[device])
            loaded.model_load()
            management.current_loaded_models.append(loaded)


def clear_other_cards(residency: Residency, compute: torch.device) -> None:
    """ComfyUI makes room only on the device that a model computes on."""
    own = _WATCHES.get(residency, {}).values()
    keep = [loaded for loaded in management.current_loaded_models if loaded.model in own]
    for device in residency.devices() - {compute, CPU}:
        if (missing := residency.wanted_bytes(device, compute) - residency.bytes_on(device)) > 0:
            management.free_memory(
                missing + LEDGER.surroundings.reserve_bytes(device), device, keep_loaded=keep
            )

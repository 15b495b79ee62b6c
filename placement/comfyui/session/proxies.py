"""Letting ComfyUI evict a model from every card, though it lists a patcher under one device only."""

import weakref
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ...devices.machine import CPU
from ..memory import MORE_THAN_ANY_DEVICE
from .managed import ManagedResidency


class EvictionProxy(ModelPatcher):
    """An empty model on ComfyUI's list for one device, for as long as there is something to free there."""

    def __init__(self, residency: ManagedResidency, device: torch.device, is_main: bool) -> None:
        super().__init__(_StagehandWeights(), device, CPU)
        self._residency, self._is_main = weakref.ref(residency), is_main

    @property
    def is_idle(self) -> bool:
        residency = self._residency()
        if residency is None or residency.plan is not None:
            return residency is None
        devices = {self.load_device} | (residency.cards() if self._is_main else set())
        return not any(map(residency.bytes_on, devices)) and not (self._is_main and residency.is_pinned)

    def loaded_size(self) -> int:
        residency = self._represented()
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
        elif residency := self._represented():
            residency.give_way_to_comfyui(self.load_device, size_bytes)

    def _represented(self) -> ManagedResidency | None:
        """None while the model's own patcher answers for this device."""
        residency = self._residency()
        is_listed = residency and residency.has_patcher and residency.device == self.load_device
        return None if is_listed else residency


class _StagehandWeights(torch.nn.Module):
    """Gives a proxy its name in ComfyUI's log."""


class _ListedProxy(management.LoadedModel):
    """Only here is it known how much ComfyUI wants, which tells `/free` from making room."""

    def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
        size_bytes = float("inf") if memory_to_free is None else memory_to_free
        self.model.give_way(size_bytes)
        is_done = size_bytes > MORE_THAN_ANY_DEVICE or self.model.is_idle
        return is_done and bool(super().model_unload(None, *args, **kwargs))


def list_proxies(residency: ManagedResidency, main: torch.device) -> None:
    """Lists a proxy for each card on which ComfyUI could not otherwise reach the model."""
    devices = residency.cards() - ({residency.device} if residency.has_patcher else set())
    if devices or residency.device != main or not residency.has_patcher:
        devices.add(main)
    new = {each: EvictionProxy(residency, each, each == main) for each in devices - residency.proxies.keys()}
    residency.proxies = {**residency.proxies, **new}
    listed = [loaded.model for loaded in management.current_loaded_models]
    for proxy in (residency.proxies[device] for device in devices):
        if proxy not in listed:
            # load_models_gpu would first clear the card's working memory, for a model that needs none there.
            loaded = _ListedProxy(proxy)
            loaded.model_load()
            management.current_loaded_models.append(loaded)


def unlist_idle_proxies(residency: ManagedResidency) -> None:
    for loaded in list(management.current_loaded_models):
        if loaded.model in residency.proxies.values() and loaded.model.is_idle:
            management.current_loaded_models.remove(loaded)
            management.LoadedModel.model_unload(loaded)

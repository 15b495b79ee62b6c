"""The one account of what the pack's models hold, and who gives way to whom."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

import torch

from ..planning.stage_plan import Room

if TYPE_CHECKING:
    from .residency import Residency


class Machine(Protocol):
    """What the ledger needs from the program around it."""

    def free_bytes(self, device: torch.device) -> int: ...

    def reserve_bytes(self, device: torch.device) -> int: ...

    def return_memory(self) -> None:
        """Hand freed memory back to the operating system and the driver."""

    def cancelled(self) -> bool: ...

    def outside_forward(self) -> AbstractContextManager[object]:
        """Marks memory that is taken or freed during a forward pass without being part of it."""

    def allows_pinning(self) -> bool: ...


class Ledger:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        # Least recently used first. Weak, because a model's memory goes with its last user.
        self._models: weakref.WeakKeyDictionary[Residency, None] = weakref.WeakKeyDictionary()

    @property
    def models(self) -> list[Residency]:
        return list(self._models)

    def touch(self, model: Residency) -> None:
        self._models.pop(model, None)
        self._models[model] = None

    def bytes_on(self, device: torch.device) -> int:
        return sum(model.bytes_on(device) for model in self.models)

    def room(self, model: Residency, device: torch.device, working_bytes: int = 0) -> Room:
        own = model.bytes_on(device)
        others = [other for other in self.models if other is not model]
        resting = sum(other.bytes_on(device) for other in others if not other.running)
        running = sum(other.bytes_on(device) for other in others if other.running)
        capacity = self.machine.free_bytes(device) + own + resting
        budget = capacity - self.machine.reserve_bytes(device)
        if (limit := model.limit.on(device)) is not None:
            capacity, budget = min(capacity, limit - running), min(budget, limit - running)
        return Room(budget - working_bytes - resting, budget - working_bytes, capacity)

    def evict(self, device: torch.device, size_bytes: int, keep: Residency) -> None:
        """Free that much on the device from resting models, and no more."""
        for model in self.models:
            if size_bytes > 0 and model is not keep and not model.running and model.bytes_on(device):
                size_bytes -= model.give_way(device, size_bytes)

    def offload_all(self, keep: Residency | None = None, refill: bool = True) -> None:
        for model in self.models:
            if model is not keep:
                model.offload(refill=refill)

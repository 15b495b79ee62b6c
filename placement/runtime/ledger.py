"""The one account of what the pack's models hold, and who gives way to whom."""

from __future__ import annotations

import weakref
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import torch

from ..config import Limit
from ..devices.machine import CPU
from ..planning.budget import Room, room_of
from .meter import used_bytes
from .pinning import PinAccount

if TYPE_CHECKING:
    from .residency import Residency


class Surroundings(Protocol):
    """What the ledger needs from the program around it."""

    @property
    def ram(self) -> torch.device:
        """The CPU, or the card whose memory is the host's."""

    def free_bytes(self, device: torch.device) -> int: ...

    def reserve_bytes(self, device: torch.device) -> int: ...

    def return_memory(self) -> None:
        """Hand freed memory back to the operating system and the driver."""

    def cancelled(self) -> bool: ...

    def outside_forward(self) -> AbstractContextManager[object]:
        """Marks memory that is taken or freed during a forward pass without being part of it."""

    @property
    def pins(self) -> PinAccount: ...


class Ledger:
    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.limit = Limit()  # of the run that is under way, or else the last one
        self.reserves: Mapping[torch.device, int] = {}  # what that run leaves free on each device
        # Least recently used first. Weak, because a model's memory goes with its last user.
        self._models: weakref.WeakKeyDictionary[Residency, None] = weakref.WeakKeyDictionary()

    @property
    def models(self) -> list[Residency]:
        return list(self._models)

    def touch(self, model: Residency) -> None:
        self._models.pop(model, None)
        self._models[model] = None

    def pool(self, device: torch.device) -> set[torch.device]:
        """The devices that draw on the same memory as this one."""
        shared = {CPU, self.surroundings.ram}
        return shared if device in shared else {device}

    def limit_on(self, device: torch.device) -> int | None:
        is_ram = CPU in self.pool(device)
        return self.limit.on(self.surroundings.ram if is_ram else device, is_ram)

    def reserve_bytes(self, device: torch.device) -> int:
        return self.reserves[device] if device in self.reserves else self.surroundings.reserve_bytes(device)

    def beside_bytes(self, model: Residency, device: torch.device) -> int:
        """What the process holds there that is not this model's."""
        pool = self.pool(device)
        held = sum(other.bytes_on(each) for other in self.models if other is not model for each in pool)
        return max(held, sum(used_bytes(each) - model.bytes_on(each) for each in pool))

    def room(self, model: Residency, device: torch.device, coming_bytes: int = 0) -> Room:
        """`coming_bytes` are promised to others, who have not taken them yet."""
        pool = self.pool(device)
        own, resting, running = 0, 0, 0
        for other in self.models:
            size = sum(map(other.bytes_on, pool))
            if other is model:
                own = size
            elif other.running:
                running += size
            else:
                resting += size
        fixed = max(running, sum(map(used_bytes, pool)) - own - resting)
        device = CPU if CPU in pool else device
        attainable = self.surroundings.free_bytes(device) + own + resting
        reserve = self.reserve_bytes(device)
        room = room_of(attainable + fixed, reserve, self.limit_on(device), fixed + coming_bytes, resting)
        return replace(room, capacity_bytes=min(room.capacity_bytes - running, attainable))

    def evict(self, device: torch.device, size_bytes: int, keep: Residency) -> int:
        """Free that much on the device from resting models, and no more. Returns what was freed."""
        freed = 0
        for model in self.models:
            for each in self.pool(device):
                if freed < size_bytes and model is not keep and not model.running and model.bytes_on(each):
                    freed += model.give_way(each, size_bytes - freed)
        return freed

    def offload_all(self, keep: Container[Residency] = (), refill: bool = True) -> None:
        for model in self.models:
            if model not in keep:
                model.offload(refill=refill)

"""What a residency's layers add up to. Each stage asks many times, so answers last until a slot changes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..planning.footprints import LayerFootprint, WorkingMemory
from ..planning.idle_layers import left_unread, without_room_for
from ..planning.stage_plan import StagePlan, unbounded
from .layer import FileTiers, Layer

T = TypeVar("T")


class Inventory:
    """`compute` is the device that a pass is to run on, and `idle` names that pass's idle layers."""

    def __init__(
        self, layers: Sequence[Layer], tiers_for: Callable[[torch.device], Mapping[FileTiers, FileTiers]]
    ) -> None:
        """`tiers_for` says what each file's tiers become with a compute device."""
        self._layers, self._tiers_for = layers, tiers_for
        self._answers: dict[Hashable, Any] = {}
        for layer in layers:
            for slot in layer.all_slots:
                slot.on_change = self._answers.clear

    def forget(self) -> None:
        self._answers.clear()

    def bytes_on(self, device: torch.device) -> int:
        return self._answer(("bytes", device), lambda: sum(each.bytes_on(device) for each in self._layers))

    def copy_devices(self) -> list[set[torch.device]]:
        return self._answer("copy devices", lambda: [each.devices() for each in self._layers])

    def unsettled(self) -> set[Layer]:
        return self._answer("unsettled", lambda: {each for each in self._layers if not each.is_settled})

    def footprints(self, compute: torch.device, idle: frozenset[str]) -> list[LayerFootprint]:
        return self._answer(
            ("footprints", compute, idle),
            lambda: without_room_for(self._measured(compute), self.unread(compute, idle)),
        )

    def unbounded_plan(self, compute: torch.device, idle: frozenset[str]) -> StagePlan:
        layers = self.footprints(compute, idle)
        return self._answer(("plan", compute, idle), lambda: unbounded(layers, compute, WorkingMemory()))

    def unread(self, compute: torch.device, idle: frozenset[str]) -> frozenset[str]:
        """The idle layers that stay in their file. One that is held stays held, for the next pass."""

        def find() -> frozenset[str]:
            pairs = zip(self._measured(compute), self.copy_devices(), strict=True)
            return left_unread((layer for layer, devices in pairs if not devices), idle)

        return self._answer(("unread", compute, idle), find) if idle else idle

    def _measured(self, compute: torch.device) -> list[LayerFootprint]:
        def measure() -> list[LayerFootprint]:
            tiers = self._tiers_for(compute)
            return [layer.footprint(tiers[layer.file]) for layer in self._layers]

        return self._answer(("measured", compute), measure)

    def _answer(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._answers:
            self._answers[key] = make()
        answer: T = self._answers[key]
        return answer

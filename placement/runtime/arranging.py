"""Giving one residency's layers the copies that were decided on, in an order that wastes no room."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from ..devices.machine import CPU
from ..planning.layer_map import spread
from ..planning.stage_plan import StagePlan
from .compaction import compact
from .host_memory import unless_refused
from .inventory import Inventory
from .layer import Layer
from .ledger import Ledger
from .moving import Move, Mover
from .pinning import Pinner

CopyDevices = Sequence[Set[torch.device]]  # for each layer, the devices that are to have a copy


def tensors_in_ram(layers: Iterable[Layer]) -> Iterator[torch.Tensor]:
    for layer in layers:
        yield from layer.tensors_in_ram()


@dataclass(frozen=True)
class Arranger:
    layers: Sequence[Layer]
    inventory: Inventory
    compute: torch.device
    new_pinner: Callable[[], Pinner | None]  # each gives up at its first refusal
    ledger: Ledger[Any]

    def prepare(self, plan: StagePlan, copy_devices: CopyDevices, resting: Sequence[Layer]) -> None:
        """Moves, merges and page-locks for a stage. Other models' `resting` layers may lose their locks."""
        pairs = list(zip(self.layers, copy_devices, strict=True))
        first = (layer for layer, wanted in pairs if wanted and layer.name in plan.merged_first)
        if plan.loaded_last and not all(layer.is_merged for layer in first):
            # The large merges are made in the room of a few layers that come to the card afterwards.
            meanwhile = [
                (wanted | layer.devices()) - {self.compute} if layer.name in plan.loaded_last else wanted
                for layer, wanted in pairs
            ]
            self.move(meanwhile)
            self._prepare_streamed(copy_devices, resting)
        self.move(copy_devices)
        self._prepare_streamed(self.inventory.copy_devices(), resting)

    def move(self, copy_devices: CopyDevices, fill: bool = True) -> None:
        """A cancel stops the filling, and ComfyUI raises it when the first layer runs."""
        moves, backend = self._moves_to(copy_devices), self.ledger.backend
        # The gaps that layers leave are closed before others come to the compute device.
        first: list[Move] = []
        rest: list[Move] = []
        for move in moves:
            (first if move.left and self.compute not in move.wanted - move.now else rest).append(move)
        for group in filter(None, (first, rest)):
            try:
                Mover(self.compute, self.new_pinner(), lambda: not fill or backend.cancelled()).move(group)
            finally:
                if left := {device for move in group for device in move.left}:
                    self.return_memory(left)
        if any(slot.patch for move in moves if self.compute in move.wanted for slot in move.layer.all_slots):
            self._compact(self.compute)  # layers may have come to lie among the merges' temporaries

    def shed(self, device: torch.device, size_bytes: float, ram_left_bytes: int) -> None:
        """Takes layers off a device until that much is free. They go to RAM as far as they may."""
        is_pinnable = self.compute.type == "cuda"
        for index in reversed(spread(len(self.layers))):
            layer = self.layers[index]
            if size_bytes <= 0:
                break
            size_bytes -= layer.bytes_on(device)
            with unless_refused() as refused:
                for slot in layer.slots if layer.file.devices.may_wait_in_ram else ():
                    if slot.held_bytes <= ram_left_bytes and slot.download(device, is_pinnable):
                        ram_left_bytes -= slot.held_bytes
            if refused:
                ram_left_bytes = 0
                self.ledger.distrust_free_ram()
            layer.drop(device)

    def return_memory(self, devices: Iterable[torch.device]) -> None:
        """After layers have left those devices."""
        self.ledger.backend.return_memory()
        for device in devices:
            self._compact(device)

    def _moves_to(self, copy_devices: CopyDevices) -> list[Move]:
        unsettled = self.inventory.unsettled()
        rows = zip(self.layers, self.inventory.copy_devices(), copy_devices, strict=True)
        barred = {CPU} if self.ledger.is_ram_refused else set()
        return [
            Move(layer, now, wanted - (barred - now))
            for layer, now, wanted in rows
            if now != wanted or layer in unsettled
        ]

    def _compact(self, device: torch.device) -> None:
        compact((slot for layer in self.layers for slot in layer.all_slots), device)

    def _prepare_streamed(self, copy_devices: CopyDevices, resting: Sequence[Layer]) -> None:
        """Spares every step what can be done once for layers that wait away from the compute device."""
        pairs = list(zip(self.layers, copy_devices, strict=True))
        streamed = [layer for layer, devices in pairs if self.compute not in devices]
        if pinner := self.new_pinner():
            resident = (layer for layer, devices in pairs if self.compute in devices)
            others = chain(resting, resident, streamed if pinner.left_bytes(0) < 0 else ())
            pinner.pin_weights(tensors_in_ram(streamed), tensors_in_ram(others))
        for layer in streamed if self.compute != CPU else ():
            if not self.ledger.backend.cancelled():
                for slot in layer.slots:
                    slot.merge_into_copy()

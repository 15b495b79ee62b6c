"""One component's weights, moving between its tiers."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Collection, Container, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..config import Limit
from ..devices.machine import CPU
from ..errors import StagehandError
from ..planning import stage_plan
from ..planning.budget import Budget
from ..planning.footprints import LayerFootprint
from ..planning.layer_map import offload_devices
from ..planning.stage_plan import StagePlan
from ..weights.file import WeightFile
from .arranging import Arranger, tensors_in_ram
from .binder import Binder
from .host_memory import is_pinned, unless_refused
from .inventory import Inventory
from .layer import FileTiers, Layer
from .ledger import Ledger
from .order import LayerOrder
from .pinning import Pinner, unpin
from .slot import Merge, Patch, Slot
from .stream import Stream, open_stream

log = logging.getLogger(__name__)


class Residency:
    """A layer runs from wherever its weights are, so a plan decides speed and memory, never the result."""

    is_replica = False  # a second instance of a model, which keeps nothing in RAM

    def __init__(
        self,
        layers: list[Layer],
        files: Sequence[WeightFile],
        device: torch.device,
        limit: Limit,
        ledger: Ledger[Any],
    ) -> None:
        self._file_tiers = list(dict.fromkeys(layer.file for layer in layers))
        self.files = files
        self.limit = limit  # of its Loader
        self.device = self._configured_device = device  # where it computes, or last did
        self.plan: StagePlan | None = None  # None in the offload tier
        self.set_execution_device(device)
        self._unread: frozenset[str] = frozenset()  # the layers that its plan has no room for
        self.running = False
        self.moving_s = 0.0
        self.ledger = ledger
        self._take(layers)
        ledger.touch(self)

    def _take(self, layers: list[Layer]) -> None:
        self.layers = layers
        owner = weakref.proxy(self)  # no cycle, so that the memory goes when the model does
        self._inventory = Inventory(layers, lambda compute: owner._tiers(compute))
        self._compute_on(self.device)
        backend = self.ledger.backend
        self._binder = Binder(layers, lambda order: owner._open_stream(order), backend, lambda: owner.running)

    def set_layers(self, layers: list[Layer]) -> None:
        """For a model whose layers are shared out among several residencies."""
        if layers != self.layers:
            self._binder.close()
            self.moving_s += self._binder.stopwatch.seconds
            self.plan = None
            self._take(layers)

    @property
    def title(self) -> str:
        return " + ".join(dict.fromkeys(each.title for each in self._file_tiers))

    @property
    def idle_layers(self) -> frozenset[str]:
        """Those that the coming pass is known not to run, or only to look rows up in."""
        return frozenset()

    @property
    def waited_s(self) -> float:
        """How long compute has stood still for this model's weights, in all."""
        return self.moving_s + self._binder.stopwatch.seconds

    def count_waits(self) -> None:
        """Brings `waited_s` up to date during a pass. It waits for the card."""
        self._binder.stopwatch.collect()

    @property
    def stalled_s(self) -> float:
        return self._binder.stalled_s

    @property
    def is_pinned(self) -> bool:
        return any(map(is_pinned, tensors_in_ram(self.layers)))

    def set_execution_device(self, device: torch.device, cap_bytes: int | None = None) -> None:
        """Sets where it computes unless a node says otherwise, and the most RAM that it may take for that."""
        self.execution_device, self._cap_bytes = device, cap_bytes
        if self.plan is None and device != self.device:
            self._compute_on(device)

    def bytes_on(self, device: torch.device) -> int:
        return self._binder.buffer_bytes(device) + self._inventory.bytes_on(device)

    def copy_devices(self) -> list[set[torch.device]]:
        """For each layer, the devices that have a copy."""
        return self._inventory.copy_devices()

    def footprints(self, compute: torch.device) -> list[LayerFootprint]:
        return self._inventory.footprints(compute, self.idle_layers)

    def devices(self) -> set[torch.device]:
        """Every device that this model may come to hold weights on."""
        return self._devices_for(self.device)

    def wanted_bytes(self, device: torch.device, compute: torch.device) -> int:
        plan = self._inventory.unbounded_plan(compute, self.idle_layers)
        wanted = plan.needed_bytes.get(device, 0) - plan.allowance_bytes.get(device, 0)
        return min(wanted, self.ledger.limit_on(device) or wanted)

    def unbind(self) -> None:
        """Placeholders in every module, and no stream."""
        self._binder.unbind_all()

    def called(self, layer: Layer) -> AbstractContextManager[None]:
        """Binds a layer's weights as a call of its module would, with the same reading ahead."""
        return self._binder.called(layer)

    def hold(self, layer: Layer) -> None:
        """Has a layer keep its fetched and merged weights from its next call until `let_go`."""
        self._binder.hold(layer)

    def let_go(self, layer: Layer) -> None:
        self._binder.let_go(layer)

    def lock_pages(self, buffer: torch.Tensor) -> None:
        """Page-locks a buffer that is copied more often than weights are, so they make way for it."""
        if pinner := self._pinner():
            layers = (layer for model in self.ledger.models for layer in model.layers)
            pinner.pin_weights([buffer], tensors_in_ram(layers))

    def set_patches(self, patches: Mapping[Slot, Patch]) -> None:
        self.unbind()
        self._inventory.forget()  # the modules' flags, and tensors that other nodes put there, count too
        for layer in self.layers:
            for slot in layer.all_slots:
                slot.set_patch(patches.get(slot))

    def set_overlays(self, overlays: Mapping[Slot, Merge]) -> None:
        self._binder.forget_values()
        for layer in self.layers:
            for slot in layer.all_slots:
                slot.set_overlay(overlays.get(slot))
                if slot.overlay:
                    self._binder.unbind(layer)

    def budgets(
        self, device: torch.device, coming_bytes: int, beside: Collection[Any], cards: Iterable[torch.device]
    ) -> dict[torch.device, Budget]:
        """What it and the models `beside` it can have now, to compute on that device and use those cards.
        `coming_bytes` are about to come to that device."""
        for model in (self, *beside):
            model.unbind()
        devices = set(cards).union(*(model._devices_for(device) for model in (self, *beside)))
        budgets = {
            each: self.ledger.budget(self, each, coming_bytes * (each == device), beside) for each in devices
        }
        return {**budgets, CPU: budgets[CPU].capped(self._cap_bytes if device == CPU else None)}

    def onload(self, device: torch.device, plan: StagePlan, auxiliary_bytes: int = 0) -> None:
        """Makes room and moves the weights."""
        self.ledger.touch(self)
        self.plan = plan
        self._compute_on(device)
        self._binder.follow(plan)
        start = time.perf_counter()
        if plan.needs_evictions:
            # Cards first: what they evict may land in RAM.
            for each in sorted(plan.needed_bytes, key=lambda each: each == CPU):
                budget = self.ledger.budget(self, each, auxiliary_bytes if each == device else 0)
                self.ledger.evict(each, plan.needed_bytes[each] - budget.spare_bytes, keep=self)
        unread = self._unread = self._inventory.unread(device, self.idle_layers)
        pairs = zip(self.layers, plan.copy_devices, strict=True)
        copy_devices = [frozenset() if layer.name in unread else wanted for layer, wanted in pairs]
        resting = [model for model in self.ledger.models if model is not self and not model.running]
        with unless_refused() as refused:
            self._arranger.prepare(plan, copy_devices, [layer for model in resting for layer in model.layers])
        if refused:
            self.fall_back_to_files()
            self._arranger.move(copy_devices)
        self.moving_s += time.perf_counter() - start

    def begin_pass(self, long: bool) -> None:
        self.running = True
        if long and not torch.is_grad_enabled():
            self._binder.bind_resident()

    def end_pass(self) -> None:
        self.running = False
        self.unbind()
        for file in self.files:
            file.reader.start_over()

    def offload(self, refill: bool = True, avoid: Container[torch.device] = ()) -> None:
        """Goes to the offload tier, as far as that works: it is a wish, and must not cost a finished result.

        Without `refill` nothing is read or merged, so that an error ends at once. Nothing is put on `avoid`.
        """
        self.end_pass()
        if self.plan is None:
            return
        has_streamed, self.plan = self.plan.streamed_bytes > 0, None
        copy_devices, all_fit = offload_devices(
            self.footprints(self.device),
            self.copy_devices(),
            self.device,
            lambda each: self._unused_bytes(each) if refill and each not in avoid else None,
        )
        trouble = None if all_fit else "There is no room for all of it."
        refused: list[bool] = []
        try:
            with unless_refused() as refused:
                self._arranger.move(copy_devices, fill=refill)
        except (StagehandError, torch.cuda.OutOfMemoryError) as error:
            trouble = str(error)
        if trouble or refused:
            self._arranger.move(copy_devices, fill=False)
        if refused:
            self.fall_back_to_files()
        if has_streamed:  # its buffers
            self.ledger.backend.return_memory()
        if trouble:
            message = "Stagehand: part of %s waits on disk, not its offload_device. %s"
            log.warning(message, self.title, trouble)

    def fall_back_to_files(self) -> int:
        """Answers the host's refusal of memory, between two calls of the model. Returns what was freed."""
        self.unbind()
        wanted_bytes, before = self.ledger.distrust_free_ram(), self.bytes_on(CPU)
        evicted_bytes = self.ledger.evict(CPU, wanted_bytes, keep=self)
        self._shed(CPU, wanted_bytes - evicted_bytes)
        self.ledger.backend.return_memory()
        log.warning("Stagehand: the system refused memory for %s, so more weights wait on disk.", self.title)
        return evicted_bytes + before - self.bytes_on(CPU)

    def give_way(self, device: torch.device, size_bytes: float) -> int:
        """Frees at least that much on the device, if it holds as much. Returns what was freed."""
        before = self.bytes_on(device)
        self.unbind()
        if not self.running:
            self.offload(avoid={device})
        self._shed(device, size_bytes - (before - self.bytes_on(device)))
        self._arranger.return_memory({device})
        return before - self.bytes_on(device)

    def leave(self, devices: Set[torch.device]) -> None:
        """Gives way on all of these at once, so that none is filled from another."""
        if not self.running:
            self.offload(avoid=devices)
        for device in devices:
            self.give_way(device, float("inf"))

    def unpin(self) -> None:
        """Unlocks the pages of its copies in RAM."""
        unpin(tensors_in_ram(self.layers))

    def cards(self) -> set[torch.device]:
        """The cards that it may use, and those that it has left weights on."""
        return self.devices().union(*self.copy_devices()) - {CPU}

    def release(self) -> None:
        """Drops every copy, whatever the offload tier says."""
        self.end_pass()
        self.plan = None
        for file in self.files:
            file.forget()
        self._arranger.move([set()] * len(self.layers))
        self.ledger.backend.return_memory()

    def _compute_on(self, device: torch.device) -> None:
        self.device = device
        for layer in self.layers:
            for slot in layer.all_slots:
                slot.compute_on(device)

    @property
    def _arranger(self) -> Arranger:
        return Arranger(self.layers, self._inventory, self.device, self._pinner, self.ledger)

    def _shed(self, device: torch.device, size_bytes: float) -> None:
        ram_left = 0 if self.is_replica or CPU in self.ledger.pool(device) else self._unused_bytes(CPU)
        self._arranger.shed(device, size_bytes, ram_left)

    def _unused_bytes(self, device: torch.device) -> int:
        return self.ledger.budget(self, device).spare_bytes - self.bytes_on(device)

    def _devices_for(self, compute: torch.device) -> set[torch.device]:
        return stage_plan.devices_among((each.devices for each in self._tiers(compute).values()), compute)

    def _tiers(self, compute: torch.device) -> dict[FileTiers, FileTiers]:
        """When a node sends the model to another device, tiers on the old one go along."""
        tiers = {}
        for file in self._file_tiers:
            devices = file.devices.moved(self._configured_device, compute)
            tiers[file] = FileTiers(file.title, devices.without_ram() if self.is_replica else devices)
        return tiers

    def _pinner(self) -> Pinner | None:
        if self.device.type != "cuda":
            return None
        return Pinner(self.device, self.ledger.backend.pins, self.ledger.limit.pinned_bytes)

    def _open_stream(self, order: LayerOrder) -> Stream | None:
        layers = [layer for layer in self.layers if layer.name not in self._unread]
        return open_stream(layers, self.device, self.plan, self._pinner(), order)

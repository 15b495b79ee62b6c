"""One model's weights, moving between its stages."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence, Set

import torch

from ..config import Limit
from ..devices.machine import CPU
from ..errors import StagehandError
from ..planning import stage_plan
from ..planning.budget import STAGING_BYTES
from ..planning.footprints import LayerFootprint, Working
from ..planning.homes import offload_holders, spread
from ..planning.stage_plan import StagePlan
from ..weights.file import WeightFile
from .binder import Binder
from .host_memory import Pinner
from .layer import Layer
from .ledger import Ledger
from .order import LayerOrder
from .slot import Merge, Patch, Slot
from .stream import Stream, arena_bytes_for
from .transfer import CudaLink, HostLink

log = logging.getLogger(__name__)


class Residency:
    """A layer runs from wherever its weights are, so a plan decides speed and memory, never the result."""

    def __init__(
        self,
        layers: list[Layer],
        files: Sequence[WeightFile],
        device: torch.device,
        limit: Limit,
        ledger: Ledger,
    ) -> None:
        self.layers = layers
        self.files = files
        self.limit = limit  # of its Loader
        self.device = self._configured_device = device  # where it computes, or last did
        self.plan: StagePlan | None = None  # None in the offload stage
        self._compute_on(device)
        self.assign(device)
        self.running = False
        self._moving_s = 0.0
        self._ledger = ledger
        owner = weakref.proxy(self)  # no cycle, so that the memory goes when the model does
        self._binder = Binder(layers, lambda order: owner._open_stream(order), ledger.surroundings)
        ledger.touch(self)

    @property
    def title(self) -> str:
        return " + ".join(dict.fromkeys(layer.component.title for layer in self.layers))

    @property
    def waited_s(self) -> float:
        """How long compute has stood still for this model's weights, in all."""
        return self._moving_s + self._binder.waited_s

    def assign(self, device: torch.device, cap_bytes: int | None = None) -> None:
        """Sets where it computes unless a node says otherwise, and the most RAM that it may take for that."""
        self.home, self._cap_bytes = device, cap_bytes
        if self.plan is None and device != self.device:
            self._compute_on(device)

    def bytes_on(self, device: torch.device) -> int:
        return self._binder.buffer_bytes(device) + sum(layer.bytes_on(device) for layer in self.layers)

    def devices(self) -> set[torch.device]:
        """Every device that this model may come to hold weights on."""
        return stage_plan.devices_of(self._footprints(self.device), self.device)

    def wanted_bytes(self, device: torch.device, compute: torch.device) -> int:
        plan = stage_plan.unbounded(self._footprints(compute), compute, Working())
        wanted = plan.needed_bytes.get(device, 0) - plan.allowance_bytes.get(device, 0)
        return min(wanted, self._ledger.limit_on(device) or wanted)

    def unbind(self) -> None:
        """Placeholders in every module, and no stream."""
        self._binder.unbind_all()

    def set_patches(self, patches: Mapping[Slot, Patch]) -> None:
        self.unbind()
        for layer in self.layers:
            for slot in layer.all_slots:
                slot.set_patch(patches.get(slot))

    def set_overlays(self, overlays: Mapping[Slot, Merge]) -> None:
        for layer in self.layers:
            for slot in layer.all_slots:
                slot.overlay = overlays.get(slot)
                if slot.overlay:
                    self._binder.unbind(layer)

    def plan_stage(self, device: torch.device, ways: Iterable[Working], guest_bytes: int = 0) -> StagePlan:
        """For memory as it is now. `guest_bytes` of other models are about to come to the same device."""
        self.unbind()
        footprints = self._footprints(device)
        rooms = {
            each: self._ledger.room(self, each, guest_bytes if each == device else 0)
            for each in stage_plan.devices_of(footprints, device)
        }
        rooms[CPU] = rooms[CPU].capped(self._cap_bytes if device == CPU else None)
        unified = device == self._ledger.surroundings.ram != CPU
        return stage_plan.plan_stage(footprints, device, rooms, ways, unified)

    def onload(self, device: torch.device, plan: StagePlan, guest_bytes: int = 0) -> None:
        """Make room and move the weights."""
        self._ledger.touch(self)
        self.plan = plan
        self._compute_on(device)
        self._binder.follow(plan)
        start = time.perf_counter()
        # Cards first: what they evict may land in RAM.
        for each in sorted(plan.needed_bytes, key=lambda each: each == CPU):
            room = self._ledger.room(self, each, guest_bytes if each == device else 0)
            self._ledger.evict(each, plan.needed_bytes[each] - room.spare_bytes, keep=self)
        self._move(plan.holders)
        self._moving_s += time.perf_counter() - start

    def begin_run(self, long: bool) -> None:
        self.running = True
        if long and not torch.is_grad_enabled():
            self._binder.bind_resident()

    def end_run(self) -> None:
        self.running = False
        self.unbind()
        for file in self.files:
            file.end_run()

    def offload(self, refill: bool = True, avoid: Container[torch.device] = ()) -> None:
        """Go to the offload stage, as far as that works: it is a wish, and must not cost a finished result.

        Without `refill` nothing is read, so that an error ends at once. Nothing is put on `avoid`.
        """
        self.end_run()
        if self.plan is None:
            return
        self.plan = None
        holders, all_fit = offload_holders(
            self._footprints(self.device),
            [layer.devices() for layer in self.layers],
            self.device,
            lambda place: self._unused_bytes(place) if refill and place not in avoid else None,
        )
        trouble = None if all_fit else "There is no room for all of it."
        try:
            self._move(holders)
        except (StagehandError, torch.cuda.OutOfMemoryError) as error:
            trouble = str(error)
            self._move(holders, fill=False)
        if trouble:
            log.warning(
                "Stagehand: part of %s waits on disk, not its offload_device. %s", self.title, trouble
            )

    def give_way(self, device: torch.device, size_bytes: float) -> int:
        """Free at least that much on the device, if the model holds as much. Returns what was freed."""
        before = self.bytes_on(device)
        self.unbind()
        if not self.running:
            self.offload(avoid={device})
        excess = size_bytes - (before - self.bytes_on(device))
        ram_left = 0 if CPU in self._ledger.pool(device) else self._unused_bytes(CPU)
        for index in reversed(spread(len(self.layers))):
            layer = self.layers[index]
            if excess <= 0:
                break
            excess -= layer.bytes_on(device)
            if layer.component.places.may_wait_in_ram:
                for slot in layer.slots:
                    if device in slot.copies and CPU not in slot.copies and slot.held_bytes <= ram_left:
                        ram_left -= slot.held_bytes
                        slot.hold(CPU)
            layer.drop(device)
        self._ledger.surroundings.return_memory()
        return before - self.bytes_on(device)

    def leave(self, devices: Set[torch.device]) -> None:
        """Give way on all of these at once, so that none is filled from another."""
        if not self.running:
            self.offload(avoid=devices)
        for device in devices:
            self.give_way(device, float("inf"))

    def cards(self) -> set[torch.device]:
        """Those that it may use, and those that it has left weights on."""
        return self.devices().union(*(layer.devices() for layer in self.layers)) - {CPU}

    def release(self) -> None:
        """Hold nothing, whatever the offload stage says."""
        self.end_run()
        self.plan = None
        for file in self.files:
            file.forget()
        self._move([set()] * len(self.layers))

    def _compute_on(self, device: torch.device) -> None:
        self.device = device
        for layer in self.layers:
            for slot in layer.all_slots:
                slot.compute_on(device)

    def _move(self, holders: Sequence[Set[torch.device]], fill: bool = True) -> None:
        """A cancel stops the filling, and ComfyUI raises it when the first layer runs."""
        surroundings = self._ledger.surroundings
        pinner = self._pinner(for_staging=False)
        moves = [(layer, layer.devices(), wanted) for layer, wanted in zip(self.layers, holders, strict=True)]
        # Layers that leave a device go first, to make room for those that arrive.
        moves.sort(key=lambda move: (not move[1] - move[2], bool(move[2] - move[1])))
        try:
            for layer, now, wanted in moves:
                if fill and not surroundings.cancelled():
                    # The compute device comes last, so that it is filled from another copy, not the file.
                    for device in sorted(wanted, key=lambda device: device == self.device):
                        layer.hold(device, pinner)
                for device in now - wanted:
                    layer.drop(device)
        finally:
            surroundings.return_memory()

    def _unused_bytes(self, device: torch.device) -> int:
        return self._ledger.room(self, device).spare_bytes - self.bytes_on(device)

    def _footprints(self, compute: torch.device) -> list[LayerFootprint]:
        # When a node sends the model to another device, stages that shared the old one go along.
        components = {layer.component for layer in self.layers}
        places = {each: each.places.moved(self._configured_device, compute) for each in components}
        return [layer.footprint(places[layer.component]) for layer in self.layers]

    def _pinner(self, for_staging: bool) -> Pinner:
        pinned_bytes = self._ledger.limit.pinned_bytes
        limit = STAGING_BYTES if pinned_bytes is None else pinned_bytes
        if self.device.type != "cuda" or not self._ledger.surroundings.allows_pinning():
            limit = 0
        return Pinner(self.device, limit if for_staging else limit - STAGING_BYTES)

    def _open_stream(self, order: LayerOrder) -> Stream | None:
        cuda = self.device.type == "cuda"

        def is_missing(slot: Slot) -> bool:
            # Other makers' GPUs are only touched from the compute thread, so only file reads run ahead.
            return not slot.is_on(self.device) and (cuda or all(each.type == "cuda" for each in slot.copies))

        missing = {layer: list(filter(is_missing, layer.slots)) for layer in self.layers if layer.borrows}
        missing = {layer: slots for layer, slots in missing.items() if slots}
        sizes = [arena_bytes_for(slots) for slots in missing.values()]
        # A model that gave way after it was planned streams more than its plan says.
        planned = self.plan and self.plan.streamed_bytes
        size_bytes = min(
            sum(sizes), self.plan.arena_bytes if self.plan and planned else stage_plan.arena_size(sizes)
        )
        if not size_bytes:
            return None
        link = (
            CudaLink(size_bytes, self.device, self._pinner(for_staging=True))
            if cuda
            else HostLink(size_bytes)
        )
        return Stream(missing, link, order)

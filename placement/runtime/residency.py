"""One model's weights, moving between its stages."""

from __future__ import annotations

import dataclasses
import logging
import weakref
from collections.abc import Mapping, Sequence, Set

import torch

from ..config import Keyword, Limit
from ..devices.host import CPU
from ..errors import StagehandError
from ..planning import stage_plan
from ..planning.stage_plan import LayerFootprint, Places, StagePlan
from ..units import size_text
from ..weights.file import WeightFile
from .binder import Binder
from .host_memory import Pinner
from .layer import Layer
from .ledger import Ledger
from .order import LayerOrder
from .slot import Merge, Patch, Slot
from .stream import Stream, arena_bytes_for
from .transfer import STAGING_BYTES, CudaLink, HostLink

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
        self.limit = limit
        self.device = self._configured_device = device
        self.plan: StagePlan | None = None  # None in the offload stage
        self.running = False
        self._ledger = ledger
        owner = weakref.proxy(self)  # no cycle, so that the memory goes when the model does
        self._binder = Binder(layers, lambda order: owner._open_stream(order), ledger.machine)
        ledger.touch(self)

    @property
    def title(self) -> str:
        return " + ".join(dict.fromkeys(layer.component.title for layer in self.layers))

    def bytes_on(self, device: torch.device) -> int:
        stream = self._binder.stream
        buffers = stream.size_bytes if stream and stream.device == device else 0
        return buffers + sum(layer.bytes_on(device) for layer in self.layers)

    def devices(self) -> set[torch.device]:
        """Every device that this model may come to hold weights on."""
        return stage_plan.devices_of(self._footprints(self.device), self.device)

    def wanted_bytes(self, device: torch.device, compute: torch.device) -> int:
        wanted = stage_plan.wanted_bytes(self._footprints(compute), device, compute)
        return min(wanted, self.limit.on(device) or wanted)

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

    def onload(self, device: torch.device, working_bytes: int) -> None:
        """Plan the stage and move the weights. `working_bytes` stay free on the compute device."""
        self.unbind()
        self._ledger.touch(self)
        self.device = device
        for layer in self.layers:
            for slot in layer.all_slots:
                slot.compute_on(device)
        footprints = self._footprints(device)
        rooms = {
            each: self._ledger.room(self, each, working_bytes if each == device else 0)
            for each in stage_plan.devices_of(footprints, device)
        }
        plan = stage_plan.plan_stage(footprints, device, rooms)
        if plan != self.plan:
            log.info("Stagehand: %s computes on %s, with %s.", self.title, device, _summary(plan))
        self.plan = plan
        # Cards first: what they evict may land in RAM.
        for each in sorted(plan.needed_bytes, key=lambda each: each == CPU):
            spare = rooms[each].spare_bytes if each != CPU else self._ledger.room(self, CPU).spare_bytes
            self._ledger.evict(each, plan.needed_bytes[each] - spare, keep=self)
        self._move(plan.holders)

    def begin_run(self, long: bool) -> None:
        self.running = True
        if long and not torch.is_grad_enabled():
            self._binder.bind_resident()

    def end_run(self) -> None:
        self.running = False
        self.unbind()

    def offload(self, refill: bool = True, avoid: torch.device | None = None) -> None:
        """Go to the offload stage, as far as that works: it is a wish, and must not cost a finished result.

        Without `refill` nothing is read, so that an error ends at once. Nothing is put on `avoid`.
        """
        self.end_run()
        if self.plan is None:
            return
        self.plan = None
        unused: dict[torch.device, int] = {}
        holders: list[Set[torch.device]] = []
        for layer, footprint in zip(self.layers, self._footprints(self.device), strict=True):
            place, now = footprint.places.offload, layer.devices()
            if not isinstance(place, torch.device):
                holders.append(now if place is Keyword.AUTO else set())
            elif place in now or not refill or place == avoid:
                holders.append(now & {place})
            else:
                if place not in unused:
                    unused[place] = self._unused_bytes(place)
                unused[place] -= footprint.bytes_on(place, self.device)
                holders.append({place} if unused[place] >= 0 else set())
        trouble = "There is no room for all of it." if min(unused.values(), default=0) < 0 else None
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
            self.offload(avoid=device)
        excess = size_bytes - (before - self.bytes_on(device))
        ram_left = self._unused_bytes(CPU)
        for index in reversed(stage_plan.spread(len(self.layers))):
            layer = self.layers[index]
            if excess <= 0:
                break
            excess -= layer.bytes_on(device)
            places = layer.component.places
            if device != CPU and places.offload is not Keyword.DISK and places.onload is not Keyword.DISK:
                for slot in layer.slots:
                    if device in slot.copies and CPU not in slot.copies and slot.held_bytes <= ram_left:
                        ram_left -= slot.held_bytes
                        slot.hold(CPU)
            layer.drop(device)
        self._ledger.machine.return_memory()
        return before - self.bytes_on(device)

    def release(self) -> None:
        """Hold nothing, whatever the offload stage says."""
        self.end_run()
        self.plan = None
        self._move([set()] * len(self.layers))

    def _move(self, holders: Sequence[Set[torch.device]], fill: bool = True) -> None:
        """A cancel stops the filling, and ComfyUI raises it when the first layer runs."""
        machine = self._ledger.machine
        pinner = self._pinner(for_staging=False)
        moves = [(layer, layer.devices(), wanted) for layer, wanted in zip(self.layers, holders, strict=True)]
        # Layers that leave a device go first, to make room for those that arrive.
        moves.sort(key=lambda move: (not move[1] - move[2], bool(move[2] - move[1])))
        try:
            for layer, now, wanted in moves:
                if fill and not machine.cancelled():
                    # The compute device comes last, so that it is filled from another copy, not the file.
                    for device in sorted(wanted, key=lambda device: device == self.device):
                        layer.hold(device, pinner)
                for device in now - wanted:
                    layer.drop(device)
        finally:
            machine.return_memory()

    def _unused_bytes(self, device: torch.device) -> int:
        return self._ledger.room(self, device).spare_bytes - self.bytes_on(device)

    def _footprints(self, compute: torch.device) -> list[LayerFootprint]:
        def follow(places: Places) -> Places:
            # When a node sends the model to another device, stages that shared the old one go along.
            stages = dataclasses.astuple(places)
            return Places(*(compute if place == self._configured_device else place for place in stages))

        places = {
            component: follow(component.places) for component in {layer.component for layer in self.layers}
        }
        return [layer.footprint(places[layer.component]) for layer in self.layers]

    def _pinner(self, for_staging: bool) -> Pinner:
        limit = STAGING_BYTES if self.limit.pinned_bytes is None else self.limit.pinned_bytes
        if self.device.type != "cuda" or not self._ledger.machine.allows_pinning():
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
        size_bytes = min(sum(sizes), (self.plan and self.plan.arena_bytes) or stage_plan.arena_size(sizes))
        if not size_bytes:
            return None
        link = (
            CudaLink(size_bytes, self.device, self._pinner(for_staging=True))
            if cuda
            else HostLink(size_bytes)
        )
        return Stream(missing, link, order)


def _summary(plan: StagePlan) -> str:
    held = [
        f"{size_text(size)} {'in RAM' if device == CPU else f'on {device}'}"
        for device, size in plan.weight_bytes.items()
    ]
    return ", ".join([*held, f"{size_text(plan.disk_bytes)} streamed from disk"] if plan.disk_bytes else held)

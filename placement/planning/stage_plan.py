"""Which devices hold each layer of a model while its stage runs, and whether that fits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import takewhile

import torch

from ..config import Keyword
from ..devices.machine import CPU
from ..units import MIB
from .budget import STAGING_BYTES, Bound, Room, allowance
from .footprints import LayerFootprint, Moment, Working
from .homes import Homes, find_homes, offload_copy

_MIN_ARENA_BYTES = 64 * MIB
_PLENTY = Room(1 << 60, 1 << 60, 1 << 60, 1 << 60)


class Cause(Enum):
    ONLOAD = "onload"
    LAYER = "layer"
    RESULT = "result"
    WORKING = "working"


@dataclass(frozen=True)
class Shortfall:
    device: torch.device
    cause: Cause
    needed_bytes: int
    available_bytes: int
    certain: bool  # of a lower bound, not an estimate
    bound: Bound
    title: str = ""  # of the file that is the cause


@dataclass(frozen=True)
class StagePlan:
    working: Working
    holders: tuple[frozenset[torch.device], ...]  # for each layer; empty means only its file
    weight_bytes: Mapping[torch.device, int]
    working_bytes: Mapping[torch.device, int]  # tensors and streaming buffers
    allowance_bytes: Mapping[torch.device, int]
    needed_bytes: Mapping[torch.device, int]  # what others must make room for
    peak_bytes: Mapping[torch.device, int]  # with optional copies, and the move to offload
    arena_bytes: int
    cast_buffer_bytes: int
    streamed_bytes: int  # come to the compute device on every pass
    disk_bytes: int  # the part of those that comes from the file
    shortfalls: tuple[Shortfall, ...]

    @property
    def refusal(self) -> Shortfall | None:
        return next((each for each in self.shortfalls if each.certain), None)


def arena_size(sizes: Sequence[int]) -> int:
    """Room for the running layer and those behind it. A size that occurs once, such as an embedding
    table's, is not planned for: that layer gets memory of its own for its one call."""
    typical = max((size for size, count in Counter(sizes).items() if count > 1), default=0)
    return min(sum(sizes), max(_MIN_ARENA_BYTES, typical * 5 // 2))


def devices_of(layers: Sequence[LayerFootprint], compute: torch.device) -> set[torch.device]:
    places = {layer.places for layer in layers}
    named = {place for each in places for place in (each.offload, each.onload, each.preparing)}
    return {compute, CPU} | {place for place in named if isinstance(place, torch.device)}


def unbounded(layers: Sequence[LayerFootprint], compute: torch.device, working: Working) -> StagePlan:
    """The stage as it would be with room for everything."""
    return plan_stage(layers, compute, dict.fromkeys(devices_of(layers, compute), _PLENTY), [working])


def plan_stage(
    layers: Sequence[LayerFootprint],
    compute: torch.device,
    rooms: Mapping[torch.device, Room],
    ways: Iterable[Working],
    unified: bool = False,
) -> StagePlan:
    """The first way that fits, else the one that comes closest. With `unified`, RAM is the card's."""
    ram = compute if unified else CPU

    def excess_bytes(plan: StagePlan) -> int:
        # RAM that only holds the result is the same in every way.
        is_result = compute != ram and plan.working.host_bytes < plan.working.result_bytes * 1.25
        needed = (each for each in plan.needed_bytes.items() if not (is_result and each[0] == ram))
        return sum(max(0, size - rooms[device].fit_bytes) for device, size in needed)

    def faults(plan: StagePlan) -> tuple[bool, int]:
        return bool(plan.refusal), len(plan.shortfalls)

    plans = []
    for working in ways:
        plans.append(plan := _Attempt(layers, compute, ram, rooms, working).plan())
        if plan.refusal.cause is Cause.RESULT if plan.refusal else not excess_bytes(plan):
            return plan
    closest = min(plans, key=lambda plan: (faults(plan), excess_bytes(plan)))
    enough = excess_bytes(closest) + closest.needed_bytes[compute] // 20  # a worse way is not worth less
    return next(plan for plan in plans if faults(plan) == faults(closest) and excess_bytes(plan) <= enough)


@dataclass(frozen=True)
class _Attempt:
    layers: Sequence[LayerFootprint]
    compute: torch.device
    ram: torch.device
    rooms: Mapping[torch.device, Room]
    working: Working

    def plan(self) -> StagePlan:
        layers, compute = self.layers, self.compute
        homes, arena = self._place(stop_at_first_miss=False)
        weights = self._weights(homes)
        streamed = [layer for layer, home in zip(layers, homes, strict=True) if home != compute]
        arena = min(arena, sum(layer.held_bytes for layer in streamed if layer.borrows))
        # Reading ahead is the first thing to give up.
        device = self._arena_device
        if arena and weights[device] + self._busy(homes, arena)[device] > self.rooms[device].reach_bytes:
            left = self.rooms[device].reach_bytes - weights[device] - self._busy(homes, 0)[device]
            arena = max(0, min(arena, left))

        working, padding = self._beside_weights(homes, arena)
        busy = working + padding
        needed = weights + busy
        holders = []
        for layer, home in zip(layers, homes, strict=True):
            devices = set() if home is None else {home}
            wish = offload_copy(layer, self.ram)
            if wish not in (None, home, compute) and (
                weights[wish] + busy[wish] + layer.held_bytes <= self.rooms[wish].spare_bytes
            ):
                weights[wish] += layer.held_bytes
                devices.add(wish)
            holders.append(frozenset(devices))
        on_disk = sum(layer.held_bytes for layer, devices in zip(layers, holders, strict=True) if not devices)
        return StagePlan(
            self.working,
            tuple(holders),
            dict(+weights),
            dict(working),
            dict(padding),
            dict(needed),
            dict((weights + busy) | self._after_offload()),
            arena,
            self._cast_buffer_bytes,
            sum(layer.held_bytes for layer in streamed),
            on_disk,
            self._refusals() or self._overruns(needed),
        )

    @property
    def _arena_device(self) -> torch.device:
        """GPUs without CUDA have only file reads ahead of time."""
        return self.compute if self.compute.type == "cuda" else self.ram

    @cached_property
    def _cast_buffer_bytes(self) -> int:
        """A GPU's allocator reuses memory by itself."""
        running = self.working.layers
        if self.compute != CPU or not self.working.reads_ahead:
            return 0
        users = (
            layer for layer in self.layers if layer.borrows and (running is None or layer.name in running)
        )
        return max((layer.cast_bytes + layer.wide_bytes for layer in users), default=0)

    def _place(self, stop_at_first_miss: bool) -> tuple[Homes, int]:
        def beside(busy: Counter[torch.device]) -> Homes:
            left = {device: room.budget_bytes - busy[device] for device, room in self.rooms.items()}
            return find_homes(self.layers, self.compute, self.ram, left, stop_at_first_miss)

        resident: Homes = [self.compute] * len(self.layers)
        if beside(self._busy(resident, 0)) == resident:
            return resident, 0
        arena = arena_size([layer.held_bytes for layer in self.layers if not layer.fixture])
        arena *= self.working.reads_ahead
        return beside(self._busy([None] * len(self.layers), arena)), arena

    def _weights(self, homes: Homes) -> Counter[torch.device]:
        weights: Counter[torch.device] = Counter()
        for layer, home in zip(self.layers, homes, strict=True):
            if home is not None:
                weights[home] += layer.bytes_on(home, self.compute)
        return weights

    def _busy(self, homes: Homes, arena: int) -> Counter[torch.device]:
        working, padding = self._beside_weights(homes, arena)
        return working + padding

    def _beside_weights(
        self, homes: Homes, arena: int
    ) -> tuple[Counter[torch.device], Counter[torch.device]]:
        """Working memory and its allowance, by device."""
        working, compute = self.working, self.compute
        peak, spare = self._peak(homes, arena), allowance(compute)
        padded = int(peak.padded_bytes * (1 + spare.share)) + spare.fixed_bytes
        padded += min(spare.gap_bytes, working.peak.tensor_bytes)
        sizes, padding = Counter({compute: peak.tensor_bytes}), Counter({compute: padded - peak.tensor_bytes})
        if compute == self.ram:
            sizes[compute] += working.filling_bytes
            sizes[compute] = max(sizes[compute], working.host_bytes)
        else:
            sizes[self.ram] += working.host_bytes
        sizes[self._arena_device] += arena
        if arena and compute.type == "cuda":
            sizes[self.ram] += STAGING_BYTES
        return sizes, padding

    def _peak(self, homes: Homes, arena: int) -> Moment:
        """Activations, with the passing copies of the layer that runs at that moment."""
        working, compute = self.working, self.compute
        lent, buffer = arena if self._arena_device == compute else 0, self._cast_buffer_bytes
        tensors, padded = working.peak.tensor_bytes, working.peak.padded_bytes
        borrowers = {layer.name for layer in self.layers if layer.borrows}
        # Buffers are made when a layer first needs them, which is after a text encoder's embedding table.
        early = (
            set(takewhile(lambda name: name not in borrowers, working.layers or ())) if working.once else ()
        )
        for layer, home in zip(self.layers, homes, strict=True):
            moment = working.peak if working.layers is None else working.layers.get(layer.name)
            copies = layer.unpack_bytes + layer.merge_bytes - (lent + buffer if layer.name in early else 0)
            copies += 0 if buffer and layer.borrows else layer.cast_bytes
            if home == compute and layer.merge_bytes and layer.merges_once:
                moment = Moment()  # merged once, before anything runs
            elif home != compute and not layer.by_rows and not (layer.borrows and layer.held_bytes <= lent):
                copies += layer.held_bytes
            if moment and copies:
                tensors = max(tensors, moment.tensor_bytes + copies)
                padded = max(padded, moment.padded_bytes + copies)
        return Moment(tensors + buffer, padded + buffer)

    def _after_offload(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for layer in self.layers:
            if isinstance(place := layer.places.offload, torch.device):
                sizes[place] += layer.bytes_on(place, self.compute)
        sizes[self.ram] += self.working.result_bytes
        return Counter({device: min(size, self.rooms[device].spare_bytes) for device, size in sizes.items()})

    def _refusals(self) -> tuple[Shortfall, ...]:
        """Lower bounds, each of which only falls as any device grows."""
        compute, working = self.compute, self.working
        required: Counter[torch.device] = Counter()
        titles: dict[torch.device, str] = {}
        largest, largest_title = 0, ""
        has_demands = any(layer.places.onload not in (Keyword.AUTO, Keyword.DISK) for layer in self.layers)
        homes = self._place(stop_at_first_miss=True)[0] if has_demands else [None] * len(self.layers)
        for layer, home in zip(self.layers, homes, strict=True):
            if layer.fixture:
                required[compute] += layer.resident_bytes
            elif home is not None and home == layer.places.onload:
                required[home] += layer.bytes_on(home, compute)
                titles.setdefault(home, layer.title)
            runs = working.layers is None or layer.name in working.layers
            if runs and not (layer.fixture or layer.by_rows) and not home == layer.places.onload == compute:
                largest, largest_title = max((largest, largest_title), (layer.held_bytes, layer.title))

        refusals = []
        for device, room in sorted(self.rooms.items(), key=lambda item: str(item[0])):
            bounds = [(Cause.ONLOAD, 0, titles[device])] if device in titles else []
            if device == compute:
                bounds.append((Cause.LAYER, largest, largest_title))
            if device == self.ram:
                bounds.append((Cause.RESULT, working.result_bytes, ""))
            if device == compute:
                bounds.append((Cause.WORKING, working.least_bytes, titles.get(device, "")))
            for cause, beside, title in bounds:
                least, capacity = required[device] + beside, max(room.capacity_bytes, 0)
                if least > capacity:
                    refusals.append(Shortfall(device, cause, least, capacity, True, room.bound, title))
                    break
        return tuple(refusals)

    def _overruns(self, needed: Mapping[torch.device, int]) -> tuple[Shortfall, ...]:
        overruns = []
        for device, size in sorted(needed.items(), key=lambda item: str(item[0])):
            if size > (room := self.rooms[device]).reach_bytes:
                is_result = device == self.ram and 2 * self.working.host_bytes >= size
                cause = (
                    Cause.RESULT if is_result else Cause.WORKING if device == self.compute else Cause.ONLOAD
                )
                overruns.append(Shortfall(device, cause, size, max(room.reach_bytes, 0), False, room.bound))
        return tuple(overruns)

"""Which devices hold each layer of a model while its stage runs, and whether that fits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import torch

from ..config import Keyword
from ..devices.machine import CPU
from .budget import STAGING_BYTES, Bound, Room, allowance
from .cost import Traffic
from .footprints import LayerFootprint, Places, Working
from .homes import Homes, find_homes, offload_copy, spread
from .peak import outsized_merges, peak_of
from .streaming import Streaming, fastest, least_arena_bytes, traffic_of
from .visits import MAX_OPEN_VISITS, Visit, operations_of, visits_of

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
    traffic: Traffic
    cast_buffer_bytes: int
    open_visits: int  # how many layers may keep their values between calls
    merged_first: frozenset[str]  # layers whose patches are merged before the compute device is filled
    first_merges_bytes: int  # what that takes there
    streamed_bytes: int  # come to the compute device on every pass
    disk_bytes: int  # the part of those that comes from the file
    needs_evictions: bool
    shortfalls: tuple[Shortfall, ...]

    @property
    def arena_bytes(self) -> int:
        return self.traffic.arena_bytes

    @property
    def refusal(self) -> Shortfall | None:
        return next((each for each in self.shortfalls if each.certain), None)


def devices_of(layers: Sequence[LayerFootprint], compute: torch.device) -> set[torch.device]:
    return devices_among({id(layer.places): layer.places for layer in layers}.values(), compute)


def devices_among(places: Iterable[Places], compute: torch.device) -> set[torch.device]:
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

    def tuned(plan: StagePlan) -> StagePlan:
        """Speed has no say in the way, so only the chosen one is worth the search."""
        if compute.type != "cuda" or plan.refusal or not plan.arena_bytes:
            return plan
        attempt = _Attempt(layers, compute, ram, rooms, plan.working)
        return attempt.plan(attempt.fastest_streaming())

    plans = []
    for working in ways:
        plans.append(plan := _Attempt(layers, compute, ram, rooms, working).plan())
        if plan.refusal.cause is Cause.RESULT if plan.refusal else not excess_bytes(plan):
            return tuned(plan)
    closest = min(plans, key=lambda plan: (faults(plan), excess_bytes(plan)))
    enough = excess_bytes(closest) + closest.needed_bytes[compute] // 20  # a worse way is not worth less
    near = (plan for plan in plans if faults(plan) == faults(closest) and excess_bytes(plan) <= enough)
    return tuned(next(near))


@dataclass(frozen=True)
class _Attempt:
    layers: Sequence[LayerFootprint]
    compute: torch.device
    ram: torch.device
    rooms: Mapping[torch.device, Room]
    working: Working

    def plan(self, streaming: Streaming | None = None) -> StagePlan:
        layers, compute = self.layers, self.compute
        homes, arena = self._place(streaming or self._least_streaming)
        weights = self._weights(homes)
        streamed = [layer for layer, home in zip(layers, homes, strict=True) if home != compute]
        arena = min(arena, self._borrowed_bytes(homes))
        # Reading ahead is the first thing to give up.
        device = self._arena_device
        if arena and weights[device] + self._busy(homes, arena)[device] > self.rooms[device].reach_bytes:
            left = self.rooms[device].reach_bytes - weights[device] - self._busy(homes, 0)[device]
            arena = max(0, min(arena, left))

        working, padding = self._beside_weights(homes, arena)
        working[compute] = max(working[compute], self._first_merges_bytes - weights[compute])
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
            traffic_of(layers, self.working, self._visits, homes, compute, arena),
            self._cast_buffer_bytes,
            MAX_OPEN_VISITS if self._keeps_values(homes, arena) else 1,
            self._merged_first,
            self._first_merges_bytes,
            sum(layer.held_bytes for layer in streamed),
            on_disk,
            any(size > self.rooms[device].spare_bytes for device, size in needed.items()),
            self._refusals() or self._overruns(needed),
        )

    def fastest_streaming(self) -> Streaming:
        least = self._least_streaming
        if not operations_of(self.working.calls):
            return least

        def needed(streaming: Streaming) -> tuple[Homes, Counter[torch.device]]:
            homes, arena = self._place(streaming)
            return homes, self._weights(homes) + self._busy(homes, arena)

        def homes_with(streaming: Streaming) -> Homes | None:
            homes, sizes = needed(streaming)
            fits = (size <= max(self.rooms[at].budget_bytes, at_least[at]) for at, size in sizes.items())
            return homes if all(fits) else None

        _, at_least = needed(least)
        return fastest(self.layers, self.working, self._visits, self.compute, least, homes_with)

    @cached_property
    def _least_streaming(self) -> Streaming:
        sizes = [layer.held_bytes for layer in self.layers if not layer.fixture]
        return Streaming(least_arena_bytes(sizes), spread(len(self.layers)))

    @cached_property
    def _merged_first(self) -> frozenset[str]:
        return frozenset() if self.compute == CPU else outsized_merges(self.layers)

    @cached_property
    def _first_merges_bytes(self) -> int:
        first = [layer for layer in self.layers if layer.name in self._merged_first]
        return sum(layer.held_bytes for layer in first) + max(
            (layer.merge_bytes for layer in first), default=0
        )

    @cached_property
    def _visits(self) -> list[Visit]:
        return visits_of(self.working.calls, {layer.name for layer in self.layers if layer.borrows})

    @property
    def _arena_device(self) -> torch.device:
        """GPUs without CUDA have only file reads ahead of time."""
        return self.compute if self.compute.type == "cuda" else self.ram

    @cached_property
    def _cast_buffer_bytes(self) -> int:
        """A GPU's allocator reuses memory by itself."""
        running = self.working.layers
        if self.compute != CPU:
            return 0
        users = (
            layer for layer in self.layers if layer.borrows and (running is None or layer.name in running)
        )
        return max((layer.cast_bytes + layer.wide_bytes for layer in users), default=0)

    def _place(self, streaming: Streaming, stop_at_first_miss: bool = False) -> tuple[Homes, int]:
        """The homes, and the arena that they need."""
        if self._is_all_resident:
            return [self.compute] * len(self.layers), 0

        def beside_layers_from(home: torch.device | None) -> Homes:
            busy = self._busy([home] * len(self.layers), streaming.arena_bytes)
            return self._homes_beside(busy, streaming.order, stop_at_first_miss)

        # Layers that wait merged need no room for merging during the pass. Those in their file do.
        if (
            not stop_at_first_miss
            and self.compute != self.ram
            and any(each.waits_merged for each in self.layers)
        ):
            homes = beside_layers_from(self.ram)
            if all(home or not layer.merge_bytes for layer, home in zip(self.layers, homes, strict=True)):
                return homes, streaming.arena_bytes
        return beside_layers_from(None), streaming.arena_bytes

    @cached_property
    def _is_all_resident(self) -> bool:
        resident: Homes = [self.compute] * len(self.layers)
        return self._homes_beside(self._busy(resident, 0), range(len(self.layers)), False) == resident

    def _homes_beside(
        self, busy: Counter[torch.device], order: Sequence[int], stop_at_first_miss: bool
    ) -> Homes:
        left = {device: room.budget_bytes - busy[device] for device, room in self.rooms.items()}
        return find_homes(self.layers, self.compute, self.ram, left, order, stop_at_first_miss)

    def _keeps_values(self, homes: Homes, arena: int) -> bool:
        """Whether layers that take turns keep theirs, which is given up along with reading ahead."""
        return arena >= self._least_streaming.arena_bytes or arena >= self._borrowed_bytes(homes)

    def _borrowed_bytes(self, homes: Homes) -> int:
        pairs = zip(self.layers, homes, strict=True)
        return sum(layer.held_bytes for layer, home in pairs if layer.borrows and home != self.compute)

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
        lent, spare = arena if self._arena_device == compute else 0, allowance(compute)
        visits = self._visits if self._keeps_values(homes, arena) else ()
        peak = peak_of(
            self.layers,
            homes,
            compute,
            working,
            visits,
            self._merged_first,
            lent,
            self._cast_buffer_bytes,
        )
        padded = int(peak.padded_bytes * (1 + spare.share)) + spare.fixed_bytes
        padded += min(spare.gap_bytes, working.peak.tensor_bytes)
        sizes, padding = Counter({compute: peak.tensor_bytes}), Counter({compute: padded - peak.tensor_bytes})
        if compute == self.ram:
            sizes[compute] += working.filling_bytes
            sizes[compute] = max(sizes[compute], working.host_bytes)
        else:
            sizes[self.ram] += working.host_bytes
        sizes[self._arena_device] += arena
        if self.layers and compute.type == "cuda":
            sizes[self.ram] += STAGING_BYTES
        return sizes, padding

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
        homes: Homes = [None] * len(self.layers)
        if has_demands:
            homes, _ = self._place(self._least_streaming, stop_at_first_miss=True)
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

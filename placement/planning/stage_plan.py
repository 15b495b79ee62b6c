"""Which devices hold each layer of a model while its stage runs, and whether that fits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import torch

from ..config import Keyword
from ..devices.machine import CPU
from ..transfer_sizes import STAGING_BYTES
from .budget import Bound, Budget, allowance
from .cost import Rates, Traffic
from .footprints import LayerFootprint, TierDevices, WorkingMemory
from .layer_map import LayerDevices, map_layers, offload_copy, spread
from .merges import further_merges, outsized_merges, room_for_merges
from .peak import peak_of
from .streaming import Streaming, fastest, held_arena_bytes, least_arena_bytes, traffic_of
from .visits import MAX_OPEN_VISITS, Visit, operations_of, visits_of

_PLENTY = Budget(1 << 60, 1 << 60, 1 << 60, 1 << 60)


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
    working: WorkingMemory
    copy_devices: tuple[frozenset[torch.device], ...]  # for each layer; empty means only its file
    weight_bytes: Mapping[torch.device, int]
    working_bytes: Mapping[torch.device, int]  # tensors and streaming buffers
    allowance_bytes: Mapping[torch.device, int]
    needed_bytes: Mapping[torch.device, int]  # what others must make room for
    peak_bytes: Mapping[torch.device, int]  # with optional copies, and the move to offload
    traffic: Traffic
    cast_buffer_bytes: int
    open_visits: int  # how many layers may keep their values between calls
    merged_first: frozenset[str]  # layers whose patches are merged before the compute device is filled
    loaded_last: frozenset[str]  # resident layers in whose room that is done
    streamed_bytes: int  # come to the compute device on every pass
    disk_bytes: int  # the part of those that comes from the file
    prepared_bytes: int  # are cast, unpacked or merged on every pass
    needs_evictions: bool
    shortfalls: tuple[Shortfall, ...]

    @property
    def arena_bytes(self) -> int:
        return self.traffic.arena_bytes

    @property
    def refusal(self) -> Shortfall | None:
        return next((each for each in self.shortfalls if each.certain), None)


def devices_of(layers: Sequence[LayerFootprint], compute: torch.device) -> set[torch.device]:
    return devices_among({id(layer.tiers): layer.tiers for layer in layers}.values(), compute)


def devices_among(tiers: Iterable[TierDevices], compute: torch.device) -> set[torch.device]:
    named = {
        device for each in tiers for device in (each.offload, each.onload, each.preparing, *each.lenders)
    }
    return {compute, CPU} | {device for device in named if isinstance(device, torch.device)}


def unbounded(layers: Sequence[LayerFootprint], compute: torch.device, working: WorkingMemory) -> StagePlan:
    """The stage as it would be with room for everything."""
    return plan_stage(layers, compute, dict.fromkeys(devices_of(layers, compute), _PLENTY), [working])


def plan_stage(
    layers: Sequence[LayerFootprint],
    compute: torch.device,
    budgets: Mapping[torch.device, Budget],
    ways: Iterable[WorkingMemory],
    unified: bool = False,
    rates: Rates | None = None,
) -> StagePlan:
    """The first way that fits, else the one that comes closest. With `unified`, RAM is the card's."""
    ram = compute if unified else CPU
    outsized = frozenset() if compute == CPU else outsized_merges(layers)

    def excess_bytes(plan: StagePlan) -> int:
        # RAM that only holds the result is the same in every way.
        is_result = compute != ram and plan.working.host_bytes < plan.working.result_bytes * 1.25
        needed = (each for each in plan.needed_bytes.items() if not (is_result and each[0] == ram))
        return sum(max(0, size - budgets[device].fit_bytes) for device, size in needed)

    def faults(plan: StagePlan) -> tuple[bool, int]:
        return bool(plan.refusal), len(plan.shortfalls)

    def tuned(plan: StagePlan) -> StagePlan:
        """Speed has no say in the way, so only the chosen one is worth the search."""
        if compute.type != "cuda" or plan.refusal or not plan.arena_bytes:
            return plan
        attempt = _Attempt(layers, compute, ram, budgets, plan.working, outsized).merging_more_first()
        return attempt.plan(attempt.fastest_streaming(rates))

    attempts: list[_Attempt] = []
    for working in ways:
        attempts.append(_Attempt(layers, compute, ram, budgets, working, outsized))
        if attempts[1:] and working.peak.tensor_bytes > budgets[compute].fit_bytes:
            continue
        plan = attempts[-1].least_plan
        if plan.refusal.cause is Cause.RESULT if plan.refusal else not excess_bytes(plan):
            return tuned(plan)
    plans = [each.least_plan for each in attempts]
    closest = min(plans, key=lambda plan: (faults(plan), excess_bytes(plan)))
    enough = excess_bytes(closest) + closest.needed_bytes[compute] // 20  # a worse way is not worth less
    near = (plan for plan in plans if faults(plan) == faults(closest) and excess_bytes(plan) <= enough)
    best = tuned(next(near))
    last = plans[-1].working
    return replace(best, working=replace(best.working, obstacle=last.obstacle, is_late=last.is_late))


@dataclass(frozen=True)
class _Attempt:
    layers: Sequence[LayerFootprint]
    compute: torch.device
    ram: torch.device
    budgets: Mapping[torch.device, Budget]
    working: WorkingMemory
    merged_first: frozenset[str]

    @cached_property
    def least_plan(self) -> StagePlan:
        return self.plan(self._least_streaming)

    def plan(self, streaming: Streaming) -> StagePlan:
        layers, compute = self.layers, self.compute
        device_map, arena = self._map_layers(streaming)
        weights = self._weights(device_map)
        streamed = [layer for layer, device in zip(layers, device_map, strict=True) if device != compute]
        arena = min(arena, self._borrowed_bytes(device_map))
        # Reading ahead is the first thing to give up, unless a sliced pass needs the room anyway.
        lender = self._arena_device
        left = self.budgets[lender].most_bytes - weights[lender]
        if arena and not self._held_arena_bytes and self._busy(device_map, arena)[lender] > left:
            arena = max(0, min(arena, left - self._busy(device_map, 0)[lender]))

        working, padding = self._beside_weights(device_map, arena)
        loaded_last, missing_bytes = self._room_for_merges(device_map, working[compute])
        working[compute] += missing_bytes
        busy = working + padding
        needed = weights + busy
        copy_devices = []
        for layer, device in zip(layers, device_map, strict=True):
            devices = set() if device is None else {device}
            wish = offload_copy(layer, self.ram)
            if wish not in (None, device, compute) and (
                weights[wish] + busy[wish] + layer.held_bytes <= self.budgets[wish].spare_bytes
            ):
                weights[wish] += layer.held_bytes
                devices.add(wish)
            copy_devices.append(frozenset(devices))
        pairs = zip(layers, copy_devices, strict=True)
        on_disk = sum(layer.held_bytes for layer, devices in pairs if not devices)
        return StagePlan(
            self.working,
            tuple(copy_devices),
            dict(+weights),
            dict(working),
            dict(padding),
            dict(needed),
            dict((weights + busy) | self._after_offload()),
            traffic_of(layers, self.working, self._visits, device_map, compute, arena),
            self._cast_buffer_bytes,
            MAX_OPEN_VISITS if self._keeps_values(device_map, arena) else 1,
            self.merged_first,
            loaded_last,
            sum(layer.held_bytes for layer in streamed),
            on_disk,
            self._prepared_bytes(device_map),
            any(size > self.budgets[device].spare_bytes for device, size in needed.items()),
            self._refusals() or self._overruns(needed),
        )

    def fastest_streaming(self, rates: Rates | None) -> Streaming:
        least = self._least_streaming
        if not operations_of(self.working.calls):
            return least

        def device_map_for(streaming: Streaming) -> LayerDevices | None:
            device_map, sizes = self._needed(streaming)
            return device_map if self._are_within(sizes, at_least) else None

        _, at_least = self._needed(least)
        return fastest(self.layers, self.working, self._visits, self.compute, least, device_map_for, rates)

    def merging_more_first(self) -> "_Attempt":
        """Adds the next largest merges to the first, while that leaves more room for resident layers."""
        best, least = self, self._least_streaming
        in_ram: LayerDevices = [self.ram] * len(self.layers)
        for names in further_merges(self.layers, self.merged_first):
            other = replace(best, merged_first=best.merged_first | names)
            old, new = (each._busy(in_ram, least.arena_bytes)[self.compute] for each in (best, other))
            if new >= old or not self._are_within(other._needed(least)[1], best._needed(least)[1]):
                break
            best = other
        return best

    def _needed(self, streaming: Streaming) -> tuple[LayerDevices, Counter[torch.device]]:
        device_map, arena = self._map_layers(streaming)
        working, padding = self._beside_weights(device_map, arena)
        working[self.compute] += self._room_for_merges(device_map, working[self.compute])[1]
        return device_map, self._weights(device_map) + working + padding

    def _are_within(self, sizes: Counter[torch.device], at_least: Counter[torch.device]) -> bool:
        return all(size <= max(self.budgets[at].allowed_bytes, at_least[at]) for at, size in sizes.items())

    def _room_for_merges(self, device_map: LayerDevices, working_bytes: int) -> tuple[frozenset[str], int]:
        return room_for_merges(self.layers, device_map, self.compute, self.merged_first, working_bytes)

    @cached_property
    def _least_streaming(self) -> Streaming:
        sizes = [layer.held_bytes for layer in self.layers if not layer.fixture]
        return Streaming(max(least_arena_bytes(sizes), self._held_arena_bytes), spread(len(self.layers)))

    @cached_property
    def _held_arena_bytes(self) -> int:
        return held_arena_bytes(self.layers, self._visits)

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
        users = (each for each in self.layers if each.borrows and (running is None or each.name in running))
        return max((layer.cast_bytes + layer.wide_bytes for layer in users), default=0)

    def _map_layers(self, streaming: Streaming, stop_at_first_miss: bool = False) -> tuple[LayerDevices, int]:
        """The device of each layer, and the arena that this needs."""
        if self._is_all_resident:
            return [self.compute] * len(self.layers), 0

        def beside_layers_from(device: torch.device | None) -> LayerDevices:
            busy = self._busy([device] * len(self.layers), streaming.arena_bytes)
            return self._map_beside(busy, streaming.order, stop_at_first_miss)

        # Layers that wait merged need no room for merging during the pass. Those in their file do.
        may_wait_merged = self.compute != self.ram and any(each.waits_merged for each in self.layers)
        if may_wait_merged and not stop_at_first_miss:
            device_map = beside_layers_from(self.ram)
            pairs = zip(self.layers, device_map, strict=True)
            if all(device or not layer.merge_bytes for layer, device in pairs):
                return device_map, streaming.arena_bytes
        return beside_layers_from(None), streaming.arena_bytes

    @cached_property
    def _is_all_resident(self) -> bool:
        resident: LayerDevices = [self.compute] * len(self.layers)
        return self._map_beside(self._busy(resident, 0), range(len(self.layers)), False) == resident

    def _map_beside(
        self, busy: Counter[torch.device], order: Sequence[int], stop_at_first_miss: bool
    ) -> LayerDevices:
        left = {device: budget.allowed_bytes - busy[device] for device, budget in self.budgets.items()}
        return map_layers(self.layers, self.compute, self.ram, left, order, stop_at_first_miss)

    def _keeps_values(self, device_map: LayerDevices, arena: int) -> bool:
        """Whether layers that take turns keep theirs, which is given up along with reading ahead."""
        return arena >= self._least_streaming.arena_bytes or arena >= self._borrowed_bytes(device_map)

    def _borrowed_bytes(self, device_map: LayerDevices) -> int:
        pairs = zip(self.layers, device_map, strict=True)
        return sum(layer.held_bytes for layer, device in pairs if layer.borrows and device != self.compute)

    def _prepared_bytes(self, device_map: LayerDevices) -> int:
        on_cpu, running, total = self.compute == CPU, self.working.layers, 0
        for layer, device in zip(self.layers, device_map, strict=True):
            if not layer.by_rows and (running is None or layer.name in running):
                waits_merged = layer.waits_merged and device is not None and not on_cpu
                is_merged = layer.merges_once if device == self.compute else waits_merged
                total += layer.cast_bytes + layer.unpack_bytes + layer.wide_bytes * on_cpu
                total += 0 if is_merged else layer.merge_bytes
        return total

    def _weights(self, device_map: LayerDevices) -> Counter[torch.device]:
        weights: Counter[torch.device] = Counter()
        for layer, device in zip(self.layers, device_map, strict=True):
            if device is not None:
                weights[device] += layer.bytes_on(device, self.compute)
        return weights

    def _busy(self, device_map: LayerDevices, arena: int) -> Counter[torch.device]:
        working, padding = self._beside_weights(device_map, arena)
        return working + padding

    def _beside_weights(
        self, device_map: LayerDevices, arena: int
    ) -> tuple[Counter[torch.device], Counter[torch.device]]:
        """Working memory and its allowance, by device."""
        working, compute = self.working, self.compute
        lent, spare = arena if self._arena_device == compute else 0, allowance(compute)
        visits = self._visits if self._keeps_values(device_map, arena) else ()
        buffers = lent, self._cast_buffer_bytes
        peak = peak_of(self.layers, device_map, compute, working, visits, self.merged_first, *buffers)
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
            if isinstance(device := layer.tiers.offload, torch.device):
                sizes[device] += layer.bytes_on(device, self.compute)
        sizes[self.ram] += self.working.result_bytes
        return Counter({each: min(size, self.budgets[each].spare_bytes) for each, size in sizes.items()})

    def _refusals(self) -> tuple[Shortfall, ...]:
        """Lower bounds, each of which only falls as any device grows."""
        compute, working = self.compute, self.working
        required: Counter[torch.device] = Counter()
        titles: dict[torch.device, str] = {}
        largest, largest_title = 0, ""
        has_demands = any(layer.tiers.onload not in (Keyword.AUTO, Keyword.DISK) for layer in self.layers)
        device_map: LayerDevices = [None] * len(self.layers)
        if has_demands:
            device_map, _ = self._map_layers(self._least_streaming, stop_at_first_miss=True)
        for layer, device in zip(self.layers, device_map, strict=True):
            if layer.fixture:
                required[compute] += layer.resident_bytes
            elif device is not None and device == layer.tiers.onload and device in (compute, CPU):
                required[device] += layer.bytes_on(device, compute)
                titles.setdefault(device, layer.title)
            runs = working.layers is None or layer.name in working.layers
            if runs and not (layer.fixture or layer.by_rows) and not device == layer.tiers.onload == compute:
                largest, largest_title = max((largest, largest_title), (layer.held_bytes, layer.title))

        refusals = []
        for device, budget in sorted(self.budgets.items(), key=lambda item: str(item[0])):
            bounds = [(Cause.ONLOAD, 0, titles[device])] if device in titles else []
            if device == compute:
                bounds.append((Cause.LAYER, largest, largest_title))
            if device == self.ram:
                bounds.append((Cause.RESULT, working.result_bytes, ""))
            if device == compute:
                bounds.append((Cause.WORKING, working.least_bytes, titles.get(device, "")))
            for cause, beside, title in bounds:
                least, capacity = required[device] + beside, max(budget.capacity_bytes, 0)
                if least > capacity:
                    refusals.append(Shortfall(device, cause, least, capacity, True, budget.bound, title))
                    break
        return tuple(refusals)

    def _overruns(self, needed: Mapping[torch.device, int]) -> tuple[Shortfall, ...]:
        overruns = []
        for device, size in sorted(needed.items(), key=lambda item: str(item[0])):
            if size > (budget := self.budgets[device]).most_bytes:
                is_result = device == self.ram and 2 * self.working.host_bytes >= size
                cause = Cause.WORKING if device == self.compute else Cause.ONLOAD
                cause = Cause.RESULT if is_result else cause
                overruns.append(
                    Shortfall(device, cause, size, max(budget.most_bytes, 0), False, budget.bound)
                )
        return tuple(overruns)

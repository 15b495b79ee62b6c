"""Choosing the arena, and which layers stay on a card that cannot hold them all, by the cost model."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..devices.machine import CPU
from ..units import GIB, MIB
from .cost import Fetch, Rates, Route, Traffic, pass_time
from .footprints import LayerFootprint, WorkingMemory
from .layer_map import LayerDevices, spread
from .visits import Visit, operations_of

# About an RTX 4070 on PCIe 4.0 x16 with an NVMe drive.
TYPICAL_RATES = Rates(disk=3e9, host_copy=12e9, bus=24e9, compute=55e12)
# Until the real rates are known, a choice must also suit half the bus and a card twice as fast again.
_TRIED_RATES = (
    TYPICAL_RATES,
    replace(TYPICAL_RATES, bus=12e9),
    replace(TYPICAL_RATES, bus=12e9, compute=110e12),
)
_MIN_ARENA_BYTES = 64 * MIB
_MAX_ARENA_BYTES = 2 * GIB
_WORTH_A_CHANGE = 0.995  # of the time


@dataclass(frozen=True)
class Streaming:
    arena_bytes: int
    order: Sequence[int]  # of the layers' indices: the first have the first claim to a device


def least_arena_bytes(sizes: Sequence[int]) -> int:
    """Room for the running layer and those behind it. A size that occurs once, such as an embedding
    table's, is not planned for: that layer gets memory of its own for its one call."""
    typical = max((size for size, count in Counter(sizes).items() if count > 1), default=0)
    return min(sum(sizes), max(_MIN_ARENA_BYTES, typical * 5 // 2))


def held_arena_bytes(layers: Sequence[LayerFootprint], visits: Sequence[Visit]) -> int:
    """Room for the layers that a sliced pass holds together, and for the gap where the ring wraps."""
    sizes = {layer.name: layer.held_bytes for layer in layers}
    if not any(visit.is_held for visit in visits):
        return 0
    groups = ([sizes[name] for name in (visit.layer, *visit.beside)] for visit in visits)
    return max(sum(group) + max(group) for group in groups)


def traffic_of(
    layers: Sequence[LayerFootprint],
    working: WorkingMemory,
    visits: Sequence[Visit],
    device_map: LayerDevices,
    compute: torch.device,
    arena_bytes: int,
) -> Traffic:
    """Lists a pass's fetches. RAM is taken to be page-locked, and another card to copy by way of it."""
    routes = {None: Route.DISK, CPU: Route.PINNED}
    streamed = {
        layer.name: (layer.held_bytes, routes.get(device, Route.PAGEABLE))
        for layer, device in zip(layers, device_map, strict=True)
        if device != compute
    }
    fetched = (each for each in visits if each.layer in streamed)
    fetches = [Fetch(*streamed[each.layer], each.start, each.end) for each in fetched]
    return Traffic(operations_of(working.calls), fetches, arena_bytes, working.once, working.spills)


def fastest(
    layers: Sequence[LayerFootprint],
    working: WorkingMemory,
    visits: Sequence[Visit],
    compute: torch.device,
    least: Streaming,
    device_map_for: Callable[[Streaming], LayerDevices | None],
    measured: Rates | None,
) -> Streaming:
    """Finds what is faster than `least`, if anything. `device_map_for` is None for what does not fit."""

    def seconds(choice: Streaming) -> tuple[float, float]:
        """Geometric means over the rates: of the time, and of the time with perfect overlap."""
        if (device_map := device_map_for(choice)) is None:
            return math.inf, math.inf
        traffic = traffic_of(layers, working, visits, device_map, compute, choice.arena_bytes)
        times = [pass_time(traffic, rates) for rates in ([measured] if measured else _TRIED_RATES)]
        root = 1 / len(times)
        return math.prod(t.seconds for t in times) ** root, math.prod(t.least_s for t in times) ** root

    best, (best_s, _) = least, seconds(least)
    for order in (_idle_first(layers, visits), least.order):
        for arena_bytes in _arena_sizes(least.arena_bytes):
            choice = Streaming(arena_bytes, order)
            choice_s, overlapped_s = seconds(choice)
            if choice_s < best_s * _WORTH_A_CHANGE:
                best, best_s = choice, choice_s
            # A larger arena only takes room from resident layers.
            if overlapped_s >= best_s * _WORTH_A_CHANGE:
                break
    return best


def _arena_sizes(least_bytes: int) -> Iterator[int]:
    size = least_bytes
    yield size
    while 0 < (size := size * 3 // 2) <= _MAX_ARENA_BYTES:
        yield size


def _idle_first(layers: Sequence[LayerFootprint], visits: Sequence[Visit]) -> list[int]:
    """Layers that do little work for their size come first, since their copies have the least to hide behind.

    Those of a like kind stay spread, and those that never run come last.
    """
    work = {visit.layer: visit.end - visit.start for visit in visits}

    def kind(index: int) -> float:
        layer = layers[index]
        if layer.name not in work:
            return math.inf if layer.borrows else 0  # the others are not read ahead at all
        return (work[layer.name] // max(1, layer.held_bytes)).bit_length() // 2

    return sorted(spread(len(layers)), key=kind)

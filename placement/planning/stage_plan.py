"""Which devices hold each layer of a model while its stage runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..config import Keyword
from ..devices.host import CPU
from ..errors import StagehandError
from ..units import MIB, size_text

Place = torch.device | Keyword

_MIN_ARENA_BYTES = 64 * MIB


@dataclass(frozen=True)
class Places:
    """A component's holding stages on this machine."""

    offload: Place
    onload: Place
    preparing: Place


@dataclass(frozen=True)
class LayerFootprint:
    title: str  # of its component
    places: Places
    held_bytes: int
    resident_bytes: int  # on the compute device, where it is held with its patches merged
    scratch_bytes: int = 0  # for casting and merging it
    fixture: bool = False  # too small to be worth streaming
    prefers_ram: bool = False  # under `auto`, a copy in RAM saves reading the file again

    def bytes_on(self, device: torch.device, compute: torch.device) -> int:
        return self.resident_bytes if device == compute else self.held_bytes


@dataclass(frozen=True)
class Room:
    """What one model can have on a device, its present copies included."""

    spare_bytes: int  # with nothing evicted
    budget_bytes: int  # with resting models evicted
    capacity_bytes: int  # with no allowance for working memory either


@dataclass(frozen=True)
class StagePlan:
    holders: tuple[frozenset[torch.device], ...]  # for each layer; empty means only its file
    weight_bytes: Mapping[torch.device, int]
    needed_bytes: Mapping[torch.device, int]  # what others must make room for
    arena_bytes: int
    disk_bytes: int


def spread(count: int) -> list[int]:
    """An order whose every prefix is spread evenly, so that transfers hide behind resident layers and
    a slightly different budget keeps nearly the same ones."""
    return sorted(range(count), key=lambda index: index * 0.6180339887 % 1)


def arena_size(sizes: Sequence[int]) -> int:
    """Room for the running layer and those behind it. A size that occurs once, such as an embedding
    table's, is not planned for: that layer gets memory of its own for its one call."""
    typical = max((size for size, count in Counter(sizes).items() if count > 1), default=0)
    return min(sum(sizes), max(_MIN_ARENA_BYTES, typical * 5 // 2))


def wanted_bytes(layers: Sequence[LayerFootprint], device: torch.device, compute: torch.device) -> int:
    """What the stage would put on the device if there were room for everything."""
    plenty = Room(1 << 60, 1 << 60, 1 << 60)
    rooms = dict.fromkeys(devices_of(layers, compute), plenty)
    return plan_stage(layers, compute, rooms).needed_bytes.get(device, 0)


def devices_of(layers: Sequence[LayerFootprint], compute: torch.device) -> set[torch.device]:
    places = {layer.places for layer in layers}
    named = {place for each in places for place in (each.offload, each.onload, each.preparing)}
    return {compute, CPU} | {place for place in named if isinstance(place, torch.device)}


def plan_stage(
    layers: Sequence[LayerFootprint], compute: torch.device, rooms: Mapping[torch.device, Room]
) -> StagePlan:
    scratch = max((layer.scratch_bytes for layer in layers), default=0)
    arena = 0
    homes = _homes(layers, compute, rooms, scratch)
    if streamed := [layer.held_bytes for layer, home in zip(layers, homes, strict=True) if home != compute]:
        room = rooms[compute]
        sizes = [layer.held_bytes for layer in layers if not layer.fixture]
        arena = max(0, min(arena_size(sizes), max(room.budget_bytes - scratch, room.capacity_bytes // 4)))
        homes = _homes(layers, compute, rooms, scratch + arena)
        streamed = [layer.held_bytes for layer, home in zip(layers, homes, strict=True) if home != compute]

    weights: Counter[torch.device] = Counter()
    for layer, home in zip(layers, homes, strict=True):
        if home is not None:
            weights[home] += layer.bytes_on(home, compute)
    _refuse_overflow(layers, homes, weights, max(streamed, default=0), compute, rooms)
    needed = weights + Counter({compute: scratch + arena})

    holders = []
    for layer, home in zip(layers, homes, strict=True):
        devices = set() if home is None else {home}
        wish = _offload_copy(layer)
        if wish not in (None, home, compute) and weights[wish] + layer.held_bytes <= rooms[wish].spare_bytes:
            weights[wish] += layer.held_bytes
            devices.add(wish)
        holders.append(frozenset(devices))
    on_disk = sum(layer.held_bytes for layer, devices in zip(layers, holders, strict=True) if not devices)
    return StagePlan(tuple(holders), dict(weights), dict(needed), arena, on_disk)


def _homes(
    layers: Sequence[LayerFootprint], compute: torch.device, rooms: Mapping[torch.device, Room], buffers: int
) -> list[torch.device | None]:
    """The device from which each layer reaches compute; None is its file."""
    left = {device: room.budget_bytes for device, room in rooms.items()}
    left[compute] -= buffers
    homes: list[torch.device | None] = [None] * len(layers)

    def put(index: int, device: Place, required: bool) -> None:
        if homes[index] is None and isinstance(device, torch.device):
            cost = layers[index].bytes_on(device, compute)
            if required or cost <= left[device]:
                homes[index] = device
                left[device] -= cost

    order = spread(len(layers))
    preparing = [
        compute if layer.places.preparing is Keyword.AUTO else layer.places.preparing for layer in layers
    ]
    # Layers with no choice go first, so that one file's wishes cannot crowd out another's needs.
    for index in order:
        if layers[index].fixture:
            put(index, compute, required=True)
        elif preparing[index] in (Keyword.DISK, layers[index].places.onload):
            put(index, layers[index].places.onload, required=True)
    for index in order:
        put(index, preparing[index], required=False)
    for index in order:
        put(index, layers[index].places.onload, required=True)
    for index in order:
        if layers[index].places.onload is Keyword.AUTO:
            put(index, CPU, required=False)
    return homes


def _offload_copy(layer: LayerFootprint) -> torch.device | None:
    """Where a copy stays through the stage, so that going back to offload moves nothing."""
    offload = layer.places.offload
    if layer.places.onload is Keyword.DISK or offload is Keyword.DISK:
        return None
    if isinstance(offload, torch.device):
        return offload
    return CPU if layer.prefers_ram else None


def _refuse_overflow(
    layers: Sequence[LayerFootprint],
    homes: Sequence[torch.device | None],
    weights: Mapping[torch.device, int],
    largest_streamed: int,
    compute: torch.device,
    rooms: Mapping[torch.device, Room],
) -> None:
    """Only lower bounds refuse: working memory is an estimate, so it does not count here."""
    for device, room in rooms.items():
        least = weights[device] + (largest_streamed if device == compute else 0)
        if least <= max(room.capacity_bytes, 0):
            continue
        placed = zip(layers, homes, strict=True)
        required = [
            layer for layer, home in placed if home == device == layer.places.onload and not layer.fixture
        ]
        where = "in RAM" if device == CPU else f"on {device}"
        figures = (
            f"needs {size_text(least)} {where}, where {size_text(max(room.capacity_bytes, 0))} can be had"
        )
        if required:
            others = "disk or auto" if device == CPU else "cpu, disk or auto"
            raise StagehandError(
                f"{required[0].title} {figures}. Set onload_device to {others} in its VRAM Config, "
                "or raise the VRAM Limit if there is one."
            )
        raise StagehandError(
            f"{layers[0].title} {figures}, even one layer at a time. Free memory there, raise the VRAM Limit "
            "if there is one, or choose another computation_device in its VRAM Config."
        )

"""The cards and the host they sit in: the state that tests set and inspect."""

from __future__ import annotations

import math
import threading
import uuid
from collections.abc import Callable

import torch

from .ordering import Timeline
from .pool import Pool

MAX_RACES = 200


class Card:
    def __init__(self, index: int, capacity: int, serial: int) -> None:
        self.index = index
        self.device = torch.device("cuda", index)
        self.uuid = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'virtual card {serial}')}"
        self.capability = (8, 6)
        self.integrated = False
        self.capacity = capacity
        self.used = 0
        self.foreign = 0  # other programs'. No allocation fails for it, as where the driver swaps.
        self.peak = 0
        self.pool: Pool | None = None  # with one, its statistics show the gaps among tensors
        self.bytes_received = 0
        # The part of `used` that dynamic VRAM holds, which torch's statistics leave out.
        self.used_outside_torch = 0
        # Dynamic VRAM gives up weights when an allocation would fail. Takes the missing bytes.
        self.reclaim: Callable[[int], object] | None = None
        self.generator = torch._C.Generator()
        self.busy_timelines: set[Timeline] = set()

    @property
    def free(self) -> int:
        return max(0, self.capacity - self.used)

    @property
    def stranded(self) -> int:
        return self.pool.stranded_bytes if self.pool else 0

    def reset_peak(self) -> None:
        self.peak = self.used

    def require(self, nbytes: int) -> None:
        if nbytes > self.free and self.reclaim:
            self.reclaim(self.used + nbytes - self.capacity)
        if nbytes > self.free:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {nbytes} bytes. GPU {self.index} has a total "
                f"capacity of {self.capacity} bytes of which {self.free} bytes is free."
            )


class Machine:
    def __init__(self) -> None:
        self.cards: list[Card] = []
        self.races: list[str] = []
        self.on_race: Callable[[str], object] | None = None
        self.pinned_bytes = 0
        self.peak_pinned_bytes = 0
        self.checks_uploads = True  # by their content, which takes as long as the copy
        self.refuse_pinning = False
        self.pinning_limit_bytes = math.inf  # the driver's own
        self.pageable_upload_bytes = 0
        self.blocking_upload_bytes = 0

    def report(self, race: str) -> None:
        if self.on_race:
            self.on_race(race)
        if len(self.races) < MAX_RACES:
            self.races.append(race)


class _ThreadState(threading.local):
    """What CUDA keeps for each host thread."""

    device_index = 0
    queued_error: str | None = None


machine = Machine()
this_thread = _ThreadState()
# Guards all bookkeeping. Re-entrant, because the collector can free a tensor at any point.
lock = threading.RLock()

DeviceLike = torch.device | str | int | None


def card_of(device: DeviceLike = None) -> Card:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    index = this_thread.device_index if device is None or device < 0 else device
    if index >= len(machine.cards):
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return machine.cards[index]


def raise_queued_error() -> None:
    """Torch collects a thread's last CUDA error after each kernel launch, whichever call left it."""
    error, this_thread.queued_error = this_thread.queued_error, None
    if error:
        raise torch.AcceleratorError(f"CUDA error: {error}")

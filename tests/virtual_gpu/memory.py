"""Card memory: host storage behind CUDA tensors, counted against a card and watched for races."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from .hardware import Card, lock, machine
from .ordering import Access, AccessLog, Timeline
from .streams import Stream, current_stream

_LIVING: weakref.WeakSet[Allocation] = weakref.WeakSet()


class Allocation:
    """The bytes of one storage. It hangs on the storage, so it dies with the last view."""

    def __init__(self, card: Card, host: torch.UntypedStorage, *, outside_torch: bool = False) -> None:
        self.card = card
        self.host = host
        self.log = AccessLog()
        self.recorded: set[Timeline] = set()
        # Torch's allocator recycles memory in the order of the stream that asked for it.
        self.owner: Timeline | None = None
        self.nbytes = 0
        self.pool = card.pool
        with lock:
            _LIVING.add(self)
            card.require(host.nbytes())
            self.nbytes = host.nbytes()
            card.used += self.nbytes
            self.address = self.pool and self.pool.take(self.nbytes)
            card.peak = max(card.peak, card.used)
            if outside_torch:
                card.used_outside_torch += self.nbytes
            else:
                # Earlier work on that stream may still be using these bytes under another name.
                self.owner = current_stream(card.index).enqueue()
                self.log.add(self.owner, Access("the allocation", True, 0, self.nbytes))

    def release(self) -> None:
        with lock:
            nbytes, self.nbytes = self.nbytes, 0
            self.card.used -= nbytes
            if self.pool:
                self.pool.give_back(self.address, nbytes)
            if self.owner is None:
                self.card.used_outside_torch -= nbytes
                return
            for other, access in self.log.concurrent_with(self.owner):
                if other not in self.recorded:
                    machine.report(
                        f"{nbytes} bytes were freed to {self.owner.name} while {access} on {other.name}, "
                        "with no wait and no record_stream"
                    )
                    return

    def __del__(self) -> None:
        if self.nbytes:
            self.release()


def allocation_of(tensor: torch.Tensor) -> Allocation:
    return _located(tensor)[0]


def _located(tensor: torch.Tensor) -> tuple[Allocation, int]:
    """Its allocation, and the offset of its first element there."""
    storage = tensor.untyped_storage()
    if allocation := getattr(storage, "allocation", None):
        return allocation, tensor.storage_offset()
    with lock:  # a slice of another storage, or one from DLPack
        starts = ((each, storage.data_ptr() - each.host.data_ptr()) for each in _LIVING)
        allocation, start_bytes = next((each, start) for each, start in starts if 0 <= start < each.nbytes)
    return allocation, start_bytes // tensor.itemsize + tensor.storage_offset()


def to_card(host: torch.Tensor, card: Card, *, outside_torch: bool = False) -> torch.Tensor:
    """A CUDA tensor that takes over the storage of `host`."""
    allocation = Allocation(card, host.untyped_storage(), outside_torch=outside_torch)
    address = allocation.host.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(address, card.device, allocation.nbytes)
    storage.allocation = allocation
    layout = {
        "dtype": host.dtype,
        "size": host.shape,
        "stride": host.stride(),
        "storage_offset": host.storage_offset(),
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same bytes as a card tensor."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    allocation, offset = _located(tensor)
    host.set_(allocation.host, offset, tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    allocation_of(tensor).recorded.add(stream.timeline)


def enqueue(
    stream: Stream, operation: str, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor]
) -> None:
    """Queue one operation on card tensors, and report any earlier one that it could collide with."""
    with lock:
        timeline = stream.enqueue()
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                if tensor.numel():
                    _check(allocation_of(tensor), timeline, Access(operation, is_write, *_extent(tensor)))


def _check(allocation: Allocation, timeline: Timeline, access: Access) -> None:
    for other, earlier in allocation.log.concurrent_with(timeline):
        if access.conflicts_with(earlier):
            machine.report(f"{access} on {timeline.name} without waiting for {other.name}, where {earlier}")
            break
    allocation.log.add(timeline, access)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes from a view's first element to its last, gaps included."""
    first = _located(tensor)[1]
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize

"""Registered host memory, and the copies that are still using it."""

from __future__ import annotations

import bisect
import ctypes
import enum
import weakref
from typing import NamedTuple

import numpy
import torch

from .hardware import lock, machine, this_thread
from .ordering import Timeline


class CudaError(enum.IntEnum):
    success = 0
    invalid_argument = 1
    out_of_memory = 2
    host_memory_already_registered = 712
    host_memory_not_registered = 713


class _Span(NamedTuple):
    start: int
    stop: int

    def overlaps(self, other: _Span) -> bool:
        return self.start < other.stop and other.start < self.stop

    def checksum(self) -> int:
        """A sum, because a CRC would take longer than the copy that it checks."""
        content = numpy.frombuffer((ctypes.c_char * (self.stop - self.start)).from_address(self.start), "u1")
        words, rest = numpy.split(content, [len(content) // 8 * 8])
        return hash((int(words.view("u8").sum()), rest.tobytes()))


class _Transfer(NamedTuple):
    tick: int
    # None for a download. Writes through a memoryview bypass torch, so only the content can tell.
    checksum: int | None
    # Keeps the bytes mapped until they have been compared.
    tensor: torch.Tensor


_registered: list[_Span] = []
_in_flight: dict[Timeline, dict[_Span, _Transfer]] = {}


class Runtime:
    """Stands in for the object that `torch.cuda.cudart()` returns."""

    cudaError = CudaError

    @staticmethod
    def cudaGetErrorString(code: int) -> str:
        return CudaError(code).name.replace("_", " ")

    @staticmethod
    def cudaHostRegister(ptr: int, nbytes: int, flags: int) -> CudaError:
        if ptr == 0 or nbytes <= 0:
            return _fail(CudaError.invalid_argument)
        if machine.refuse_pinning or machine.pinned_bytes + nbytes > machine.pinning_limit_bytes:
            return _fail(CudaError.out_of_memory)
        span = _Span(ptr, ptr + nbytes)
        return CudaError.success if _register(span) else _fail(CudaError.host_memory_already_registered)

    @staticmethod
    def cudaHostUnregister(ptr: int) -> CudaError:
        with lock:
            span = _registration_at(ptr)
            if span is None or span.start != ptr:
                return _fail(CudaError.host_memory_not_registered)
            for timeline in _forget_transfers(span):
                machine.report(f"pinned memory was unregistered with a copy in flight on {timeline.name}")
            _unregister(span)
        return CudaError.success


def is_registered(address: int) -> bool:
    return _registration_at(address) is not None


def is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    # Torch asks about the start of the storage, not of the view.
    return is_registered(tensor.untyped_storage().data_ptr())


def pinned_copy(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    copy = tensor.clone()
    storage = copy.untyped_storage()
    span = _Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    if storage.nbytes() and _register(span):
        weakref.finalize(storage, _unregister, span)
    return copy


def begin_transfer(timeline: Timeline, tensor: torch.Tensor, *, upload: bool) -> None:
    """Note an asynchronous copy out of or into a contiguous pinned tensor. The caller holds the lock."""
    span = _Span(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
    checksum = span.checksum() if upload and machine.checks_uploads else None
    if not upload:
        # A stream may overwrite what its own earlier uploads read.
        _forget_transfers(span, only=timeline)
    transfers = _in_flight.setdefault(timeline, {})
    earlier = transfers.pop(span, None)
    if earlier and earlier.checksum not in (None, checksum):
        _report_refill(timeline, span)
    transfers[span] = _Transfer(timeline.tick, checksum, tensor)


def finish_transfers(timeline: Timeline) -> None:
    """Check the copies that the host has just learned are complete. The caller holds the lock."""
    transfers = _in_flight.get(timeline, {})
    for span, transfer in list(transfers.items()):
        if transfer.tick > timeline.finished_tick:
            return
        transfers.pop(span, None)
        if transfer.checksum is not None and transfer.checksum != span.checksum():
            _report_refill(timeline, span)
    _in_flight.pop(timeline, None)


def _report_refill(timeline: Timeline, span: _Span) -> None:
    machine.report(
        f"the host refilled {span.stop - span.start} pinned bytes before it had waited for "
        f"the copy out of them on {timeline.name}"
    )


def _forget_transfers(span: _Span, only: Timeline | None = None) -> set[Timeline]:
    affected = set()
    for timeline, transfers in list(_in_flight.items()):
        for other in list(transfers):
            if only in (None, timeline) and span.overlaps(other):
                transfers.pop(other, None)
                affected.add(timeline)
    return affected


def _fail(code: CudaError) -> CudaError:
    this_thread.queued_error = Runtime.cudaGetErrorString(code)
    return code


def _registration_at(address: int) -> _Span | None:
    with lock:
        index = bisect.bisect_left(_registered, (address + 1,)) - 1
        return _registered[index] if index >= 0 and address < _registered[index].stop else None


def _register(span: _Span) -> bool:
    with lock:
        index = bisect.bisect(_registered, span)
        if any(span.overlaps(neighbour) for neighbour in _registered[max(0, index - 1) : index + 1]):
            return False
        bisect.insort(_registered, span)
        machine.pinned_bytes += span.stop - span.start
        machine.peak_pinned_bytes = max(machine.peak_pinned_bytes, machine.pinned_bytes)
    return True


def _unregister(span: _Span) -> None:
    with lock:
        _registered.remove(span)
        machine.pinned_bytes -= span.stop - span.start

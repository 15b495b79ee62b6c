"""The only code that differs between devices: allocate, copy, wait."""

import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ..devices.machine import CPU
from ..transfer_sizes import PIECE_BYTES, STAGING_BYTES
from ..units import KIB
from ..weights.file import keeping_files_open
from ..weights.source import Held, Source
from .arena import aligned
from .host_memory import allocate, allocate_briefly, is_pinned
from .pinning import Pinner

# A drive needs several requests at once for its full rate, and one thread copies at half the bus's.
READERS = min(4, os.cpu_count() or 1)
_MIN_STAGING_BYTES = 256 * KIB

Copies = list[tuple[Source, torch.Tensor]]


def shaped(buffer: torch.Tensor, source: Source) -> torch.Tensor:
    exact = buffer if len(buffer) == source.size_bytes else buffer[: source.size_bytes]
    return exact.view(source.dtype).view(source.shape)


def copy_to(source: Source, device: torch.device) -> torch.Tensor:
    """A copy in memory of its own, complete on return. The host never holds more than a piece on the way."""
    if device == CPU:
        copy = shaped(allocate(source.size_bytes), source)
        source.read_into(copy.view(-1), 0)
        return copy
    source = source.opened()
    if isinstance(source, Held) or source.size_bytes <= PIECE_BYTES:
        return source.read().to(device, copy=True, memory_format=torch.contiguous_format)
    copy = torch.empty(source.shape, dtype=source.dtype, device=device)
    flat, step = copy.view(-1), PIECE_BYTES // source.dtype.itemsize
    scratch = torch.empty(min(step, flat.numel()), dtype=source.dtype, device=CPU)
    for start in range(0, flat.numel(), step):
        piece = scratch[: flat.numel() - start]
        source.read_into(piece, start)
        flat[start : start + step].copy_(piece)
    return copy


def copy_together(sources: Sequence[Source], card: torch.device) -> list[torch.Tensor]:
    """Small tensors in one upload. They share memory, as they would share one of the allocator's blocks."""
    *starts, size_bytes = accumulate((aligned(source.size_bytes) for source in sources), initial=0)
    pairs, on_host = list(zip(sources, starts, strict=True)), allocate_briefly(size_bytes)
    for source, start in pairs:
        source.read_into(on_host[start : start + source.size_bytes].view(source.dtype), 0)
    on_card = on_host.to(card)
    return [shaped(on_card[start : start + source.size_bytes], source) for source, start in pairs]


@dataclass
class Fill:
    """Copies that are under way."""

    tasks: list[futures.Future[Any]]
    events: list[Any] = field(default_factory=list)  # of those that needed no reader


class _Chunk(NamedTuple):
    source: Source
    out: torch.Tensor  # flat
    start: int


class _Readers:
    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = futures.ThreadPoolExecutor(count, thread_name_prefix="stagehand-reader")

    def submit(self, copies: Copies, read: Callable[[list[_Chunk]], Any]) -> list[futures.Future[Any]]:
        def task(pieces: list[_Chunk]) -> Any:
            # The mode is per thread, and the target may be an inference tensor.
            with torch.inference_mode(), keeping_files_open():
                return read(pieces)

        return [self._pool.submit(task, pieces) for pieces in self._shares(copies)]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _shares(self, copies: Copies) -> Iterator[list[_Chunk]]:
        """Large tensors are cut up for several threads, and small ones go together."""
        small: list[_Chunk] = []
        small_bytes = 0
        for source, out in copies:
            flat, step = out.view(-1), PIECE_BYTES // source.dtype.itemsize
            if self._count > 1 and source.reads_in_pieces and flat.numel() > step:
                yield from ([_Chunk(source, flat[at : at + step], at)] for at in range(0, flat.numel(), step))
                continue
            if self._count > 1 and small_bytes >= PIECE_BYTES:
                yield small
                small, small_bytes = [], 0
            small.append(_Chunk(source, flat, 0))
            small_bytes += source.size_bytes
        if small:
            yield small


class HostLink:
    """Fills tensors in RAM: for the CPU, and for GPUs that take their copies on the compute thread."""

    def __init__(self, readers: int = READERS) -> None:
        self._readers = _Readers(readers)

    def empty(self, size_bytes: int) -> torch.Tensor:
        return allocate(size_bytes)

    def fill(self, copies: Copies) -> Fill:
        return Fill(self._readers.submit(copies, _read))

    def wait(self, fill: Fill) -> None:
        """Makes compute wait for a fill, and raises what went wrong in it."""
        for task in fill.tasks:
            task.result()

    finish = wait

    def abandon(self, fill: Fill) -> None:
        """Afterwards its targets may be given to another fill."""
        _stop(fill)

    def close(self) -> None:
        """Stops the readers, and returns once nothing is in flight."""
        self._readers.close()


def _read(pieces: list[_Chunk]) -> None:
    for source, out, start in pieces:
        source.read_into(out, start)


def _stop(fill: Fill) -> None:
    futures.wait([task for task in fill.tasks if not task.cancel()])


class CudaLink:
    """Fills tensors on a card beside its compute. What is not page-locked goes through a ring that is."""

    def __init__(self, card: torch.device, pinner: Pinner, ring_bytes: int = STAGING_BYTES) -> None:
        self._card, self._pinner, self._ring_bytes = card, pinner, ring_bytes
        self._compute = torch.cuda.current_stream(card)
        # Two, or a piece that was slow to read would queue behind later layers, which wait for compute.
        self._direct, self._staged = torch.cuda.Stream(card), torch.cuda.Stream(card)
        self._readers = _Readers(READERS)
        # Each free slot of the ring, with the end of the last copy out of it.
        self._slots: queue.SimpleQueue[tuple[torch.Tensor, Any]] | None = None

    def empty(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self._card)

    def fence(self) -> Any:
        """Marks the compute so far, which covers the targets' allocation and their last use."""
        current = torch.cuda.current_stream(self._card)
        if current != self._compute:
            current.wait_stream(self._compute)
            self._compute = current
        return current.record_event()

    def fill(self, copies: Copies) -> Fill:
        fence, direct, staged = self.fence(), [], []
        for source, out in copies:
            if isinstance(source, Held) and (source.tensor.is_cuda or is_pinned(source.tensor)):
                direct.append((source.tensor, out))
            else:
                staged.append((source, out))
        slots = self._ring() if staged else queue.SimpleQueue()
        fill = Fill(self._readers.submit(staged, lambda pieces: self._stage(pieces, slots, fence)))
        if direct:
            with torch.cuda.stream(self._direct):
                self._direct.wait_event(fence)
                for tensor, out in direct:
                    out.copy_(tensor, non_blocking=True)
                fill.events.append(self._direct.record_event())
        return fill

    def wait(self, fill: Fill) -> None:
        """Makes compute wait for a fill, and raises what went wrong in it."""
        for event in self._events(fill):
            torch.cuda.current_stream(self._card).wait_event(event)

    def finish(self, fill: Fill) -> None:
        """Makes the host wait, after which the sources may be dropped."""
        for event in self._events(fill):
            event.synchronize()

    def abandon(self, fill: Fill) -> None:
        """Afterwards its targets may be given to another fill."""
        _stop(fill)
        for stream in (self._direct, self._staged):
            torch.cuda.current_stream(self._card).wait_stream(stream)

    def close(self) -> None:
        """Stops the readers, and returns once nothing is in flight."""
        self._readers.close()
        for stream in (self._direct, self._staged, self._compute):
            stream.synchronize()
        self._slots = None

    def _events(self, fill: Fill) -> list[Any]:
        return [*fill.events, *(task.result() for task in fill.tasks)]

    def _ring(self) -> queue.SimpleQueue[tuple[torch.Tensor, Any]]:
        if self._slots is None:
            # A tight limit shrinks the ring. With none to be had, the slots are ordinary memory.
            left_bytes = max(0, self._pinner.left_bytes(self._ring_bytes))
            allowed = left_bytes - left_bytes % _MIN_STAGING_BYTES
            ring = allocate(min(allowed, self._ring_bytes) or self._ring_bytes, pinnable=True)
            if allowed:
                self._pinner.pin_ring(ring)
            self._slots = queue.SimpleQueue()
            for slot in ring.chunk(self._ring_bytes // PIECE_BYTES):
                self._slots.put((slot, None))
        return self._slots

    def _stage(self, pieces: list[_Chunk], slots: queue.SimpleQueue[Any], fence: Any) -> Any:
        """Runs on a reader."""
        with torch.cuda.device(self._card), torch.cuda.stream(self._staged):
            self._staged.wait_event(fence)
            for source, out, start in pieces:
                source, done = source.opened(), 0
                while done < out.numel():
                    slot, emptied = slots.get()
                    try:
                        if emptied:
                            emptied.synchronize()
                        piece = slot.view(source.dtype)[: out.numel() - done]
                        source.read_into(piece, start + done)
                        out[done : done + piece.numel()].copy_(piece, non_blocking=True)
                        emptied = self._staged.record_event()
                    finally:
                        slots.put((slot, emptied))
                    done += piece.numel()
            return self._staged.record_event()


Link = HostLink | CudaLink

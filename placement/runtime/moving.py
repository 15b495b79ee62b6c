"""Moving layers to the devices that are to hold them, with reads and copies under way side by side."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack
from itertools import groupby, zip_longest
from typing import NamedTuple

import torch

from ..devices.machine import CPU
from ..transfer_sizes import PIECE_BYTES, STAGING_BYTES
from ..units import KIB
from ..weights.file import keeping_files_open
from ..weights.source import Held, Source
from .batching import batches_of
from .forms import Values
from .host_memory import allocate
from .layer import Layer
from .pinning import Pinner
from .slot import Slot
from .transfer import READERS, Copies, CudaLink, HostLink, Link, copy_to, copy_together, shaped

_MAX_BYTES_UNDER_WAY = STAGING_BYTES
_BATCH_BYTES = _MAX_BYTES_UNDER_WAY // 2
_RING_BYTES = 2 * READERS * PIECE_BYTES  # less than a stream's, whose copies wait for compute
_MIN_HANDED_BYTES = 64 * KIB
# Where the readers take every core, merging beside them only has the threads wait for each other.
_MERGES_AFTER_READING = (os.cpu_count() or 1) <= READERS


class Move(NamedTuple):
    layer: Layer
    now: Set[torch.device]
    wanted: Set[torch.device]

    @property
    def size_bytes(self) -> int:
        return sum(slot.held_bytes for slot in self.layer.all_slots)

    @property
    def left(self) -> Set[torch.device]:
        return self.now - self.wanted

    @property
    def turn(self) -> tuple[bool, bool]:
        """Sorts layers that leave a device first, to make room for those that arrive."""
        return not self.left, bool(self.wanted - self.now)


class Mover:
    def __init__(
        self, compute: torch.device, pinner: Pinner | None, is_cancelled: Callable[[], bool]
    ) -> None:
        """`pinner` is there if the model computes on a CUDA card."""
        self._compute, self._pinner, self._is_cancelled = compute, pinner, is_cancelled
        self._links: dict[torch.device, Link] = {}
        self._closing = ExitStack()
        self._unmerged: list[Slot] = []

    def move(self, moves: Sequence[Move]) -> None:
        """Makes the moves, and waits for them. A cancel stops the filling, but not the dropping."""
        self._copy(moves)
        for slot in self._unmerged:
            if not self._is_cancelled():
                slot.merge_unused_copy()

    def _copy(self, moves: Sequence[Move]) -> None:
        under_way: deque[tuple[Iterator[int], int]] = deque()

        def advance(steps: Iterator[int]) -> None:
            if (size_bytes := next(steps, None)) is not None:
                under_way.append((steps, size_bytes))

        # The links close first, because the steps hold the tensors that copies may still be going to.
        with self._closing:
            for _, group in groupby(sorted(moves, key=lambda move: move.turn), lambda move: move.turn):
                # Layers move in batches, because each hand-over to the readers or a card has a price.
                for batch in batches_of(group, lambda move: move.size_bytes, _BATCH_BYTES):
                    advance(self._steps(batch))
                    while len(under_way) > 1 and sum(size for _, size in under_way) > _MAX_BYTES_UNDER_WAY:
                        advance(under_way.popleft()[0])
                while under_way:
                    advance(under_way.popleft()[0])

    def _steps(self, moves: Sequence[Move]) -> Iterator[int]:
        """Pauses whenever it has begun copies, with their size."""
        # The compute device comes last, so that it is filled from another copy, not the file.
        wanted = {device for move in moves for device in move.wanted}
        for device in sorted(wanted, key=lambda device: device == self._compute):
            layers = (move.layer for move in moves if device in move.wanted)
            slots = [slot for layer in layers for slot in layer.slots if not slot.is_settled_on(device)]
            if slots and not self._is_cancelled():
                yield from self._bring(slots, device)
        for move in moves:
            for device in move.left:
                move.layer.drop(device)

    def _bring(self, slots: list[Slot], device: torch.device) -> Iterator[int]:
        link = self._link_to(device)
        # Of those that are there, only the patch is to be merged.
        arriving = {slot: Values(slot.copies[device]) for slot in slots if device in slot.copies}
        missing = [slot for slot in slots if slot not in arriving]
        copies: Copies = []
        with keeping_files_open():
            if device == CPU:
                arriving |= {slot: self._begin_in_ram(slot, copies) for slot in missing}
            else:
                arriving |= self._begin_on_gpu(missing, device, copies if link else None)
        if link and copies:
            in_ram = [source.tensor for source, _ in copies if isinstance(source, Held)]
            if in_ram and device != CPU and self._pinner:
                self._pinner.pin_weights(in_ram)
            fill = link.fill(copies)
            yield sum(source.size_bytes for source, _ in copies)
            link.finish(fill)
        copies.clear()  # so that each merge frees its unmerged values
        for slot in slots:
            self._settle(slot, device, arriving.pop(slot))

    def _settle(self, slot: Slot, device: torch.device, values: Values) -> None:
        is_new = device not in slot.copies and not values.merged_form
        # Only a merge that takes the place of its values can wait without taking more room.
        if (
            _MERGES_AFTER_READING
            and is_new
            and device == self._compute
            and slot.patch
            and slot.can_wait_merged
        ):
            slot.keep(device, values)
            self._unmerged.append(slot)
        else:
            slot.settle(device, values)

    def _begin_in_ram(self, slot: Slot, copies: Copies) -> Values:
        """Makes the slot's tensors, and adds to `copies` those that are yet to be filled."""
        outdated = slot.take_merged_copy(CPU)  # its memory serves again, and stays page-locked
        sources, merged_form = slot.supply(for_compute=self._compute == CPU)
        tensors = []
        for source, buffer in zip_longest(sources, outdated):
            tensors.append(out := shaped(self._ram_for(slot, source) if buffer is None else buffer, source))
            if _is_for_readers(source):
                copies.append((source, out))
            else:
                with torch.inference_mode():  # the buffer may be an inference tensor
                    source.read_into(out.view(-1), 0)
        return Values(tensors, merged_form)

    def _begin_on_gpu(
        self, slots: list[Slot], gpu: torch.device, copies: Copies | None
    ) -> dict[Slot, Values]:
        """The same on a GPU. Without `copies`, all are filled at once."""
        for slot in slots:
            slot.take_merged_copy(gpu)
        supplies = {slot: slot.supply(for_compute=gpu == self._compute) for slot in slots}
        small = [source for sources, _ in supplies.values() for source in sources if _is_small_read(source)]
        together = iter(copy_together(small, gpu) if small and copies is not None else ())

        def begin(source: Source) -> torch.Tensor:
            if copies is None:
                return copy_to(source, gpu)
            if _is_small_read(source):
                return next(together)
            copies.append((source, out := torch.empty(source.shape, dtype=source.dtype, device=gpu)))
            return out

        return {slot: Values(list(map(begin, sources)), form) for slot, (sources, form) in supplies.items()}

    def _ram_for(self, slot: Slot, source: Source) -> torch.Tensor:
        if self._compute == CPU and slot.patch:
            return slot.ram_for_merge(source.size_bytes)
        return allocate(source.size_bytes, bool(self._pinner))

    def _link_to(self, device: torch.device) -> Link | None:
        """None for a GPU that is only touched from the compute thread."""
        if device not in self._links:
            if device == CPU:
                self._links[device] = HostLink()
            elif device.type == "cuda" and self._pinner:
                self._links[device] = CudaLink(device, self._pinner, _RING_BYTES)
            else:
                return None
            self._closing.callback(self._links[device].close)
        return self._links[device]


def _is_for_readers(source: Source) -> bool:
    """Handing over a small read takes longer than making it. Nor would a reader wait for a GPU's work."""
    is_on_gpu = isinstance(source, Held) and not source.tensor.is_cpu
    return source.size_bytes >= _MIN_HANDED_BYTES and not is_on_gpu


def _is_small_read(source: Source) -> bool:
    return not (isinstance(source, Held) or _is_for_readers(source))

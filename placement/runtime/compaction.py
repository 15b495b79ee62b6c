"""Moving weights close together on a card, so that what they leave free is of use.

CUDA's pool, which ComfyUI turns on, takes memory in chunks of 32 MiB, and torch's own allocator shares 20 MiB
among small tensors. A chunk with one weight left in it takes no large tensor and cannot go back to the
driver. So dropping every other layer of a model frees much less than their size, and of small layers nothing.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch

from ..units import MIB
from .arena import aligned
from .batching import batches_of
from .slot import Slot

# What is copied at a time. Gaps up to the same size are left for the reserve to cover.
BLOCK_BYTES = 256 * MIB


def compact(slots: Iterable[Slot], card: torch.device) -> None:
    """Closes the gaps among unbound slots, if the card has many.

    A copy of one weight would only land in another gap. So all go into blocks that fit in none, which empties
    their chunks, and then each comes out again.
    """
    if card.type != "cuda" or not _has_gaps(card):
        return
    movable = [slot for slot in slots if 0 < _size_bytes(slot, card) <= BLOCK_BYTES]
    movable.sort(key=lambda slot: slot.tensors_on(card)[0].data_ptr())
    groups = list(batches_of(movable, lambda slot: _size_bytes(slot, card), BLOCK_BYTES))
    for move in (_gather, _scatter):
        with suppress(torch.cuda.OutOfMemoryError):  # a weight serves wherever it is left
            for group in groups:
                move(group, card)
                torch.cuda.empty_cache()


def _has_gaps(card: torch.device) -> bool:
    def is_over() -> bool:
        return torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card) > BLOCK_BYTES

    if is_over():  # it may be only the allocator's cache
        torch.cuda.empty_cache()
        return is_over()
    return False


def _size_bytes(slot: Slot, card: torch.device) -> int:
    return sum(aligned(tensor.nbytes) for tensor in slot.tensors_on(card))


def _gather(slots: Sequence[Slot], card: torch.device) -> None:
    rest = torch.empty(sum(_size_bytes(slot, card) for slot in slots), dtype=torch.uint8, device=card)

    def into_block(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal rest
        own, rest = rest[: tensor.nbytes], rest[aligned(tensor.nbytes) :]
        # Kernels choose their code path by strides, even by those of an axis of size 1.
        strides = torch.empty_like(tensor, device="meta").stride()
        return own.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    for slot in slots:
        slot.relocate(card, into_block)


def _scatter(slots: Sequence[Slot], card: torch.device) -> None:
    for slot in slots:
        slot.relocate(card, torch.clone)

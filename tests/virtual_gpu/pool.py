"""Where a card's tensors lie. As in CUDA's pool, a chunk is held for as long as any tensor touches it."""

from __future__ import annotations

import bisect

ALIGNMENT_BYTES = 512


class Pool:
    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._ranges: list[tuple[int, int]] = []  # in order

    def take(self, nbytes: int) -> int:
        """The first address with room."""
        address = 0
        for start, end in list(self._ranges):
            if start - address >= nbytes:
                break
            address = end + -end % ALIGNMENT_BYTES
        if nbytes:
            bisect.insort(self._ranges, (address, address + nbytes))
        return address

    def give_back(self, address: int, nbytes: int) -> None:
        self._ranges.remove((address, address + nbytes))

    @property
    def stranded_bytes(self) -> int:
        ranges, size = list(self._ranges), self._chunk_bytes
        chunks = {chunk for start, end in ranges for chunk in range(start // size, (end - 1) // size + 1)}
        return len(chunks) * size - sum(end - start for start, end in ranges)

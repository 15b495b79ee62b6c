"""Handing out ranges of one buffer."""

# Kernels choose their code path, and with it the last bits of the result, by alignment.
ALIGNMENT = 512


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


class Arena:
    """Fills like a ring while ranges come back in order, and still finds the gaps when they do not."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._taken: dict[int, int] = {}  # start -> end
        self._last_end = 0

    def take(self, size_bytes: int) -> int | None:
        size_bytes = max(size_bytes, ALIGNMENT)
        starts = sorted(self._taken)
        gaps = zip((0, *map(self._taken.__getitem__, starts)), (*starts, self.size_bytes), strict=True)
        roomy = [(begin, end) for begin, end in gaps if end - begin >= size_bytes]
        if not roomy:
            return None
        goes_on = any(begin <= self._last_end <= end - size_bytes for begin, end in roomy)
        start = self._last_end if goes_on else roomy[0][0]
        self._taken[start] = self._last_end = start + size_bytes
        return start

    def give_back(self, start: int) -> None:
        del self._taken[start]

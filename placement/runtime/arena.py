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
        for start in (self._last_end, 0, *self._taken.values()):
            end = start + size_bytes
            if end <= self.size_bytes and all(end <= a or b <= start for a, b in self._taken.items()):
                self._taken[start] = self._last_end = end
                return start
        return None

    def give_back(self, start: int) -> None:
        del self._taken[start]

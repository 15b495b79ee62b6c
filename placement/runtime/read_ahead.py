"""Reading the files of later stages into the system's file cache while an earlier stage computes.

That takes no memory of the process, and the system drops the cache whenever it needs the room.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import numpy

from ..units import MIB
from ..weights.file import Extent
from ..weights.reading import bring_into_cache

_PIECE_BYTES = 4 * MIB


class ReadAhead:
    def __init__(self, extents: Iterable[Extent], most_bytes: int, done: set[Extent]) -> None:
        """Pieces in `done` are skipped, and those that it reads are added."""
        self._done = done
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._read, args=(_pieces(extents, most_bytes),), name="stagehand-read-ahead", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """Stops, and returns once no file is open."""
        self._stopped.set()
        self._thread.join()

    def _read(self, pieces: Iterable[Extent]) -> None:
        # The stage that needs the file reports what is wrong with it.
        with contextlib.suppress(OSError, MemoryError):
            scratch = numpy.empty(_PIECE_BYTES, numpy.uint8).data  # untouched if all is cached
            for piece in pieces:
                if self._stopped.is_set():
                    return
                if piece not in self._done:
                    bring_into_cache(piece.path, piece.offset, scratch[: piece.size_bytes])
                    self._done.add(piece)


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """The same bytes in the order of their files, with neighbours as one. Most tensors are small."""
    runs: list[Extent] = []
    for extent in sorted(extents):
        path, offset, size_bytes = runs[-1] if runs else (None, 0, 0)
        if extent.path == path and extent.offset <= offset + size_bytes:
            runs[-1] = Extent(
                extent.path, offset, max(size_bytes, extent.offset + extent.size_bytes - offset)
            )
        else:
            runs.append(extent)
    return runs


def _pieces(extents: Iterable[Extent], most_bytes: int) -> Iterator[Extent]:
    for path, offset, size_bytes in extents:
        end = offset + min(size_bytes, most_bytes)
        for start in range(offset, end, _PIECE_BYTES):
            yield Extent(path, start, min(_PIECE_BYTES, end - start))
        if (most_bytes := most_bytes - size_bytes) <= 0:
            return

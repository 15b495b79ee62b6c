"""Getting a range of an open file into a buffer."""

import contextlib
import os
import sys
import time
from typing import BinaryIO

import numpy

from ..units import MIB

_BLOCK_BYTES = 4096  # what direct reads are aligned to
_PIECE_BYTES = 8 * MIB
_MIN_DIRECT_BYTES = MIB


class RangeReader:
    """Reads one model's files, and goes around the file cache once that has proved too small for them.

    It has if a range is gone when a later step wants it again. Filling the cache anew would then push out
    the part that is still there, and every step would read all of the model from the drive.
    """

    def __init__(self) -> None:
        self._read: set[tuple[str, int]] = set()

    def read(self, stream: BinaryIO, buffer: memoryview, offset: int) -> int:
        """Fills the buffer and returns the bytes read, which are fewer only if the file ends."""
        done = _around_cache(stream, buffer, offset) if (stream.name, offset) in self._read else 0
        self._read.add((stream.name, offset))
        return done + _through_cache(stream, buffer[done:], offset + done)

    def start_over(self) -> None:
        """Sends each range's next read through the cache, which may have room by then."""
        self._read.clear()


def bring_into_cache(path: str, offset: int, scratch: memoryview) -> None:
    """Reads as many bytes as `scratch` has, unless the system can say that it has them already."""
    with open(path, "rb", buffering=0) as stream:
        with contextlib.suppress(OSError, AttributeError):
            if sys.platform == "linux" and _is_cached(stream.fileno(), offset, len(scratch)):
                return
        _through_cache(stream, scratch, offset)


def _through_cache(stream: BinaryIO, buffer: memoryview, offset: int) -> int:
    done = 0
    stream.seek(offset)
    while done < len(buffer) and (count := stream.readinto(buffer[done:])):  # type: ignore[attr-defined]
        done += count
    return done


def _around_cache(stream: BinaryIO, buffer: memoryview, offset: int) -> int:
    """Reads straight from the drive if the range is not cached and the system allows it."""
    done = 0
    if sys.platform == "linux":
        import fcntl

        file = stream.fileno()
        flags = fcntl.fcntl(file, fcntl.F_GETFL)
        # A real fault shows again in the plain read that follows.
        with contextlib.suppress(OSError, AttributeError):
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)  # what follows will be read directly
            if len(buffer) >= _MIN_DIRECT_BYTES and not _is_cached(file, offset, len(buffer)):
                fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
                done = _directly(file, buffer, offset)
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
    return done


def _is_cached(file: int, offset: int, size_bytes: int) -> bool:
    """Asking for a page brings it in, so each call asks for another."""
    try:
        os.preadv(file, [bytearray(1)], offset + time.perf_counter_ns() * 7919 % size_bytes, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    return True


def _directly(file: int, buffer: memoryview, offset: int) -> int:
    """Through a buffer of whole pages, because a tensor may start anywhere in its file."""
    done, pages = 0, numpy.empty(_PIECE_BYTES + _BLOCK_BYTES, numpy.uint8)
    piece = pages[-pages.ctypes.data % _BLOCK_BYTES :]
    while done < len(buffer):
        skipped = (offset + done) % _BLOCK_BYTES
        wanted = min(len(buffer) - done, _PIECE_BYTES - skipped)
        blocks = -(-(skipped + wanted) // _BLOCK_BYTES) * _BLOCK_BYTES
        if os.preadv(file, [piece[:blocks].data], offset + done - skipped) < skipped + wanted:
            break
        numpy.asarray(buffer)[done : done + wanted] = piece[skipped : skipped + wanted]
        done += wanted
    return done

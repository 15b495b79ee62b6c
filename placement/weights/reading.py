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


def read_range(stream: BinaryIO, buffer: memoryview, offset: int, is_repeat: bool) -> int:
    """Returns the bytes read, which are fewer only if the file ends.

    `is_repeat` says that this run has read the range before. If it has left the file cache since, the cache
    is too small for the model. Filling it again would cost the processor more than the read does, and push
    out the part that is still there.
    """
    done = _around_cache(stream, buffer, offset) if is_repeat else 0
    stream.seek(offset + done)
    while done < len(buffer) and (count := stream.readinto(buffer[done:])):  # type: ignore[attr-defined]
        done += count
    return done


def bring_into_cache(path: str, offset: int, scratch: memoryview) -> None:
    """Reads as many bytes as `scratch` has, unless the system can say that it has them already."""
    with open(path, "rb", buffering=0) as stream:
        with contextlib.suppress(OSError, AttributeError):
            if sys.platform == "linux" and _is_cached(stream.fileno(), offset, len(scratch)):
                return
        read_range(stream, scratch, offset, is_repeat=False)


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

"""One model file, read with plain reads.

It is never mapped: a mapped file that gets cut short kills the process, mapping can fail on Windows, and
mapped pages count against the process. No handle stays open either, so users can move or delete it.
"""

import os
import threading
from dataclasses import dataclass

from ..errors import StagehandError
from .safetensors_header import BadHeader, read_header

SUFFIXES = (".safetensors", ".sft")


@dataclass(frozen=True)
class Identity:
    size_bytes: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Identity":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


class WeightFile:
    def __init__(self, path: str, name: str) -> None:
        self.path = path
        self.name = name
        self.bytes_read = 0
        self._counting = threading.Lock()
        if not path.lower().endswith(SUFFIXES):
            raise StagehandError(
                f"{name} is not a .safetensors or .sft file, and Stagehand reads only those. "
                "Choose the model's safetensors version, or load this one with a stock loader.",
                "bad_file",
            )
        try:
            with open(path, "rb") as stream:
                self.identity = Identity.of(os.fstat(stream.fileno()))
                self.header = read_header(stream, self.identity.size_bytes)
        except BadHeader as fault:
            raise StagehandError(f"{name} cannot be read: {fault}. Download it again.", "bad_file") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        done = 0
        try:
            with open(self.path, "rb", buffering=0) as stream:
                stream.seek(offset)
                while done < len(buffer) and (count := stream.readinto(buffer[done:])):
                    done += count
                # Checked last, to catch a change during the read too.
                unchanged = Identity.of(os.fstat(stream.fileno())) == self.identity
        except OSError as error:
            raise self._unreadable(error) from None
        if done < len(buffer) or not unchanged:
            raise StagehandError(
                f"{self.name} was replaced or cut short while Stagehand was using it. "
                "Queue the workflow again to load the file as it is now.",
                "bad_file",
            )
        with self._counting:
            self.bytes_read += done

    def _unreadable(self, error: OSError) -> StagehandError:
        return StagehandError(
            f"{self.name} cannot be read: {error.strerror or error}. Check that the file is still there, "
            "that its drive is connected and that ComfyUI may read it, then queue the workflow again.",
            "bad_file",
        )

"""A model's file or files, read with plain reads.

None is ever mapped: a mapped file that gets cut short kills the process, mapping can fail on Windows, and
mapped pages count against the process. No handle stays open either, so users can move or delete it.
"""

import errno
import hashlib
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import BinaryIO, NamedTuple

import torch

from ..caches import CacheId, Caches
from ..errors import StagehandError
from ..units import MIB
from . import gguf_header, gguf_names, pickle_header, safetensors_header
from .foreign_formats import refuse_a_foreign_format
from .header import BadHeader, Header, TensorEntry
from .identity import Identity
from .members import TINY_VAES, Member, members_of, tiny_vae_name
from .reading import RangeReader

_READERS = {
    **dict.fromkeys((".safetensors", ".sft"), safetensors_header.read_header),
    ".gguf": gguf_header.read_header,
    **dict.fromkeys((".ckpt", ".pt", ".pth", ".bin", ".pkl", ".pt2"), pickle_header.read_header),
}
# Metadata that trainers and mergers write, and that no loader reads.
_REMARKS = ("modelspec.", "ss_", "sd_merge", "format", "prompt", "workflow")
_MAX_BLOB_BYTES = 64 * MIB
_HEADERS = CacheId[Header](64)
_LAYOUTS = CacheId[bytes](64)
_FAULTS: ContextVar[list[StagehandError]] = ContextVar("stagehand_read_faults")
_KEPT_OPEN: ContextVar["_OpenFiles | None"] = ContextVar("stagehand_open_files", default=None)


class Extent(NamedTuple):
    path: str
    offset: int
    size_bytes: int


@contextmanager
def raising_read_faults() -> Iterator[None]:
    """Raises a failed read, which torch would reword and ComfyUI's detection take for an answer."""
    faults: list[StagehandError] = []
    token = _FAULTS.set(faults)
    try:
        yield
    except Exception:
        if not faults:
            raise
    finally:
        _FAULTS.reset(token)
    if faults:
        raise faults[0]


class _OpenFiles(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._streams: dict[tuple[WeightFile, Member], BinaryIO] = {}

    def stream_of(self, file: "WeightFile", member: Member) -> BinaryIO:
        if (file, member) not in self._streams:
            self._streams[file, member] = self.enter_context(file._unchanged(member))
        return self._streams[file, member]


@contextmanager
def keeping_files_open() -> Iterator[None]:
    """Has this thread open each file once, which takes longer than reading a small tensor.

    A file is checked for changes as the block ends, so what was read must not be used before.
    """
    with _OpenFiles() as files:
        token = _KEPT_OPEN.set(files)
        try:
            yield
        finally:
            _KEPT_OPEN.reset(token)


class WeightFile:
    def __init__(self, path: str, name: str, caches: Caches | None = None) -> None:
        self.caches = caches or Caches()
        self.path = path
        self.name = name
        self.bytes_read = 0
        self.reader = RangeReader()
        self._lock = threading.RLock()
        self._identities: dict[Member, Identity] = {}
        self._members: dict[str, Member] = {}  # by tensor
        self._loaded: dict[Member, dict[str, torch.Tensor]] = {}
        self.header = self._joined_header()
        self.identity = tuple(self._identities.values())
        self.size_bytes = sum(each.size_bytes for each in self.identity)
        # What stays in RAM from its first use, because it cannot be read piece by piece.
        entries = self.header.entries.values()
        self.unstreamable_bytes = sum(each.size_bytes for each in entries if each.offset is None)

    def read_into(self, tensor: str, buffer: memoryview, offset: int) -> None:
        """Fills the buffer from the file that has that tensor."""
        member, kept = self._members[tensor], _KEPT_OPEN.get()
        try:
            if kept:
                with self._explained(self._name_of(member)):
                    done = self.reader.read(kept.stream_of(self, member), buffer, offset)
            else:
                with self._unchanged(member) as stream:
                    done = self.reader.read(stream, buffer, offset)
            if done < len(buffer):
                raise self._changed()
        except StagehandError as fault:
            _FAULTS.get([]).append(fault)
            raise
        with self._lock:
            self.bytes_read += done

    @cached_property
    def layout(self) -> Hashable:
        """Equal for files that differ only in their trained values and in what they say about themselves."""
        if self.unstreamable_bytes:
            return self.path, self.identity
        return self.caches[_LAYOUTS].get_or_make((self.path, self.identity), self._layout_digest)

    def _layout_digest(self) -> bytes:
        metadata = (self.header.metadata or {}).items()
        settings = sorted(each for each in metadata if not each[0].startswith(_REMARKS))
        digest = hashlib.sha256(repr((settings, self.header.architecture)).encode())
        for name, entry in self.header.entries.items():
            digest.update(repr((name, entry.dtype, entry.shape, entry.packing, entry.strides)).encode())
            if entry.value is not None:
                digest.update(entry.value.reshape(-1).view(torch.uint8).numpy().data)
            elif (
                len(entry.shape) < 2
                and not entry.dtype.is_floating_point
                and entry.size_bytes <= _MAX_BLOB_BYTES
            ):
                # A tokenizer, or the settings of a quantised layer.
                self.read_into(name, blob := memoryview(bytearray(entry.size_bytes)), entry.offset or 0)
                digest.update(blob)
        return digest.digest()

    def extent_of(self, tensor: str) -> Extent | None:
        """Where a tensor lies in its file, or None if it cannot be read by itself."""
        entry = self.header.entries[tensor]
        path = self._members[tensor].path
        return None if entry.offset is None else Extent(path, entry.offset, entry.span_bytes)

    def loaded(self, tensor: str) -> torch.Tensor:
        """Gives a tensor that has no offset, by loading all of its file."""
        member = self._members[tensor]
        with self._lock:
            if member not in self._loaded:
                with self._unchanged(member, buffering=-1) as stream:
                    tensors = pickle_header.load_whole(stream)
                self._loaded[member] = tensors
                self.bytes_read += self._identities[member].size_bytes
            return self._loaded[member][tensor.removeprefix(member.prefix)]

    def forget(self) -> None:
        with self._lock:
            self._loaded.clear()

    def _joined_header(self) -> Header:
        members = members_of(self.path)
        if len(members) > 1 and (absent := [each.path for each in members if not os.path.exists(each.path)]):
            more = f" and {len(absent) - 1} more" if absent[1:] else ""
            raise StagehandError(
                f"{self.name} is one of {len(members)} files that make a model, but "
                f"{os.path.basename(absent[0])}{more} cannot be found. Download them all into one folder.",
                "missing_file",
            )
        entries: dict[str, TensorEntry] = {}
        metadata: dict[str, str] = {}
        headers = [self._header_of(member) for member in members]
        for member, header in zip(members, headers, strict=True):
            metadata |= header.metadata or {}
            for name, entry in header.entries.items():
                if (first := self._members.setdefault(member.prefix + name, member)) is not member:
                    both = " and ".join(os.path.basename(each.path) for each in (first, member))
                    raise StagehandError(
                        f"{both} both hold {name!r:.80}, so they are not shards of one model. "
                        "Download them again.",
                        "bad_file",
                    )
                entries[member.prefix + name] = entry
        if (tiny := tiny_vae_name(self.path)) and (scales := TINY_VAES[tiny]):
            values = (TensorEntry.of(torch.tensor(each)) for each in scales)
            entries |= zip(("vae_scale", "vae_shift"), values, strict=True)
        if tiny == "taef2":
            metadata["tae_latent_channels"] = 128  # type: ignore[assignment]
        with self._explained(self.name):
            if (fields := headers[0].gguf_fields) is not None:  # only the first part has them all
                renamed = gguf_names.renamed(entries, fields)
                entries = {name: entry for name, (_, entry) in renamed.items()}
                self._members = {
                    name: self._members.get(old, members[0]) for name, (old, _) in renamed.items()
                }
            # Sorted, as the safetensors package lists them: some of ComfyUI's loaders depend on the order.
            refuse_a_foreign_format(joined := Header(dict(sorted(entries.items())), metadata or None, fields))
        return joined

    def _header_of(self, member: Member) -> Header:
        read = _READERS.get(os.path.splitext(member.path)[1].lower())
        with self._opened(member, buffering=-1) as stream:
            if read is None:
                raise BadHeader(f"its name ends in none of {', '.join(_READERS)}", "Choose another file")
            self._identities[member] = identity = Identity.of(member.path, os.fstat(stream.fileno()))
            return self.caches[_HEADERS].get_or_make(
                (member.path, identity), lambda: read(stream, identity.size_bytes)
            )

    @contextmanager
    def _unchanged(self, member: Member, buffering: int = 0) -> Iterator[BinaryIO]:
        with self._opened(member, buffering) as stream:
            try:
                yield stream
            finally:  # checked last, to catch a change during the read too
                if Identity.of(member.path, os.fstat(stream.fileno())) != self._identities[member]:
                    raise self._changed()

    @contextmanager
    def _opened(self, member: Member, buffering: int) -> Iterator[BinaryIO]:
        with self._explained(self._name_of(member)), open(member.path, "rb", buffering=buffering) as stream:
            yield stream

    def _name_of(self, member: Member) -> str:
        if member.path == self.path:
            return self.name
        return f"{os.path.basename(member.path)}, a part of {self.name},"

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadHeader as fault:
            raise StagehandError(f"{name} cannot be read: {fault}. {fault.way_out}.", "bad_file") from None
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(error.strerror) from None
            raise StagehandError(
                f"{name} cannot be read: {error.strerror or error}. Check that the file is still there, "
                "that its drive is connected and that ComfyUI may read it, then queue the workflow again.",
                "bad_file",
            ) from None

    def _changed(self) -> StagehandError:
        return StagehandError(
            f"{self.name} was replaced or cut short while Stagehand was using it. "
            "Queue the workflow again to load the file as it is now.",
            "bad_file",
        )

"""The table of a model file's tensors, whatever its format."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from ..units import MIB

MAX_HEADER_BYTES = 100 * MIB


class BadHeader(Exception):
    """`cause` finishes the sentence "<file> cannot be read: ..."."""

    def __init__(self, cause: str, way_out: str = "Download it again") -> None:
        super().__init__(cause)
        self.way_out = way_out


@dataclass(frozen=True)
class Packing:
    """A GGUF type that stores values in blocks."""

    name: str
    block_values: int
    block_bytes: int


@dataclass(frozen=True)
class TensorEntry:
    dtype: torch.dtype  # float32 if it is packed
    shape: tuple[int, ...]
    offset: int | None  # from the start of its file; None if only loading all of the file gives the values
    packing: Packing | None = None
    strides: tuple[int, ...] | None = None  # unless it is contiguous
    value: torch.Tensor | None = None  # of an entry that is made from the header, such as a tokenizer
    # Where a GGUF file does not have it as the model does:
    interleaved_heads: int = 0  # the rows of each head's two halves take turns
    added_rows: int = 0  # of zeros, after those that are stored
    is_absent: bool = False  # only its name and shape matter

    @property
    def size_bytes(self) -> int:
        count, packing = 0 if self.is_absent else math.prod(self.shape), self.packing
        return count // packing.block_values * packing.block_bytes if packing else count * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        """The bytes from its first element to its last, with any gaps."""
        if self.strides is None:
            return self.size_bytes
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @classmethod
    def of(cls, value: torch.Tensor) -> "TensorEntry":
        return cls(value.dtype, tuple(value.shape), 0, value=value)


@dataclass(frozen=True)
class Header:
    entries: dict[str, TensorEntry]
    metadata: dict[str, str] | None = None
    gguf_fields: Mapping[str, Any] | None = None  # but for arrays

    @property
    def is_gguf(self) -> bool:
        return self.gguf_fields is not None

    @property
    def architecture(self) -> str:
        return str((self.gguf_fields or {}).get("general.architecture", ""))


def check_spans(entries: Collection[TensorEntry], file_bytes: int) -> None:
    if not entries:
        raise BadHeader("it holds no tensors")
    spans = sorted((each.offset or 0, (each.offset or 0) + each.size_bytes) for each in entries)
    if any(end > next_start for (_, end), (next_start, _) in pairwise(spans)):
        raise BadHeader("its tensors overlap, so it is damaged")
    if spans[-1][1] > file_bytes:
        raise BadHeader(
            f"it has {file_bytes:,} of the {spans[-1][1]:,} bytes that its header lists, "
            "so the download did not finish"
        )


def is_countable(shape: Collection[int]) -> bool:
    """Whether torch can count the elements. A zero hides the other sizes from the byte count."""
    return len(shape) <= 64 and math.prod(size or 1 for size in shape) < 1 << 56


def something_else(start: bytes, kind: str) -> BadHeader:
    """Says what a file is that does not begin as its extension promises."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return BadHeader("it is empty")
    if text.startswith(b"version https://git-lfs"):
        return BadHeader("it is a Git LFS pointer, not the weights themselves")
    if start.startswith(b"GGUF") and kind != "GGUF":
        return BadHeader("it is a GGUF file under another name", "Rename it to end in .gguf")
    if start[8:10] == b'{"' and kind != "safetensors":
        return BadHeader("it is a safetensors file under another name", "Rename it to end in .safetensors")
    if text.startswith(b"<"):
        return BadHeader("it is a saved web page, not the weights themselves")
    if not start.strip(b"\0"):
        return BadHeader("it begins with zeros, so the download did not finish")
    return BadHeader(f"it is not a {kind} file")

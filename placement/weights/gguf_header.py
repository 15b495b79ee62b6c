"""The table at the start of a GGUF file.

The `gguf` package supplies the types. Its reader maps the whole file, trusts every count, and takes seconds
over a tokenizer, so the bytes are read here.
"""

import math
import struct
from typing import Any, BinaryIO

import torch

from ..units import size_text
from .gguf_tokenizers import tokenizers_of
from .header import (
    MAX_HEADER_BYTES,
    BadHeader,
    Header,
    Packing,
    TensorEntry,
    check_spans,
    is_countable,
    something_else,
)

# By GGUF's number for each type of value.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_MAX_ITEMS = 1 << 20  # of tensors, keys or strings; the largest vocabularies have a quarter of that
_MAX_DEPTH = 2
# Converters store a tensor whose rows do not divide into blocks in another shape, and note the true one.
_TRUE_SHAPE = "comfy.gguf.orig_shape."


def read_header(stream: BinaryIO, file_bytes: int) -> Header:
    start = stream.read(32)
    if not start.startswith(b"GGUF"):
        raise something_else(start, "GGUF")
    stream.seek(4)
    reader = _Reader(stream, file_bytes)
    (version,) = reader.numbers("I")
    if version not in (2, 3):
        cause = "it is big-endian" if version in (2 << 24, 3 << 24) else f"it has GGUF version {version}"
        raise BadHeader(f"{cause}, and Stagehand reads versions 2 and 3, little-endian", "Get another build")
    tensor_count, key_count = reader.count(), reader.count()
    fields = {reader.text(): reader.value(*reader.numbers("I")) for _ in range(key_count)}
    rows: list[tuple[Any, ...]] = [
        (
            reader.text(),
            reader.numbers("Q", *reader.numbers("I"))[::-1],
            *reader.numbers("I"),
            *reader.numbers("Q"),
        )
        for _ in range(tensor_count)
    ]
    alignment = fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or len({row[0] for row in rows}) < len(rows):
        raise BadHeader("its header makes no sense, so it is damaged")
    data_offset = reader.position + -reader.position % alignment
    entries = {
        name: _entry(name, shape, fields.get(_TRUE_SHAPE + name, shape), code, data_offset + offset)
        for name, shape, code, offset in rows
    }
    if entries or "split.count" not in fields:  # the first part of a split model may have keys alone
        check_spans(entries.values(), file_bytes)
    metadata = {key: value for key, value in fields.items() if isinstance(value, str) and "." not in key}
    for name, tokenizer in tokenizers_of(fields).items():
        entries[name] = TensorEntry.of(torch.frombuffer(bytearray(tokenizer), dtype=torch.uint8))
    return Header(
        entries, metadata or None, {key: each for key, each in fields.items() if type(each) is not tuple}
    )


def _entry(name: str, stored: tuple[int, ...], shape: Any, code: int, offset: int) -> TensorEntry:
    try:
        import gguf
    except ImportError:
        way_out = "Run pip install -r requirements.txt in Stagehand's folder, with ComfyUI's Python"
        raise BadHeader("the gguf package is not installed", way_out) from None
    try:
        kind = gguf.GGMLQuantizationType(code)
        packing = Packing(kind.name, *gguf.GGML_QUANT_SIZES[kind])
    except (ValueError, KeyError):
        cause = f"{name!r:.80} has GGUF type {code}, which the gguf package does not know"
        raise BadHeader(cause, "Update that package, or download the file again") from None
    is_shape = isinstance(shape, tuple) and all(type(size) is int and size >= 0 for size in shape)
    fits = is_shape and is_countable(stored) and is_countable(shape) and math.prod(shape) == math.prod(stored)
    if not fits or (stored or (1,))[-1] % packing.block_values:
        raise BadHeader(f"its entry for {name!r:.80} makes no sense, so it is damaged")
    if kind.name in _PLAIN:
        return TensorEntry(_PLAIN[kind.name], shape, offset)
    if not hasattr(gguf.quants, kind.name):
        cause = f"{name!r:.80} is {kind.name}, which the gguf package cannot unpack"
        raise BadHeader(cause, "Get the model in another quantisation, such as Q8_0 or Q4_K")
    return TensorEntry(torch.float32, shape, offset, packing)


class _Reader:
    def __init__(self, stream: BinaryIO, file_bytes: int) -> None:
        self._stream, self._file_bytes, self.position = stream, file_bytes, stream.tell()

    def take(self, size_bytes: int) -> bytes:
        self.position += size_bytes
        if self.position > MAX_HEADER_BYTES:
            raise BadHeader(f"its header claims more than {size_text(MAX_HEADER_BYTES)}, so it is damaged")
        if self.position > self._file_bytes or len(data := self._stream.read(size_bytes)) < size_bytes:
            raise BadHeader("it ends inside its header, so the download did not finish")
        return data

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def count(self) -> int:
        if (count := int.from_bytes(self.take(8), "little")) > _MAX_ITEMS:
            raise BadHeader(f"its header lists more than {_MAX_ITEMS:,} of one thing, so it is damaged")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.text()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind != _ARRAY or depth == _MAX_DEPTH:
            raise BadHeader("its header has a value of no known type, so it is damaged")
        (inner,) = self.numbers("I")
        if inner in _NUMBERS:
            return self.numbers(_NUMBERS[inner], *self.numbers("Q"))
        return tuple(self.value(inner, depth + 1) for _ in range(self.count()))

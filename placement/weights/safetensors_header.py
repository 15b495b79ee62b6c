"""The table at the start of a safetensors file.

The `safetensors` package cannot read it without mapping the whole file, which fails on Windows when the
page file is small, and it does not tell offsets.
"""

import json
from typing import Any, BinaryIO

import torch

from ..units import size_text
from .header import (
    MAX_HEADER_BYTES,
    BadHeader,
    Header,
    TensorEntry,
    check_spans,
    is_countable,
    something_else,
)

_DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_DTYPES = {code: getattr(torch, name) for code, name in _DTYPE_NAMES.items() if hasattr(torch, name)}


def read_header(stream: BinaryIO, file_bytes: int) -> Header:
    start = stream.read(32)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 10 or start[8:9] != b"{":
        raise something_else(start, "safetensors")
    if length > MAX_HEADER_BYTES:
        raise BadHeader(f"its header claims more than {size_text(MAX_HEADER_BYTES)}, so it is damaged")
    if 8 + length > file_bytes:
        raise BadHeader("it ends inside its header, so the download did not finish")
    stream.seek(8)
    try:
        table = json.loads(stream.read(length))
    except (ValueError, RecursionError):
        raise BadHeader("its header is not valid JSON, so it is damaged") from None

    metadata = table.pop("__metadata__", None)
    entries = {name: _entry(name, fields, 8 + length) for name, fields in table.items()}
    check_spans(entries.values(), file_bytes)
    return Header(entries, metadata if isinstance(metadata, dict) else None)


def _entry(name: str, fields: Any, data_offset: int) -> TensorEntry:
    damaged = BadHeader(f"its entry for {name!r} makes no sense, so it is damaged")
    try:
        code, shape, (begin, end) = str(fields["dtype"]), tuple(fields["shape"]), fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise damaged from None
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, begin, end)):
        raise damaged
    if code not in _DTYPES:
        raise BadHeader(f"{name!r} has the dtype {code}, which this version of torch does not have")
    entry = TensorEntry(_DTYPES[code], shape, data_offset + begin)
    if entry.size_bytes != end - begin or not is_countable(shape):
        raise damaged
    return entry

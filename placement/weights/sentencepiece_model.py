"""A SentencePiece model from the vocabulary in a GGUF header.

It is a protobuf message of a few plain fields, written by hand because ComfyUI does not bring protobuf.
"""

import struct
from collections.abc import Mapping
from typing import Any

_BYTE_PIECE = 6  # GGUF and SentencePiece number the kinds of piece alike
_UNIGRAM = 1


def model_bytes(vocabulary: Mapping[str, Any]) -> bytes:
    """Writes a SentencePiece model. `vocabulary` has the `tokenizer.ggml` keys, less that prefix."""
    pieces = [each.encode(errors="surrogateescape") for each in vocabulary["tokens"]]
    kinds = vocabulary["token_type"]
    rows = zip(pieces, vocabulary["scores"], kinds, strict=True)
    listed = (
        _field(1, _field(1, piece) + _field(2, float(score)) + _field(3, kind)) for piece, score, kind in rows
    )
    end_piece = pieces[vocabulary["eos_token_id"]]
    trainer = _field(3, _UNIGRAM) + _field(35, _BYTE_PIECE in kinds) + _field(47, end_piece)
    normalizer = (
        _field(2, bytes(each & 0xFF for each in vocabulary.get("precompiled_charsmap", ())))
        + _field(3, bool(vocabulary.get("add_space_prefix", True)))
        + _field(4, bool(vocabulary.get("remove_extra_whitespaces", True)))
    )
    return b"".join((*listed, _field(2, trainer), _field(3, normalizer)))


def _field(number: int, value: bytes | float) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 5) + struct.pack("<f", value)


def _varint(value: int) -> bytes:
    return bytes((value,)) if value < 0x80 else bytes((value & 0x7F | 0x80,)) + _varint(value >> 7)

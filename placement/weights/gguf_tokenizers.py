"""The tokenizers that ComfyUI wants in a text encoder's file, from the vocabulary in a GGUF header."""

import base64
import json
import struct
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

SENTENCEPIECE, TEKKEN = "spiece_model", "tekken_model"  # as tensors

# GGUF and SentencePiece number the kinds of piece alike.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_UNIGRAM, _BPE = 1, 2
# GPT-2's vocabularies write printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTES = {chr(each): each for each in _PRINTABLE} | {
    chr(256 + number): each for number, each in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def tokenizers_of(fields: Mapping[str, Any]) -> dict[str, bytes]:
    """None or one. A model that needs one and has no whole one is refused later."""
    prefix = "tokenizer.ggml."
    vocabulary = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    try:
        if vocabulary.get("pre") == "tekken":
            return {TEKKEN: _tekken(vocabulary)}
        return {SENTENCEPIECE: _sentencepiece(vocabulary)} if vocabulary["model"] in ("t5", "llama") else {}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _tekken(vocabulary: Mapping[str, Any]) -> bytes:
    """Mistral's JSON. Its special tokens come first, and the ranks of the others start again at 0."""
    tokens = vocabulary["tokens"]
    count = len(list(takewhile(lambda kind: kind != _NORMAL, vocabulary["token_type"])))
    spelt = (base64.b64encode(bytes(map(_BYTES.__getitem__, each))).decode() for each in tokens[count:])
    tekken = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": count},
        "special_tokens": [{"rank": rank, "token_str": each} for rank, each in enumerate(tokens[:count])],
        "vocab": [{"rank": rank, "token_bytes": each} for rank, each in enumerate(spelt)],
    }
    return json.dumps(tekken).encode()


def _sentencepiece(vocabulary: Mapping[str, Any]) -> bytes:
    """A protobuf message of a few plain fields, written by hand because ComfyUI does not bring protobuf."""
    is_unigram = vocabulary["model"] == "t5"
    tokens, kinds = (
        (vocabulary["tokens"], vocabulary["token_type"]) if is_unigram else _as_trained(vocabulary)
    )
    pieces = [each.encode(errors="surrogateescape") for each in tokens]
    rows = zip(pieces, vocabulary["scores"], kinds, strict=True)
    listed = (
        _field(1, _field(1, piece) + _field(2, float(score)) + _field(3, kind)) for piece, score, kind in rows
    )
    trainer = _field(3, _UNIGRAM if is_unigram else _BPE) + _field(35, _BYTE in kinds)
    trainer += _field(47, pieces[vocabulary["eos_token_id"]])
    trainer += b"" if is_unigram else _field(46, pieces[vocabulary["bos_token_id"]])
    normalizer = (
        _field(2, bytes(each & 0xFF for each in vocabulary.get("precompiled_charsmap", ())))
        + _field(3, bool(vocabulary.get("add_space_prefix", True)))
        + _field(4, bool(vocabulary.get("remove_extra_whitespaces", is_unigram)))
    )
    return b"".join((*listed, _field(2, trainer), _field(3, normalizer)))


def _as_trained(vocabulary: Mapping[str, Any]) -> tuple[list[str], list[int]]:
    """The converter makes Gemma's markup and its unknown piece controls, and spells out runs of spaces."""
    controls = {vocabulary.get(f"{name}_token_id") for name in ("bos", "padding")}
    tokens, kinds = [], []
    for number, (token, kind) in enumerate(zip(vocabulary["tokens"], vocabulary["token_type"], strict=True)):
        if number == vocabulary.get("unknown_token_id"):
            kind = _UNKNOWN
        elif kind == _CONTROL and number not in controls and token != "<eos>":
            kind = _USER_DEFINED
        tokens.append(token.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") if kind == _USER_DEFINED else token)
        kinds.append(kind)
    return tokens, kinds


def _field(number: int, value: bytes | float) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 5) + struct.pack("<f", value)


def _varint(value: int) -> bytes:
    return bytes((value,)) if value < 0x80 else bytes((value & 0x7F | 0x80,)) + _varint(value >> 7)

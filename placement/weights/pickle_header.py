"""The tensors in a file from `torch.save`, by torch's weights-only load, which runs none of its code."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

import torch

from ..units import size_text
from .header import MAX_HEADER_BYTES, BadHeader, Header, TensorEntry, something_else

_LOCAL_HEADER_BYTES = 30
# An upscaler's file may have several. The library that loads it takes the first of these.
_UPSCALERS_TABLES = ("model_state_dict", "params_ema", "params-ema", "params", "model", "net")


def read_header(stream: BinaryIO, file_bytes: int) -> Header:
    start = stream.read(32)
    if not start.startswith((b"PK\x03\x04", b"\x80")):
        raise something_else(start, "PyTorch")
    with _explained():
        records = _plain_records(stream, file_bytes) if start.startswith(b"PK") else {}
        stream.seek(0)
        # The format from before 2020 is read to its end, unless a newer torch is told not to.
        is_old = not start.startswith(b"PK")
        with torch.serialization.skip_data() if is_old and torch.__version__ >= "2.7" else nullcontext():
            tensors = _tensors(torch.load(stream, map_location="meta", weights_only=True))
    if not tensors:
        raise BadHeader("it holds no tensors by name", "Choose a model's checkpoint or state dict")
    entries = {name: _entry(tensor, records) for name, tensor in tensors.items()}
    if any(entry.offset is None for entry in entries.values()):
        entries = {name: TensorEntry(entry.dtype, entry.shape, None) for name, entry in entries.items()}
    storages = {each._cdata: each.nbytes() for each in map(torch.Tensor.untyped_storage, tensors.values())}
    if is_old and sum(storages.values()) > file_bytes:
        raise BadHeader("it is smaller than its tensors, so the download did not finish")
    return Header(entries)


def load_whole(stream: BinaryIO) -> dict[str, torch.Tensor]:
    with _explained():
        return _tensors(torch.load(stream, map_location="cpu", weights_only=True))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with torch._C.DisableTorchFunction():  # a model may be being built around placeholders
            yield
    except (BadHeader, OSError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        if "Unsupported global" not in str(error):
            raise BadHeader("its table of tensors is damaged") from None
        cause = "it holds Python objects besides weights, and loading those could run any code"
        raise BadHeader(cause, "Get the model's safetensors version") from None
    except Exception as error:  # torch and zipfile have many kinds for a damaged file
        raise BadHeader(f"it is damaged, or the download did not finish ({type(error).__name__})") from None


def _tensors(loaded: Any) -> dict[str, torch.Tensor]:
    """Unwrapped as ComfyUI does it."""
    if isinstance(loaded, dict) and "state_dict" in loaded:
        loaded = loaded["state_dict"]
    elif (
        isinstance(loaded, dict)
        and len(loaded) == 1
        and isinstance(inner := next(iter(loaded.values())), dict)
    ):
        loaded = inner
    named = loaded.items() if isinstance(loaded, dict) else ()
    if not any(isinstance(each, torch.Tensor) for _, each in named):
        tables = (dict(named).get(name) for name in _UPSCALERS_TABLES)
        named = next((each.items() for each in tables if isinstance(each, dict)), ())
    return {name: each for name, each in named if isinstance(name, str) and isinstance(each, torch.Tensor)}


def _plain_records(stream: BinaryIO, file_bytes: int) -> dict[int, int]:
    """The sizes of the records that lie in the archive just as memory holds them, by offset."""
    with zipfile.ZipFile(stream) as archive:
        records = archive.infolist()
        for record in records:
            if record.filename.endswith(".pkl") and record.file_size > MAX_HEADER_BYTES:
                raise BadHeader(
                    f"its header claims more than {size_text(MAX_HEADER_BYTES)}, so it is damaged"
                )
        if any(
            each.filename.endswith("/byteorder") and archive.open(each).read(3) == b"big" for each in records
        ):
            return {}
    plain = {}
    for record in (each for each in records if each.compress_type == zipfile.ZIP_STORED):
        stream.seek(record.header_offset + _LOCAL_HEADER_BYTES - 4)
        lengths = (int.from_bytes(stream.read(2), "little") for _ in ("name", "extra"))
        offset = record.header_offset + _LOCAL_HEADER_BYTES + sum(lengths)
        if offset + record.file_size > file_bytes:
            raise BadHeader("its records lie outside it, so it is damaged")
        plain[offset] = record.file_size
    return plain


def _entry(tensor: torch.Tensor, records: dict[int, int]) -> TensorEntry:
    """Older torch does not say where a storage lies, and newer torch may only calculate it."""
    storage, shape = tensor.untyped_storage(), tuple(tensor.shape)
    skipped = tensor.storage_offset() * tensor.itemsize
    start = getattr(storage, "_checkpoint_offset", None)
    if start is None or start not in records:
        return TensorEntry(tensor.dtype, shape, None if tensor.numel() else 0)
    strides = None if tensor.is_contiguous() else tensor.stride()
    entry = TensorEntry(tensor.dtype, shape, start + skipped, strides=strides)
    if skipped + entry.span_bytes > records[start]:
        raise BadHeader("a tensor lies outside its record, so it is damaged")
    return entry

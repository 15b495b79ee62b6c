"""Recipes for a tensor's values. A source never changes and holds no weights until it is read."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy
import torch

from .file import WeightFile
from .header import Packing, TensorEntry
from .unpacking import unpack

_CAST_CHUNK_ELEMENTS = 1 << 20
_WIDE_CHUNK_ELEMENTS = 1 << 18  # which stay in the processor's cache
_MIN_WIDENED_ELEMENTS = 1 << 15  # below this, the second step costs more than the first saves


def _scratch(count: int, dtype: torch.dtype) -> torch.Tensor:
    """From plain malloc. glibc does not reuse torch's aligned blocks at once, so each reading thread's heap
    would grow by several, and no trim gives the end of such a heap back."""
    return torch.frombuffer(numpy.empty(max(1, count) * dtype.itemsize, numpy.uint8), dtype=dtype)


def _convert(values: torch.Tensor, out: torch.Tensor) -> None:
    """Torch casts float16 to other narrow floats faster by way of float32, and bfloat16 to float16 too.
    Float32 holds each of their values, so the rounding is the same."""
    dtypes = values.dtype, out.dtype
    is_narrow = all(each.is_floating_point and each.itemsize <= 2 for each in dtypes)
    if is_narrow and torch.float16 in dtypes and len(values) >= _MIN_WIDENED_ELEMENTS:
        wide = _scratch(min(len(values), _WIDE_CHUNK_ELEMENTS), torch.float32)
        for piece, target in zip(values.split(len(wide)), out.split(len(wide)), strict=True):
            target.copy_(wide[: len(piece)].copy_(piece))
    else:
        out.copy_(values)


class Source(ABC):
    reads_in_pieces = True  # False if any piece costs as much as the whole

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, file: WeightFile | None = None) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.file = file
        self.stored_names: tuple[str, ...] = ()  # the tensors of that file that it is made of
        self.size_bytes = math.prod(shape) * dtype.itemsize

    def read(self) -> torch.Tensor:
        """The values, which the caller must not write to."""
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(values.view(-1), 0)
        return values

    @abstractmethod
    def read_into(self, out: torch.Tensor, start: int) -> None:
        """Fills the flat host tensor `out` with the elements from `start` on."""

    def opened(self) -> Source:
        """The same values in a form that is cheap to read piece by piece."""
        return self


class Stored(Source):
    """Bytes in a model file."""

    def __init__(self, file: WeightFile, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype, file)
        self.stored_names = (name,)
        self._read_bytes = partial(file.read_into, name)
        self._offset = file.header.entries[name].offset or 0

    def read_into(self, out: torch.Tensor, start: int) -> None:
        if out.numel():
            buffer = out.view(torch.uint8).numpy().data
            self._read_bytes(buffer, self._offset + start * self.dtype.itemsize)


class Unpacked(Source):
    """The values of GGUF blocks. A slot holds `packed`, and unpacks it on the compute device."""

    def __init__(self, packed: Source, packing: Packing, shape: Sequence[int]) -> None:
        super().__init__(shape, torch.float32, packed.file)
        self.packed, self.packing, self.stored_names = packed, packing, packed.stored_names

    def read_into(self, out: torch.Tensor, start: int) -> None:
        size, block_bytes = self.packing.block_values, self.packing.block_bytes
        for done in range(0, out.numel(), _CAST_CHUNK_ELEMENTS):
            piece = out[done : done + _CAST_CHUNK_ELEMENTS]
            first, skipped = divmod(start + done, size)
            count = math.ceil((skipped + piece.numel()) / size)
            blocks = _scratch(count * block_bytes, torch.uint8)
            self.packed.read_into(blocks, first * block_bytes)
            piece.copy_(unpack(blocks, self.packing, self.dtype)[skipped : skipped + piece.numel()])


class Zeros(Source):
    """A weight that no file has supplied."""

    def read_into(self, out: torch.Tensor, start: int) -> None:
        out.view(torch.uint8).zero_()


class Held(Source):
    """Values that are in memory already."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor = tensor

    def read(self) -> torch.Tensor:
        return self.tensor

    def read_into(self, out: torch.Tensor, start: int) -> None:
        values = self.tensor.reshape(-1)[start : start + out.numel()]
        if type(values) is torch.Tensor and values.is_cpu and values.stride() == (1,):
            # torch is slower for narrow floats, and would start a team of threads for each reader.
            numpy.copyto(out.view(torch.uint8).numpy(), values.view(torch.uint8).numpy())
        else:
            out.copy_(values)


class Cast(Source):
    """Another source in another dtype, converted in small pieces so that it never exists twice."""

    def __init__(self, inner: Source, dtype: torch.dtype) -> None:
        super().__init__(inner.shape, dtype, inner.file)
        self.inner, self.reads_in_pieces = inner, inner.reads_in_pieces
        self.stored_names = inner.stored_names

    def read_into(self, out: torch.Tensor, start: int) -> None:
        inner = self.inner.opened()
        scratch = _scratch(min(out.numel(), _CAST_CHUNK_ELEMENTS), inner.dtype)
        for done in range(0, out.numel(), _CAST_CHUNK_ELEMENTS):
            piece = scratch[: out.numel() - done]
            inner.read_into(piece, start + done)
            _convert(piece, out[done : done + piece.numel()])

    def opened(self) -> Source:
        return Cast(self.inner.opened(), self.dtype)


class Derived(Source):
    """What a loader made of other sources, by slicing, joining or scaling them."""

    reads_in_pieces = False

    def __init__(
        self, like: torch.Tensor | Source, compute: Callable[[], torch.Tensor], inputs: Sequence[Source]
    ) -> None:
        super().__init__(like.shape, like.dtype, next((each.file for each in inputs if each.file), None))
        own = (each for each in inputs if each.file is self.file)
        self.stored_names = tuple(dict.fromkeys(name for each in own for name in each.stored_names))
        self._compute = compute

    def read(self) -> torch.Tensor:
        return self._compute()

    def read_into(self, out: torch.Tensor, start: int) -> None:
        self.opened().read_into(out, start)

    def opened(self) -> Source:
        return Held(self.read().contiguous())


class _Rows(Source):
    """A matrix whose rows are stored otherwise than the model has them. It may be of packed bytes."""

    def __init__(self, stored: Stored, entry: TensorEntry) -> None:
        self._stored, self._count, rows = stored, math.prod(stored.shape), entry.shape[0]
        self._row, self._heads = self._count // rows, entry.interleaved_heads
        shape = (stored.shape[0] // rows * (rows + entry.added_rows), *stored.shape[1:])
        super().__init__(shape, stored.dtype, stored.file)
        self.stored_names = stored.stored_names

    def read_into(self, out: torch.Tensor, start: int) -> None:
        if not self._heads:
            count = max(0, self._count - start)
            self._stored.read_into(out[:count], start)
            out[count:].zero_()
            return
        head = self._count // self._heads
        first, skipped = divmod(start, head)
        heads = _scratch(max(1, math.ceil((skipped + len(out)) / head)) * head, self.dtype)
        self._stored.read_into(heads, first * head)
        halves = heads.view(-1, head // self._row // 2, 2, self._row).transpose(1, 2)
        out.copy_(halves.reshape(-1)[skipped : skipped + len(out)])


def source_of(file: WeightFile, name: str) -> Source:
    entry = file.header.entries[name]
    if entry.is_absent:
        return Zeros(entry.shape, entry.dtype)
    shape, dtype = ((entry.size_bytes,), torch.uint8) if entry.packing else (entry.shape, entry.dtype)
    stored = Stored(file, name, shape, dtype)
    whole = _Rows(stored, entry) if entry.interleaved_heads or entry.added_rows else stored
    if entry.packing:
        rows = (entry.shape[0] + entry.added_rows,) if entry.shape else ()
        return Unpacked(whole, entry.packing, (*rows, *entry.shape[1:]))
    if entry.offset is None:
        return Derived(whole, lambda: file.loaded(name).detach().contiguous(), [whole])
    if (strides := entry.strides) is None:
        return whole
    span = Stored(file, name, (entry.span_bytes // entry.dtype.itemsize,), entry.dtype)
    return Derived(whole, lambda: span.read().as_strided(entry.shape, strides).contiguous(), [span])


def cast(source: Source, *dtypes: torch.dtype) -> Source:
    for dtype in dtypes:
        if dtype != source.dtype:
            source = Cast(source, dtype)
    return source


def uncast(source: Source) -> tuple[Source, list[torch.dtype]]:
    """The inverse of `cast`."""
    dtypes: list[torch.dtype] = []
    while isinstance(source, Cast):
        dtypes.insert(0, source.dtype)
        source = source.inner
    return source, dtypes

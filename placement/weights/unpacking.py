"""GGUF's blocks as values, computed where the blocks are, bit for bit as the `gguf` package gives them.

Every type is small integers in groups, with a scale for each group and perhaps an offset. A layout finds
those three in a table of blocks, one block a row.
"""

from collections.abc import Callable

import torch

from .header import Packing

Tensor = torch.Tensor
Groups = tuple[Tensor, Tensor, Tensor | None]  # the integers by block and group, the scales, the offsets

# The CPU is fastest when a piece stays in its cache, and a GPU when there are few kernels to launch.
_CPU_PIECE_VALUES, _GPU_PIECE_VALUES = 1 << 20, 1 << 23
_SCRATCH_BYTES_PER_VALUE = 8
_WORDS = ((8, torch.int64), (4, torch.int32), (2, torch.int16), (1, torch.uint8))


def unpack(
    packed: Tensor, packing: Packing, dtype: torch.dtype, allocate: Callable[[int], Tensor] | None = None
) -> Tensor:
    """Turns flat bytes into flat values, float32 before they are `dtype`. `allocate` gives RAM."""
    blocks = packed.view(-1, packing.block_bytes)
    size_bytes = len(blocks) * packing.block_values * dtype.itemsize
    memory = allocate(size_bytes) if allocate and packed.is_cpu else packed.new_empty(size_bytes)
    out = memory.view(dtype).view(-1, packing.block_values)
    step = (_CPU_PIECE_VALUES if packed.is_cpu else _GPU_PIECE_VALUES) // packing.block_values
    for piece, target in zip(blocks.split(step), out.split(step), strict=True) if len(blocks) else ():
        if packing.name not in _LAYOUTS:
            target.copy_(_through_the_package(piece, packing))
            continue
        integers, scales, offsets = _LAYOUTS[packing.name](piece)
        grouped = target.view(*scales.shape, -1)
        values = grouped if dtype == torch.float32 else torch.empty_like(grouped, dtype=torch.float32)
        values.copy_(integers.reshape(grouped.shape)).mul_(scales.unsqueeze(-1))
        if offsets is not None:
            values.add_(offsets.unsqueeze(-1))
        if values is not grouped:
            grouped.copy_(values)
    return out.view(-1)


def is_fast(packing: Packing) -> bool:
    return packing.name in _LAYOUTS


def scratch_bytes(count: int) -> int:
    """The most that unpacking so many values takes beside them."""
    return min(count, _GPU_PIECE_VALUES) * _SCRATCH_BYTES_PER_VALUE


def _through_the_package(blocks: Tensor, packing: Packing) -> Tensor:
    import gguf

    return torch.from_numpy(
        gguf.quants.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[packing.name])
    )


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].view(torch.float16).float()


def _fields(blocks: Tensor, start: int, stop: int, run: int, bits: int) -> Tensor:
    """Of each `run` bytes, the lowest `bits` of every byte come first, then the next lowest, and so on.

    Torch shifts single bytes slowly, so the widest word that the alignment allows is shifted instead.
    """
    data = blocks[:, start:stop].unflatten(1, (-1, run))
    sizes = (run, data.storage_offset(), blocks.shape[1])
    size, word = next(each for each in _WORDS if not any(size % each[0] for size in sizes))
    words, mask = data.view(word), int.from_bytes(bytes([(1 << bits) - 1] * size), "little")
    parts = [(words >> shift if shift else words) & mask for shift in range(0, 8, bits)]
    return torch.stack(parts, dim=2).view(torch.uint8).flatten(1)


def _joined(low: Tensor, high: Tensor, low_bits: int, zero: int = 0) -> Tensor:
    joined = low.add_(high, alpha=1 << low_bits).view(torch.int8)
    return joined.sub_(zero) if zero else joined


def _q8_0(blocks: Tensor) -> Groups:
    return blocks[:, 2:].view(torch.int8), _half(blocks, 0), None


def _q4_0(blocks: Tensor) -> Groups:
    return _fields(blocks, 2, 18, 16, 4).view(torch.int8).sub_(8), _half(blocks, 0), None


def _q4_1(blocks: Tensor) -> Groups:
    return _fields(blocks, 4, 20, 16, 4), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Tensor) -> Groups:
    return _joined(_fields(blocks, 6, 22, 16, 4), _fields(blocks, 2, 6, 1, 1), 4, 16), _half(blocks, 0), None


def _q5_1(blocks: Tensor) -> Groups:
    integers = _joined(_fields(blocks, 8, 24, 16, 4), _fields(blocks, 4, 8, 1, 1), 4)
    return integers, _half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: Tensor) -> Groups:
    scales, least = _fields(blocks, 0, 16, 16, 4).split(16, dim=1)
    return _fields(blocks, 16, 80, 32, 2), _half(blocks, 80) * scales, -_half(blocks, 82) * least


def _q3_k(blocks: Tensor) -> Groups:
    scales = _joined(_fields(blocks, 96, 104, 8, 4), _fields(blocks, 104, 108, 4, 2), 4, 32)
    integers = _joined(_fields(blocks, 32, 96, 32, 2), _fields(blocks, 0, 32, 32, 1), 2, 4)
    return integers, _half(blocks, 108) * scales, None


def _six_bit_groups(blocks: Tensor, integers: Tensor) -> Groups:
    """Four scales and four offsets have a byte each. The other eight are in the bits left over."""
    first, spare = blocks[:, 4:12], blocks[:, 12:16]
    later = torch.cat((spare & 15, spare >> 4), dim=1) | (first >> 6 << 4)
    scales, least = torch.stack((first & 63, later), dim=1).view(-1, 2, 2, 4).unbind(2)
    return integers, _half(blocks, 0) * scales.flatten(1), -_half(blocks, 2) * least.flatten(1)


def _q4_k(blocks: Tensor) -> Groups:
    return _six_bit_groups(blocks, _fields(blocks, 16, 144, 32, 4))


def _q5_k(blocks: Tensor) -> Groups:
    return _six_bit_groups(
        blocks, _joined(_fields(blocks, 48, 176, 32, 4), _fields(blocks, 16, 48, 32, 1), 4)
    )


def _q6_k(blocks: Tensor) -> Groups:
    integers = _joined(_fields(blocks, 0, 128, 64, 4), _fields(blocks, 128, 192, 32, 2), 4, 32)
    return integers, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


_LAYOUTS: dict[str, Callable[[Tensor], Groups]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}

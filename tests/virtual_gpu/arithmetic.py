"""Products, convolutions and attention, in float32 because CPUs are very slow at the narrow types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .hardware import Card

ALIGNMENT_BYTES = 64
WIDENED = {"mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "convolution", "scaled_dot_product_attention"}


def widened(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    dtypes = {arg.dtype for arg in args[:3] if isinstance(arg, torch.Tensor)}
    # Mixed types go to the CPU kernel as they are, which rejects them as CUDA does.
    narrow = dtypes in ({torch.float16}, {torch.bfloat16})

    def prepare(tensor: torch.Tensor) -> torch.Tensor:
        if narrow and tensor.dtype in dtypes:
            return tensor.float()
        # BLAS sums in another order when an operand is not aligned.
        return tensor.clone() if tensor.data_ptr() % ALIGNMENT_BYTES else tensor

    wide_args, wide_kwargs = tree_map_only(torch.Tensor, prepare, (args, kwargs))
    result = op(*wide_args, **wide_kwargs)
    return result.to(args[0].dtype) if narrow else result


def scaled_mm(card: Card, arguments: dict[str, Any]) -> torch.Tensor:
    """Both versions of torch's fp8 product, with one scale per tensor or per row."""
    if card.capability < (8, 9):
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9"
        )
    left, right = arguments["self"], arguments["mat2"]
    if right.shape[0] % 16 or right.shape[1] % 16:
        raise RuntimeError(f"mat2 shape {tuple(right.shape)} must be divisible by 16")
    result = left.float() @ right.float()
    for scale in (arguments["scale_a"], arguments["scale_b"]):
        result *= scale[0] if isinstance(scale, list) else scale
    if arguments.get("bias") is not None:
        result += arguments["bias"]
    return result.to(arguments.get("out_dtype") or left.dtype)

"""What torch's kernels take beside their operands, and how much arithmetic they do."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch

aten = torch.ops.aten

_ONEDNN_FROM = 20480  # values in the input's first four dimensions
# Torch's own allocator keeps a smaller convolution's workspace beside the one in use.
_GPU_WORKSPACES = 1.25
# By product, the position of its left operand.
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten._scaled_mm: 0, aten._int_mm: 0, aten.addmm: 1, aten.baddbmm: 1}


class Kernels(Enum):
    CPU = "cpu"
    GPU = "gpu"
    GPU_WITHOUT_CUDNN = "gpu without cuDNN"


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether this CPU has a fast convolution in that dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def cpu_unfolds(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether torch convolves such an input by writing out every window."""
    return not has_onednn(dtype) or (shape[0] == 1 and math.prod(shape[:4]) <= _ONEDNN_FROM)


def convolution_workspace(
    kernels: Kernels, inputs: int, weight_shape: Sequence[int], results: int, batch: int, cpu_unfolds: bool
) -> int:
    """The number of values that a convolution takes besides its result."""
    weights, has_window = math.prod(weight_shape), math.prod(weight_shape[2:]) > 1
    windows = results // weight_shape[0] * math.prod(weight_shape[1:])
    if kernels is Kernels.GPU:  # cuDNN holds reordered copies of the input and the result together
        return int(_GPU_WORKSPACES * (inputs + results)) + weights
    if kernels is Kernels.GPU_WITHOUT_CUDNN:  # the windows of one item at a time
        return windows // batch
    # oneDNN drops its copy of the input before it makes the result's.
    return windows if cpu_unfolds and has_window else max(inputs, results) + weights


def operations(func: Any, args: Sequence[Any], result: Any) -> int:
    """The multiplications and additions of a matrix product, a convolution or attention. Otherwise 0."""
    kind = func.overloadpacket
    if kind in _PRODUCTS:
        return int(2 * result.numel() * args[_PRODUCTS[kind]].shape[-1])
    if kind is aten.convolution:
        x, weight, is_transposed = args[0], args[1], args[6]
        return int(2 * (x if is_transposed else result).numel() * math.prod(weight.shape[1:]))
    if kind is aten.scaled_dot_product_attention:
        query, key = args[:2]
        return int(2 * (query.numel() + result.numel()) * key.shape[-2])
    return 0

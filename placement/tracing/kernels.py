"""What torch's convolution kernels take beside their operands."""

import math
from collections.abc import Sequence

import torch

_ONEDNN_FROM = 20480  # values in the input's first four dimensions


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


def convolution_workspace(inputs: int, weight_shape: Sequence[int], results: int, unfolds: bool) -> int:
    """In values. oneDNN and cuDNN work on reordered copies, and drop the input's before the result's."""
    if unfolds and math.prod(weight_shape[2:]) > 1:
        return results // weight_shape[0] * math.prod(weight_shape[1:])
    return max(inputs, results) + math.prod(weight_shape)

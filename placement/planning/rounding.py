"""Which casts a weight goes through, the same wherever it waits."""

from collections.abc import Iterable

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def rounding_steps(stored: torch.dtype, dtypes: Iterable[torch.dtype]) -> list[torch.dtype]:
    """The casts among `dtypes` that change values. The last one is the dtype to hold the weight in.

    A wider float holds a narrower one exactly, so widening can wait until the layer runs.
    """
    steps = []
    for dtype in dtypes:
        widens = dtype.is_floating_point and stored.is_floating_point and dtype.itemsize > stored.itemsize
        if dtype != stored and not widens:
            steps.append(dtype)
            stored = dtype
    return steps


def dtypes_for_weight(
    tier_dtypes: Iterable[torch.dtype], weight_dtype: torch.dtype, model_dtype: torch.dtype
) -> list[torch.dtype]:
    """The tier dtypes that apply to a weight, given the dtypes that ComfyUI built it and its model in.

    ComfyUI keeps sensitive layers in float32 and leaves some out of fp8; the tiers do the same.
    """
    if not weight_dtype.is_floating_point or (weight_dtype == torch.float32 != model_dtype):
        return []
    return [dtype for dtype in tier_dtypes if dtype not in FP8_DTYPES or weight_dtype in FP8_DTYPES]

"""How the player does the few operations that it cannot simply repeat, and what each takes meanwhile."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..tracing import kernels
from ..tracing.kernels import Kernels
from .rows import CONVOLUTIONS
from .tape import NamedWeight, Step

_ATTENTION = "scaled_dot_product_attention"
_ATTENTION_QUERIES = 512  # at a time, which bounds the scores should no fused kernel take them
_WIDE = 4  # bytes in a float32

Statistics = tuple[torch.Tensor, torch.Tensor]  # each group's mean and variance


def run(step: Step, func: Any, arguments: dict[str, Any], device: torch.device) -> Any:
    if arguments.get("device") is not None:
        arguments["device"] = device
    if step.name in (*CONVOLUTIONS, _ATTENTION) and _widens(step, device.type == "cpu"):
        arguments = {name: _widened(each) for name, each in arguments.items()}
    if step.name == _ATTENTION:
        return _attention(func, arguments)
    if step.name in CONVOLUTIONS and device.type == "cpu" and _calls_onednn(step):
        # Left to itself, torch takes a thin band for a small picture and writes out every window.
        x, weight = arguments["input"], arguments["weight"]
        sizes = (arguments.get(name) or step.get(name) for name in ("padding", "stride", "dilation"))
        each_axis = (list(size) * ((x.ndim - 2) // len(size)) for size in sizes)
        return torch.ops.aten.mkldnn_convolution(
            x.contiguous(), weight.contiguous(), arguments.get("bias"), *each_axis, step.get("groups")
        )
    return func(**arguments)


def passing_weights(step: Step) -> list[str]:
    """The weights that a step is done with when it returns. Other steps may give a view of theirs."""

    def taken_by(step: Step) -> Iterator[str]:
        for value in step.values():
            if isinstance(value.recipe, NamedWeight):
                yield value.recipe.name
            elif isinstance(value.recipe, Step):
                yield from taken_by(value.recipe)

    return list(taken_by(step)) if step.name in (*CONVOLUTIONS, "linear") else []


def statistics(bands: Iterable[torch.Tensor], groups: int) -> Statistics:
    """Works out a whole picture's statistics from its bands."""
    counts, means, squares = [], [], []
    for band in bands:
        values = band.reshape(band.shape[0], groups, -1).float()
        counts.append(values.shape[-1])
        means.append(values.mean(-1))
        squares.append((values - means[-1][..., None]).square_().sum(-1))
    weights = torch.tensor(counts, dtype=torch.float32, device=means[0].device)[:, None, None] / sum(counts)
    mean = (torch.stack(means) * weights).sum(0)
    between = ((torch.stack(means) - mean).square() * weights).sum(0)
    return mean, torch.stack(squares).sum(0) / sum(counts) + between


def group_norm(step: Step, arguments: dict[str, Any], whole: Statistics) -> torch.Tensor:
    x = arguments["input"]
    mean, variance = (each.repeat_interleave(x.shape[1] // step.get("num_groups"), 1) for each in whole)
    scale = (variance + step.get("eps")).rsqrt()
    if arguments.get("weight") is not None:
        scale = scale * arguments["weight"]
    shift = -mean * scale if arguments.get("bias") is None else arguments["bias"] - mean * scale
    shape = (*x.shape[:2], *[1] * (x.ndim - 2))
    return torch.addcmul(shift.view(shape), x, scale.view(shape))


def scratch_bytes(step: Step, operand_bytes: int, result_bytes: int, kernel_set: Kernels) -> tuple[int, int]:
    """Sizes the passing tensors and the kernel's own workspace, for the rows at hand."""
    itemsize, on_cpu = step.results[0].dtype.itemsize, kernel_set is Kernels.CPU
    wide = itemsize < _WIDE and (step.name == "group_norm" or _widens(step, on_cpu))
    inputs, results = operand_bytes // itemsize, result_bytes // itemsize
    copies = (inputs + results) * _WIDE if wide else 0
    if step.name == "group_norm":
        return copies, 0
    if step.name == _ATTENTION:
        *heads, queries, _ = step.get("query").shape
        scores = math.prod(heads) * min(queries, _ATTENTION_QUERIES) * step.get("key").shape[-2] * _WIDE
        return copies + result_bytes, 2 * scores
    if step.name not in CONVOLUTIONS:
        return 0, 0
    weight: Sequence[int] = step.get("weight").shape
    batch = step.results[0].shape[0]
    workspace = kernels.convolution_workspace(
        kernel_set, inputs, weight, results, batch, not _calls_onednn(step)
    )
    if wide:
        return copies + math.prod(weight) * _WIDE, workspace * _WIDE
    return 0, workspace * itemsize + operand_bytes  # rows cut from a larger tensor are copied first


def _widens(step: Step, on_cpu: bool) -> bool:
    """A CPU without 16-bit instructions is many times faster in float32, and rounds once either way."""
    dtype = step.results[0].dtype
    return on_cpu and dtype.itemsize < _WIDE and not kernels.has_onednn(dtype)


def _widened(argument: Any) -> Any:
    is_float = isinstance(argument, torch.Tensor) and argument.is_floating_point()
    return argument.float() if is_float else argument


def _calls_onednn(step: Step) -> bool:
    is_plain = len(step.get("input").shape) == len(step.get("weight").shape) and not isinstance(
        step.get("padding"), str
    )
    return is_plain and kernels.has_onednn(torch.float32)


def _attention(func: Any, arguments: dict[str, Any]) -> Any:
    """Some queries at a time. Each still sees every key."""
    if arguments.get("attn_mask") is not None or arguments.get("is_causal"):
        return func(**arguments)
    parts = arguments["query"].split(_ATTENTION_QUERIES, -2)
    return torch.cat([func(**arguments | {"query": part}) for part in parts], -2)

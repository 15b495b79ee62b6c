"""The rule of a linear or convolution layer. Each slice calls the module, so its format and patches hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .boxes import Box
from .expression import Expression, Needs, Rule


@dataclass(frozen=True)
class SlicedLayer:
    """A layer whose weights may be lent, so that no expression may keep them."""

    name: str
    module: Any
    is_stock: bool  # it computes what torch's module of its kind does, and nothing else sees its call
    has_plain_weight: bool  # so that some of its output features can be computed without the others


@dataclass(eq=False)
class LayerCall(Rule):
    layer: SlicedLayer
    call: Callable[[torch.Tensor], torch.Tensor]
    dtype: torch.dtype


class _Linear(LayerCall):
    def widened(self, box: Box) -> Box:
        return box if self.layer.has_plain_weight else (*box[:-1], range(self.layer.module.out_features))

    def needs(self, box: Box) -> Needs:
        return [(0, (*box[:-1], range(self.layer.module.in_features)))]

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        if len(box[-1]) == self.layer.module.out_features:
            return self.call(parts[0]).to(self.dtype)
        with _OnlyFeatures(parts[0], box[-1]):
            return self.call(parts[0]).to(self.dtype)


class _OnlyFeatures(TorchFunctionMode):
    """Spares a fused projection its queries while keys are wanted, and its keys afterwards."""

    def __init__(self, x: torch.Tensor, features: range) -> None:
        super().__init__()
        self._x, self._rows = x, slice(features.start, features.stop)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and args[0] is self._x:
            args = (args[0], *(each if each is None else each[self._rows] for each in args[1:]))
        return func(*args, **(kwargs or {}))


class _Convolution(LayerCall):
    def widened(self, box: Box) -> Box:
        return (box[0], range(self.layer.module.out_channels), *box[2:])

    def needs(self, box: Box) -> Needs:
        module = self.layer.module
        windows = zip(box[2:], module.stride, module.kernel_size, strict=True)
        under = (range(at.start * stride, (at.stop - 1) * stride + size) for at, stride, size in windows)
        return [(0, (box[0], range(module.in_channels), *under))]

    def compute(self, box: Box, parts: list[torch.Tensor]) -> torch.Tensor:
        return self.call(parts[0]).to(self.dtype)


def layer_call(
    layer: SlicedLayer, call: Callable[[torch.Tensor], torch.Tensor], x: Expression
) -> Expression | None:
    """None for a layer that needs all of its input."""
    module = layer.module
    if not layer.is_stock:
        return None
    if hasattr(module, "in_features"):
        if x.shape[-1:] != (module.in_features,):
            return None
        return Expression((*x.shape[:-1], module.out_features), x.dtype, _Linear(layer, call, x.dtype), [x])
    is_padded = isinstance(module.padding, str) or any(module.padding)
    if module.transposed or is_padded or max(module.dilation) > 1 or len(x.shape) != len(module.stride) + 2:
        return None
    windows = zip(x.shape[2:], module.stride, module.kernel_size, strict=True)
    shape = (x.shape[0], module.out_channels, *((n - size) // stride + 1 for n, stride, size in windows))
    if x.shape[1] != module.in_channels or min(shape) < 1:
        return None
    return Expression(shape, x.dtype, _Convolution(layer, call, x.dtype), [x])

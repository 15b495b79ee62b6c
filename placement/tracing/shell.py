"""A CPU tensor with a layout and no data. Torch's meta kernels work out the layouts of results.

Torch's own fake tensors do the same, at several times the cost for each operation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from ..devices.machine import CPU
from ..weights.placeholder import Placeholder

aten = torch.ops.aten

META = torch.device("meta")
Layout = tuple[Sequence[int], Sequence[int], int]  # shape, strides and offset

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Shell(torch.Tensor):
    _storage: torch.UntypedStorage  # on the meta device, and shared with its views

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, storage: torch.UntypedStorage, dtype: torch.dtype, layout: Layout) -> Shell:
        made: Any = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=CPU)
        made._storage = storage
        shell: Shell = made
        return shell

    @classmethod
    def of(cls, meta: torch.Tensor) -> Shell:
        return cls(meta.untyped_storage(), meta.dtype, layout_of(meta))

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._storage

    def data_ptr(self) -> int:
        raise RuntimeError("a weightless tensor has no memory to give to a kernel")

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"Shell({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented if has_packed(types) else result_of(func, args, kwargs or {})


def has_packed(types: Sequence[type]) -> bool:
    """Such a tensor, as ComfyUI's quantised one, takes the operation and comes back with its parts."""
    return any(each not in (torch.Tensor, torch.nn.Parameter, Shell, Placeholder) for each in types)


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def result_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the operation gives, as shells. Its operands may be any tensors."""
    if (quick := _pointwise(func, args, kwargs)) is not None:
        return quick
    operands: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the meta tensor's id

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        meta = _meta(tensor)
        operands[id(meta)] = meta, tensor
        return meta

    def from_meta(meta: torch.Tensor) -> torch.Tensor:
        if id(meta) not in operands:
            return Shell.of(meta)
        operand = operands[id(meta)][1]
        if isinstance(operand, Shell) and func._schema.is_mutable and layout_of(operand) != layout_of(meta):
            with torch._C._DisableTorchDispatch():
                operand.data = Shell.of(meta)
        return operand

    kwargs = {name: _mapped(to_meta, each) for name, each in kwargs.items()}
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs["device"] = META
    return _mapped(from_meta, _KERNELS.get(func, func)(*_mapped(to_meta, args), **kwargs))


def _pointwise(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The commonest case, for which torch's meta kernels are slow. One real element tells the dtype."""
    if torch.Tag.pointwise not in func.tags or func._schema.is_mutable or len(func._schema.returns) != 1:
        return None
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if kwargs or not tensors or not all(each.is_contiguous() and each.itemsize > 1 for each in tensors):
        return None
    shape = numpy.broadcast_shapes(*(each.shape for each in tensors))
    ones = _mapped(lambda each: torch.ones([1] * each.ndim, dtype=each.dtype, device=CPU), args)
    return Shell.of(torch.empty(shape, dtype=func(*ones).dtype, device=META))


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, each) for each in value)
    return value


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides, offset = layout_of(tensor)
    if isinstance(tensor, Shell):
        return torch.empty(0, dtype=tensor.dtype, device=META).set_(tensor._storage, offset, shape, strides)
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=META)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The fused kernels put the heads last in memory, so that joining them takes no copy."""
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError("the queries, keys and values of this attention do not match")
    if query.ndim != 4:
        return query.new_empty((*query.shape[:-1], value.shape[-1]))
    batch, heads, tokens, _ = query.shape
    return query.new_empty((batch, tokens, heads, value.shape[-1])).transpose(1, 2)


def _convolution(x: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor:
    """Real kernels keep the channels last if an operand has them so."""
    if x.shape[1] != (weight.shape[0] if args[4] else weight.shape[1] * args[6]):
        raise RuntimeError(f"a convolution by {tuple(weight.shape)} cannot take {x.shape[1]} channels")
    result: torch.Tensor = aten.convolution.default(x, weight, *args)
    is_last = any(each.stride(1) == 1 and not each.is_contiguous() for each in (x, weight))
    if is_last and x.ndim in _CHANNELS_LAST:
        return torch.empty_like(result, memory_format=_CHANNELS_LAST[x.ndim])
    return result


_KERNELS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.convolution.default: _convolution,
}

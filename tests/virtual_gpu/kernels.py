"""Replaces torch's CUDA kernels with ones that run on the host bytes behind each tensor.

Views, autograd, inference mode and tensor subclasses all sit above the kernels, so they stay torch's own.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import arithmetic, copies, pinning
from .hardware import Card, card_of, raise_queued_error
from .memory import allocation_of, enqueue, to_card, to_host
from .streams import current_stream

# These have no CUDA kernel of their own, but their shared one would call into the driver.
COMPOSITES = ["convolution", "scaled_dot_product_attention", "rms_norm", "batch_norm", "grid_sampler"]
# These touch no bytes, so torch's own kernels work.
METADATA_ONLY = {"is_set_to", "record_stream", "set_"}
TAKE_HOST_INDICES = {"index", "_index_put_impl_"}
WAIT_FOR_RESULT = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}

# Registrations last as long as their library object.
_libraries: list[torch.library.Library] = []


def register() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    kernels: dict[str, Callable[..., Any]] = {name: _Kernel(name) for name in _computing_ops()}
    kernels |= {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "copy_": copies.copy_,
        "_to_copy": copies.to_copy,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            library.impl(name, _hidden_from_modes(kernel), "CUDA", allow_override=True)
        library.impl("is_pinned", _hidden_from_modes(pinning.is_pinned), "CPU")
        library.impl("_pin_memory", _hidden_from_modes(pinning.pinned_copy), "CPU")


def _computing_ops() -> Iterator[str]:
    yield from COMPOSITES
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or base in METADATA_ONLY:
            continue
        aliases = [
            argument.alias_info for argument in torch._C._get_schema(f"aten::{base}", overload).returns
        ]
        if not any(alias and not alias.is_write for alias in aliases):
            yield name


def _hidden_from_modes(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            return kernel(*args, **kwargs)

    return call


class _Kernel:
    def __init__(self, name: str) -> None:
        self.name, _, self.overload = name.partition(".")

    @functools.cached_property
    def op(self) -> torch._ops.OpOverload:
        return getattr(getattr(torch.ops.aten, self.name), self.overload or "default")

    @functools.cached_property
    def parameters(self) -> list[str]:
        return [argument.name for argument in self.op._schema.arguments]

    @functools.cached_property
    def written(self) -> set[str]:
        return {argument.name for argument in self.op._schema.arguments if argument.is_write}

    @functools.cached_property
    def strict_tensors(self) -> list[str]:
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return []
        return [argument.name for argument in self.op._schema.arguments if str(argument.type) == "Tensor"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.parameters, args, strict=False)) | kwargs
        operands = [(name, tensor) for name, value in arguments.items() for tensor in _tensors_in(value)]
        card = self._common_card(operands, arguments.get("device"))
        if self.name != "_local_scalar_dense":
            raise_queued_error()

        hosts = {id(tensor): to_host(tensor) for _, tensor in operands if tensor.is_cuda}
        on_host = {name: _map(value, lambda t: hosts.get(id(t), t)) for name, value in arguments.items()}
        result = self._compute(card, on_host, len(args))

        reads = [tensor for name, tensor in operands if tensor.is_cuda and name not in self.written]
        writes = [tensor for name, tensor in operands if name in self.written]
        for tensor in writes:
            _follow_resize(tensor, hosts[id(tensor)])
        originals = {id(hosts[id(tensor)]): tensor for tensor in writes}

        def place(host: torch.Tensor) -> torch.Tensor:
            if id(host) in originals:
                return originals[id(host)]
            writes.append(to_card(host, card))
            return writes[-1]

        result = _map(result, place)
        stream = current_stream(card.index)
        enqueue(stream, self.name, reads, writes)
        if self.name in WAIT_FOR_RESULT:
            stream.synchronize()
        return result

    def _common_card(self, operands: list[tuple[str, torch.Tensor]], device: torch.device | None) -> Card:
        device = next((tensor.device for _, tensor in operands if tensor.is_cuda), device)
        for name, tensor in operands:
            is_scalar = tensor.dim() == 0 and name not in self.written
            is_index = name == "indices" and self.name in TAKE_HOST_INDICES
            if tensor.device != device and not (tensor.is_cpu and (is_scalar or is_index)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{device} and {tensor.device}! (argument {name} of {self.name})"
                )
        return card_of(device)

    def _compute(self, card: Card, arguments: dict[str, Any], positional_count: int) -> Any:
        if self.name in ("_scaled_mm", "_scaled_mm_v2") and not self.written:
            return arithmetic.scaled_mm(card, arguments)
        if "device" in self.parameters:
            arguments["device"] = torch.device("cpu")
        if "generator" in self.parameters and arguments.get("generator") is None:
            arguments["generator"] = card.generator
        for name in self.strict_tensors:
            # The dispatcher hands a wrapped number to Python as a number, and few ops take it back.
            if isinstance(arguments.get(name), int | float | complex):
                dtype = torch.result_type(arguments.get("self", 0), arguments.get("other", arguments[name]))
                arguments[name] = torch.tensor(arguments[name], dtype=dtype)
        args = [arguments.pop(name) for name in self.parameters[:positional_count]]
        if self.name in arithmetic.WIDENED and not self.written:
            return arithmetic.widened(self.op, *args, **arguments)
        return self.op(*args, **arguments)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, torch.Tensor)]


def _map(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map(item, convert) for item in value)
    return convert(value) if isinstance(value, torch.Tensor) else value


def _follow_resize(tensor: torch.Tensor, host: torch.Tensor) -> None:
    """An `out=` argument takes the shape of the result, and may outgrow its storage."""
    if host.untyped_storage().nbytes() != tensor.untyped_storage().nbytes():
        tensor.data = to_card(host, allocation_of(tensor).card)
    elif host.shape != tensor.shape:
        tensor.as_strided_(host.shape, host.stride(), host.storage_offset())


def _resize(tensor: torch.Tensor, size: list[int], **options: Any) -> torch.Tensor:
    _follow_resize(tensor, to_host(tensor).resize_(size, **options))
    return tensor


def _empty(size: list[int], *, device: torch.device, **options: Any) -> torch.Tensor:
    card = card_of(device)
    # Checked first, because the host would refuse a huge request with another error.
    card.require(math.prod(size) * (options.get("dtype") or torch.get_default_dtype()).itemsize)
    return to_card(torch.ops.aten.empty.memory_format(size, device=torch.device("cpu"), **options), card)


def _empty_strided(
    size: list[int], stride: list[int], *, device: torch.device, **options: Any
) -> torch.Tensor:
    return to_card(
        torch.empty_strided(size, stride, dtype=options.get("dtype"), device="cpu"), card_of(device)
    )

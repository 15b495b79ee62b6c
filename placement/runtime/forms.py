"""Taking a parameter apart into plain tensors, and putting it together again. A quantised one has several."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

Form = Callable[[Sequence[torch.Tensor]], torch.Tensor]  # makes a parameter or buffer of plain tensors


class Values(NamedTuple):
    """A slot's plain tensors on some device."""

    tensors: Sequence[torch.Tensor]
    merged_form: Form | None = None  # if they have the patch in them already


def leaves(tensor: Any) -> list[Any]:
    """The plain tensors inside a quantised one, or the tensor itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [tensor]


def form_of(like: Any, is_parameter: bool, requires_grad: bool) -> Form:
    """Gives the function that makes such a tensor from plain ones. It keeps none of its memory."""
    if not hasattr(like, "__tensor_flatten__"):
        return partial(_plain, is_parameter, requires_grad)
    names, context = like.__tensor_flatten__()
    unflatten, layout = type(like).__tensor_unflatten__, (like.shape, like.stride())

    def quantised(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        packed: torch.Tensor = unflatten(dict(zip(names, tensors, strict=True)), context, *layout)
        packed._is_param = is_parameter  # Parameter() would copy the scales
        return packed

    return quantised


def form_like(merged: torch.Tensor) -> Form:
    return form_of(merged, isinstance(merged, torch.nn.Parameter), requires_grad=False)


def _plain(is_parameter: bool, requires_grad: bool, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if not is_parameter:
        return tensors[0]
    return torch.nn.Parameter(tensors[0], requires_grad and torch.is_inference_mode_enabled())


def sizes_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [each.nbytes for each in tensors]


def written(buffer: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():  # the buffer may be an inference tensor
        return buffer.view(values.dtype).view(values.shape).copy_(values.detach())


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def is_private(tensor: torch.Tensor) -> bool:
    """Whether it is one run of bytes that is known to be no other tensor's."""
    use_count = getattr(torch._C, "_storage_Use_Count", None)  # before torch 2.8, only CUDA builds have it
    if not (use_count and tensor.is_contiguous()):
        return False
    storage = tensor.untyped_storage()
    return bool(use_count(storage._cdata) == 2)  # the tensor, and `storage`

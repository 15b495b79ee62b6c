"""A faster way to merge plain LoRAs, used only where it has given ComfyUI's own bits.

ComfyUI makes three temporaries of the weight's size, and their memory traffic takes longer than the
arithmetic. A streamed layer may pay that on every step. Here the same operations run on a few rows at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management as management
import torch

from ...caches import CacheId
from ...runtime.host_memory import empty_like
from ...runtime.slot import Merge, Slot
from .. import compat
from ..session.state import SESSION

_PIECE_VALUES = 1 << 21  # which stay in the processor's cache from one operation to the next
_MIN_VALUES = 1 << 16
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # fp8 is rounded at random
_AGREES = CacheId[bool](256)


class _Term(NamedTuple):
    up: torch.Tensor
    down: torch.Tensor
    scale: float


def accelerated(by_comfyui: Merge, patches: list[Any]) -> Callable[[Slot, torch.Tensor, bool], torch.Tensor]:
    """A merge that gives what `by_comfyui` gives, and takes the faster way where the patches allow it."""
    terms = _terms_of(patches)
    return lambda slot, weight, overwrite: _merged(weight, terms, overwrite, lambda: by_comfyui(slot, weight))


def _terms_of(patches: list[Any]) -> list[_Term]:
    """Empty unless every patch of the weight is a plain LoRA."""
    terms = []
    for strength, patch, *scope in patches:
        if getattr(patch, "name", "") != "lora" or scope != [1.0, None, None]:
            return []
        up, down, alpha, *extras = patch.weights
        if any(each is not None for each in extras) or min(up.ndim, down.ndim) < 2:
            return []
        scale = strength * (1.0 if alpha is None else alpha / down.shape[0])
        terms.append(_Term(up.flatten(1), down.flatten(1), scale))
    return terms


def _merged(
    weight: torch.Tensor, terms: list[_Term], may_overwrite: bool, by_comfyui: Callable[[], torch.Tensor]
) -> torch.Tensor:
    if not _suits(weight, terms):
        return by_comfyui()
    # A library picks its kernel, and so the last bits, by all of these.
    factors = (each for up, down, _ in terms for each in (up, down))
    layouts = ((each.shape, each.stride(), each.dtype, each.device) for each in factors)
    kind = weight.device, weight.dtype, torch.get_num_threads(), *layouts
    if agrees := SESSION.caches[_AGREES].get(kind):
        return _in_pieces(weight, _beside(weight, terms), weight if may_overwrite else _empty_like(weight))
    expected = by_comfyui()
    if agrees is None and not torch.equal(expected, weight):
        SESSION.caches[_AGREES].put(kind, _agrees(weight, _beside(weight, terms), expected))
    return expected


def _beside(weight: torch.Tensor, terms: list[_Term]) -> list[_Term]:
    """On the weight's device, in the dtype that ComfyUI multiplies them in."""
    cast = partial(management.cast_to_device, device=weight.device, dtype=torch.float32)
    return [_Term(cast(up), cast(down), scale) for up, down, scale in terms]


def _suits(weight: torch.Tensor, terms: list[_Term]) -> bool:
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.dtype in _DTYPES
    if not (terms and is_plain and (weight.is_cpu or weight.is_cuda) and weight.numel() >= _MIN_VALUES):
        return False
    shape = len(weight), weight.numel() // len(weight)
    fits = (shape == (len(up), down.shape[1]) and up.shape[1] == len(down) for up, down, _ in terms)
    return all(fits) and weight.is_contiguous()


def _agrees(weight: torch.Tensor, terms: list[_Term], expected: torch.Tensor) -> bool:
    """The products are compared too, because rounding to the weight's dtype hides most differences."""
    if not all(_has_one_product(term, _rows(weight)) for term in terms):
        return False
    return torch.equal(_in_pieces(weight, terms, _empty_like(weight)), expected)


def _has_one_product(term: _Term, rows: int) -> bool:
    """Whether it is the same in pieces as whole."""
    pieces = zip(term.up.split(rows), torch.mm(term.up, term.down).split(rows), strict=True)
    return all(torch.equal(torch.mm(up, term.down), whole) for up, whole in pieces)


def _empty_like(weight: torch.Tensor) -> torch.Tensor:
    return empty_like(weight) if weight.is_cpu else torch.empty_like(weight)


def _rows(weight: torch.Tensor) -> int:
    return max(16, _PIECE_VALUES * len(weight) // weight.numel() // 16 * 16)


def _in_pieces(weight: torch.Tensor, terms: list[_Term], out: torch.Tensor) -> torch.Tensor:
    dtype, step = compat.merging_dtype(weight.device), _rows(weight)
    source, target = (each.detach().view(len(weight), -1) for each in (weight, out))
    products = torch.empty_like(source[:step], dtype=torch.float32)
    sums = None if dtype == weight.dtype else torch.empty_like(products, dtype=dtype)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        total, result = source[rows], target[rows]
        product = products[: len(total)]
        if sums is not None:
            total = result = sums[: len(total)].copy_(total)
        for up, down, scale in terms:
            torch.mm(up[rows], down, out=product)
            total = torch.add(total, (product if scale == 1 else product.mul_(scale)).to(dtype), out=result)
        if sums is not None:
            target[rows] = total
    return torch.nn.Parameter(out, requires_grad=False)

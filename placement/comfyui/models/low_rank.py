"""A faster way to merge plain LoRAs on the CPU, used only where it has given ComfyUI's own bits.

ComfyUI makes three temporaries of the weight's size, and faulting them in takes longer than the arithmetic.
A streamed layer would pay that on every step. Here the same operations run on a few rows at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...caches import CacheId
from ...runtime.host_memory import empty_like
from ...runtime.slot import Merge, Slot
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
    terms = [_Term(up.float(), down.float(), scale) for up, down, scale in terms]
    # A library picks its kernel, and so the last bits, by all of these.
    layouts = ((up.shape, up.stride(), down.shape, down.stride()) for up, down, _ in terms)
    kind = weight.dtype, torch.get_num_threads(), *layouts
    if agrees := SESSION.caches[_AGREES].get(kind):
        return _in_pieces(weight, terms, weight if may_overwrite else empty_like(weight))
    expected = by_comfyui()
    if agrees is None and not torch.equal(expected, weight):
        SESSION.caches[_AGREES].put(kind, _agrees(weight, terms, expected))
    return expected


def _suits(weight: torch.Tensor, terms: list[_Term]) -> bool:
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.dtype in _DTYPES
    if not (terms and is_plain and weight.is_cpu and weight.numel() >= _MIN_VALUES):
        return False
    shape = len(weight), weight.numel() // len(weight)
    fits = (shape == (len(up), down.shape[1]) and up.shape[1] == len(down) for up, down, _ in terms)
    return all(fits) and weight.is_contiguous() and all(term.up.is_cpu for term in terms)


def _agrees(weight: torch.Tensor, terms: list[_Term], expected: torch.Tensor) -> bool:
    """The products are compared too, because rounding to the weight's dtype hides most differences."""
    for up, down, _ in terms:
        pieces = zip(up.split(_rows(weight)), torch.mm(up, down).split(_rows(weight)), strict=True)
        if not all(torch.equal(torch.mm(rows, down), whole) for rows, whole in pieces):
            return False
    return torch.equal(_in_pieces(weight, terms, empty_like(weight)), expected)


def _rows(weight: torch.Tensor) -> int:
    return max(16, _PIECE_VALUES * len(weight) // weight.numel() // 16 * 16)


def _in_pieces(weight: torch.Tensor, terms: list[_Term], out: torch.Tensor) -> torch.Tensor:
    step = _rows(weight)
    source, target = (each.detach().view(len(weight), -1) for each in (weight, out))
    scratch = [torch.empty_like(source[:step], dtype=torch.float32) for _ in range(2)]
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        total = source[rows]
        product, wide = (each[: len(total)] for each in scratch)
        result = target[rows] if weight.dtype == torch.float32 else wide
        if result is wide:
            total = wide.copy_(total)
        for up, down, scale in terms:
            torch.mm(up[rows], down, out=product)
            total = torch.add(total, product if scale == 1 else product.mul_(scale), out=result)
        if result is wide:
            target[rows] = wide
    return out if out is weight else torch.nn.Parameter(out, requires_grad=False)

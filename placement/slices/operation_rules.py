"""Which rule each torch operation has. One with none gets its operands whole, so a gap costs memory and never
changes the picture."""

from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import Any

import torch

from .arguments import Arguments, call_with, defaults_of
from .expression import Expression
from .part_rules import Axes, aligned, joined

aten = torch.ops.aten

# Its arguments have an expression for each tensor.
Build = Callable[[Any, Arguments, torch.Tensor], Expression | None]

# Not every version of torch tags these as pointwise.
_POINTWISE = {
    "_to_copy",
    "clone",
    "gelu",
    "hardswish",
    "leaky_relu",
    "masked_fill",
    "mish",
    "silu",
    "softplus",
}
_REDUCTIONS = {"amax", "amin", "linalg_vector_norm", "mean", "std", "sum", "var"}
# comfy-kitchen's. Each has a twin for queries and keys together, whose name lacks the 1.
_ROTATIONS = {"apply_rope1", "apply_rope_split_half1", "rms_rope1", "rms_rope_split_half1"}


@cache
def rule_for(func: Any) -> Build | None:
    """Gives what builds the operation's expression from its arguments and the layout of its result."""
    name = func.overloadpacket.__name__
    if func._schema.is_mutable or [str(each.type) for each in func._schema.returns] != ["Tensor"]:
        return None
    if torch.Tag.nondeterministic_seeded in func.tags:
        return None
    if func.namespace == "comfy_kitchen":
        return _rotation if name in _ROTATIONS else _last_axis if name in ("adaln", "rms_adaln") else None
    if func.namespace != "aten":
        return None
    if is_pointwise(func):
        return _pointwise
    if name in _REDUCTIONS:
        return _reduction
    return _BY_NAME.get(name)


def is_pointwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ in _POINTWISE


@cache
def can_grow(func: Any) -> bool:
    """Whether it is cheap, and its result can be larger than its operands."""
    has_rule = is_pointwise(func) and rule_for(func) is not None
    return has_rule or func is aten.repeat_interleave.self_int


@cache
def without_writing(func: Any) -> Any:
    """The pointwise operation that gives as a new tensor what this one writes."""
    name = func.overloadpacket.__name__
    twin = getattr(getattr(aten, name.removesuffix("_"), None), func._overloadname, None)
    is_twin = twin is not None and twin is not func and defaults_of(twin).keys() == defaults_of(func).keys()
    return twin if is_twin and is_pointwise(twin) else None


def repeated(tensor: torch.Tensor, times: list[int]) -> torch.Tensor:
    """`repeat`, from operations that have rules."""
    sizes = [1] * (len(times) - tensor.ndim) + list(tensor.shape)
    pairs = list(zip(times, sizes, strict=True))
    spread = tensor.reshape([n for size in sizes for n in (1, size)]).expand(
        [n for pair in pairs for n in pair]
    )
    return spread.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])


def rotated_apart(func: Any, given: Arguments) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Rotates queries and keys with a call each, since the keys are needed long before the queries."""
    name = func.overloadpacket.__name__ + "1"
    if func.namespace != "comfy_kitchen" or name not in _ROTATIONS or given.get("rot_dim"):
        return None
    single, (q, k, table, *_) = getattr(torch.ops.comfy_kitchen, name), given.values()
    if "q_scale" not in given:
        return single(q, table), single(k, table)
    k_scale = given["q_scale"] if given["k_scale"] is None else given["k_scale"]
    return single(q, table, given["q_scale"], given["epsilon"]), single(k, table, k_scale, given["epsilon"])


def _applied(
    func: Any,
    given: Arguments,
    made: torch.Tensor,
    whole: Container[int] = (),
    axes: Sequence[Axes] | None = None,
) -> Expression:
    operands = {name: each for name, each in given.items() if isinstance(each, Expression)}
    names, others = list(operands), {name: each for name, each in given.items() if name not in operands}

    def function(*parts: torch.Tensor) -> Any:
        return call_with(func, others | dict(zip(names, parts, strict=True)))

    return aligned(function, list(operands.values()), made.shape, made.dtype, whole, axes)


def _operands(given: Arguments) -> list[Expression]:
    return [each for each in given.values() if isinstance(each, Expression)]


def _pointwise(func: Any, given: Arguments, made: torch.Tensor) -> Expression:
    return _applied(func, given, made)


def _last_axis(func: Any, given: Arguments, made: torch.Tensor) -> Expression:
    return _applied(func, given, made, [made.ndim - 1])


def _norm(func: Any, given: Arguments, made: torch.Tensor) -> Expression:
    return _applied(func, given, made, range(made.ndim - len(given["normalized_shape"]), made.ndim))


def _along_dim(func: Any, given: Arguments, made: torch.Tensor) -> Expression | None:
    return _applied(func, given, made, [given["dim"] % made.ndim]) if made.ndim else None


def _pad(func: Any, given: Arguments, made: torch.Tensor) -> Expression:
    padded = {made.ndim - 1 - place // 2 for place, size in enumerate(given["pad"]) if size}
    return _applied(func, given, made, padded)


def _reduction(func: Any, given: Arguments, made: torch.Tensor) -> Expression | None:
    ndim = len(given["self"].shape)
    if not given.get("dim") or not ndim:
        return None
    reduced = {axis % ndim for axis in given["dim"]}
    kept = [axis for axis in range(ndim) if given["keepdim"] or axis not in reduced]
    axes = [None if axis in reduced else kept.index(axis) for axis in range(ndim)]
    return _applied(func, given, made, axes=[axes])


def _product(func: Any, given: Arguments, made: torch.Tensor) -> Expression | None:
    left, right = (len(each.shape) for each in _operands(given))
    if min(left, right) < 2:
        return None
    last = made.ndim - 1
    rows: Axes = [*range(made.ndim - left, last), None]
    return _applied(func, given, made, axes=[rows, [*range(made.ndim - right, last - 1), None, last]])


def _linear(func: Any, given: Arguments, made: torch.Tensor) -> Expression | None:
    if len(given["weight"].shape) != 2:
        return None
    last, bias = made.ndim - 1, given["bias"]
    axes: list[Axes] = [[*range(last), None], [last, None]]
    return _applied(
        func, given, made, axes=axes + ([range(made.ndim - len(bias.shape), made.ndim)] if bias else [])
    )


def _cat(func: Any, given: Arguments, made: torch.Tensor) -> Expression:
    return joined([each for each in given["tensors"] if each.numel], given["dim"] % made.ndim, made.dtype)


def _rotation(func: Any, given: Arguments, made: torch.Tensor) -> Expression | None:
    """The table has three axes of its own in place of the features."""
    x, table, *scale = _operands(given)
    last = made.ndim - 1
    shared = range(last - (len(table.shape) - 3), last)
    if shared.start < 0 or any(
        size not in (1, x.shape[at]) for size, at in zip(table.shape, shared, strict=False)
    ):
        return None
    if any(len(each.shape) != 1 for each in scale):
        return None
    axes: list[Axes] = [range(made.ndim), [*shared, None, None, None], *([None] for _ in scale)]
    return _applied(func, given, made, [last], axes)


_BY_NAME: dict[str, Build] = {
    "layer_norm": _norm,
    "rms_norm": _norm,
    "softmax": _along_dim,
    "cumsum": _along_dim,
    "glu": _along_dim,
    "constant_pad_nd": _pad,
    "matmul": _product,
    "bmm": _product,
    "mm": _product,
    "linear": _linear,
    "cat": _cat,
}

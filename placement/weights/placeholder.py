"""A tensor with a shape and a dtype but no data, which reads itself when its values are needed.

Views of a placeholder are placeholders, and a write through any of them is kept. While a model is being
built (see `deferring`), every other operation is put off too.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..devices.machine import CPU
from .source import Derived, Held, Source, Zeros, cast

aten = torch.ops.aten
View = Callable[[torch.Tensor], torch.Tensor]

DEFERRING: ContextVar[bool] = ContextVar("stagehand_deferring", default=False)

# Under `deferring`, even asking a tensor for its shape is a call into Python.
_unobserved = torch._C.DisableTorchFunction

_NEEDS_NO_VALUES = {
    aten.empty_like,
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.new_empty,
    aten.new_empty_strided,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
}


class Cell:
    """What a placeholder shares with its views, as real tensors share a storage."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def read(self, device: torch.device) -> torch.Tensor:
        return self.source.read().to(device)

    def export(self, device: torch.device) -> torch.Tensor:
        """The values for a kernel from outside torch, which must not reach those of the source."""
        return self.read(device).clone()

    def keep_for_pointer(self, values: torch.Tensor) -> bool:
        """Keeps exported values alive for as long as a pointer to them is used, if it can tell that."""
        return False

    def write(self, source: Source) -> None:
        self.source = source

    def replaced_by(self, source: Source) -> Cell:
        """Gives the cell after `parameter.data = ...`. Views taken earlier keep the old values."""
        return Cell(source)


class Placeholder(torch.Tensor):
    cell: Cell
    views: tuple[View, ...]
    exported: torch.Tensor | None  # keeps alive the memory behind `data_ptr`

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        cell: Cell,
        device: torch.device = CPU,
        like: torch.Tensor | None = None,
        views: tuple[View, ...] = (),
    ) -> Placeholder:
        """`like` gives the shape, strides and dtype where they are not plainly those of the cell."""
        with _unobserved():
            shape, dtype = (
                (cell.source.shape, cell.source.dtype) if like is None else (like.shape, like.dtype)
            )
            strides = None if like is None else like.stride()
            made: Any = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        made.cell, made.views, made.exported = cell, views, None
        placeholder: Placeholder = made
        return placeholder

    @property
    def source(self) -> Source:
        """The recipe as it stands now: later writes do not reach it."""
        root, views = self.cell.source, self.views
        return Derived(self, lambda: _through(views, root.read()), [root]) if views else root

    def read(self, device: torch.device | None = None) -> torch.Tensor:
        with _unobserved():  # or `deferring` would put off the read's own buffer
            return _through(self.views, self.cell.read(device or self.device))

    def alias(self, like: torch.Tensor, *views: View, device: torch.device | None = None) -> Placeholder:
        # torch ties a view's version counter to its base, so both must be inference tensors or neither.
        with _unobserved(), _in_mode_of(self):
            return Placeholder(self.cell, device or self.device, like, self.views + views)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Only Module.to calls with these three. Moving a whole model must not read all of it.
        if len(args) == 3 and not kwargs and isinstance(args[2], bool):
            device = torch.device(self.device if args[0] is None else args[0])
            if args[1] in (None, self.dtype):
                return self if device == self.device else self.alias(self, device=device)
            if DEFERRING.get() and self.is_contiguous():  # as `_defer` would, in a tenth of the time
                return Placeholder(Cell(cast(self.source, args[1])), device)
        return super().to(*args, **kwargs)

    def detach(self) -> torch.Tensor:
        return self.alias(self)  # spares each parameter and each state dict a trip through the dispatcher

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if new is self:
            return
        if isinstance(new, Placeholder) and new.cell is self.cell:
            pass  # the same weight on another device
        elif isinstance(self, torch.nn.Parameter) and (new.shape, new.dtype) == (self.shape, self.dtype):
            source = new.source if isinstance(new, Placeholder) else Held(new.detach().cpu())
            new = Placeholder(self.cell.replaced_by(source), self.device, new)
        elif not isinstance(new, Placeholder):
            new = Placeholder(Cell(Held(new.detach())), new.device, new)
        with _unobserved(), _in_mode_of(self):
            torch._C.TensorBase.data.__set__(self, Placeholder(new.cell, new.device, new))  # type: ignore[attr-defined]
        self.cell, self.views = new.cell, new.views

    # These reach for the memory directly, so torch would not dispatch them.

    def data_ptr(self) -> int:
        values = self._export()
        self.exported = None if self.cell.keep_for_pointer(values) else values
        return values.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.UntypedStorage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read(CPU).clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.read(CPU).tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._export().__dlpack__(*args, **kwargs)

    def _export(self) -> torch.Tensor:
        with _unobserved():
            return _through(self.views, self.cell.export(self.device))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.read().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"Placeholder({tuple(self.shape)}, {self.dtype}, {self.device})"


def _in_mode_of(tensor: torch.Tensor) -> AbstractContextManager[object]:
    is_inference = tensor.is_inference()
    is_in_it = is_inference == torch.is_inference_mode_enabled()
    return nullcontext() if is_in_it else torch.inference_mode(is_inference)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if func is aten._has_compatible_shallow_copy_type.default:
        return isinstance(first, Placeholder)
    if isinstance(first, Placeholder):
        if func in (aten.detach.default, aten.alias.default):
            return first.alias(first)
        if func is aten.copy_.default and DEFERRING.get() and note_copy(first, args[1]):
            return first
        if func is aten.is_pinned.default:
            return False
        if func is aten.empty_like.default and DEFERRING.get():
            zeros = Zeros(first.shape, kwargs.get("dtype") or first.dtype)
            return Placeholder(Cell(zeros), kwargs.get("device") or first.device)
        if func.overloadpacket in _NEEDS_NO_VALUES:
            shell = torch.empty((), dtype=first.dtype, device=CPU).expand(first.shape)
            return func(shell, *args[1:], **{**kwargs, "device": kwargs.get("device") or first.device})
        if func.is_view:
            # `to`, `reshape` and the like return a view or a copy; their decomposition says which.
            result = func.decompose(*args, **kwargs)
            return _view(func, first, args[1:], kwargs) if result is NotImplemented else result

    written = _written(func, args, kwargs)
    if any(isinstance(tensor, Placeholder) for tensor in written):
        if len(written) > 1 or torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot be applied to a weight that Stagehand manages.")
        return _write(func, written[0], args, kwargs)
    if DEFERRING.get() and not written and (result := _defer(func, args, kwargs)) is not None:
        return result
    # A copy to another device is read there, not by way of the device that the placeholder reports.
    device = kwargs.get("device") if func is aten._to_copy.default else None
    args, kwargs = tree_map_only(Placeholder, lambda each: each.read(device), (args, kwargs))
    return func(*args, **kwargs)


def _through(views: tuple[View, ...], tensor: torch.Tensor) -> torch.Tensor:
    for view in views:
        tensor = view(tensor)
    return tensor


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    arguments = func._schema.arguments
    given = {**{argument.name: value for argument, value in zip(arguments, args, strict=False)}, **kwargs}
    return tree_leaves(
        [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    )


def _view(func: Any, base: Placeholder, args: Any, kwargs: dict[str, Any]) -> Any:
    result = func(_meta(base), *args, **kwargs)
    if isinstance(result, torch.Tensor):
        return base.alias(result, lambda tensor: func(tensor, *args, **kwargs))

    def piece(index: int) -> View:
        return lambda tensor: func(tensor, *args, **kwargs)[index]

    return [base.alias(like, piece(index)) for index, like in enumerate(result)]


def _snapshot(arguments: Any) -> tuple[Any, list[Source]]:
    """Arguments with each tensor turned into a source, so that the call can be made later."""

    def freeze(tensor: torch.Tensor) -> Source:
        return tensor.source if isinstance(tensor, Placeholder) else Held(tensor.detach().to(CPU, copy=True))

    frozen = tree_map_only(torch.Tensor, freeze, arguments)
    return frozen, [leaf for leaf in tree_leaves(frozen) if isinstance(leaf, Source)]


def _write(func: Any, target: Placeholder, args: Any, kwargs: dict[str, Any]) -> Placeholder:
    if DEFERRING.get() and torch.Tag.nondeterministic_seeded in func.tags:
        return target  # random initialisation, which the file's values replace

    before, views = target.cell.source, target.views
    marked = tree_map(lambda each: Ellipsis if each is target else each, (args, kwargs))
    frozen, inputs = _snapshot(marked)

    def compute() -> torch.Tensor:
        root = before.read().to(CPU, copy=True)

        def thaw(each: Any) -> Any:
            if each is Ellipsis:
                return _through(views, root)
            return each.read() if isinstance(each, Source) else each

        call_args, call_kwargs = tree_map(thaw, frozen)
        func(*call_args, **call_kwargs)
        return root

    # A table that a constructor fills entry by entry would become a chain too long to read.
    inputs.append(before)
    later = DEFERRING.get() and (not views or any(each.file for each in inputs))
    target.cell.write(Derived(before, compute, inputs) if later else Held(compute()))
    return target


def note_copy(target: torch.Tensor, new: torch.Tensor) -> bool:
    """Does `target.copy_(new)` by noting the source, if both are placeholders and all of one is written."""
    with _unobserved():
        if not (isinstance(target, Placeholder) and isinstance(new, Placeholder)) or target.views:
            return False
        if new.shape != target.shape or not (new.is_contiguous() and target.is_contiguous()):
            return False
        target.cell.write(cast(new.source, target.dtype))
        return True


def _defer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result as placeholders, or None when it depends on values."""
    first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder))
    device = kwargs.get("device") or first.device
    kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    try:
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
        result = func(*meta_args, **meta_kwargs)
    except RuntimeError:
        return None
    if not isinstance(result, torch.Tensor) or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    is_copy = func in (aten._to_copy.default, aten.clone.default)
    if is_copy and first.is_contiguous() and result.is_contiguous():
        return Placeholder(Cell(cast(first.source, result.dtype)), device, result)

    frozen, inputs = _snapshot((args, kwargs))

    def compute() -> torch.Tensor:
        call_args, call_kwargs = tree_map_only(Source, lambda source: source.read(), frozen)
        values: torch.Tensor = func(*call_args, **call_kwargs)
        return values

    return Placeholder(Cell(Derived(result, compute, inputs)), device, result)

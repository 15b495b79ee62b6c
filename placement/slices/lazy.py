"""The tensor that a model's code sees in place of one that is computed in slices."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from .evaluator import Evaluator
from .expression import CannotSlice, Expression
from .leaves import tensor_of
from .views import View


class Contents:
    """What a lazy tensor shares with its views, as real tensors share a storage. A write replaces `root`."""

    def __init__(self, root: Expression, layout: torch.Tensor, evaluator: Evaluator) -> None:
        self.root, self.evaluator = root, evaluator
        self._layout = layout
        self._real: torch.Tensor | None = None

    def realised(self) -> torch.Tensor:
        """For one that outlives its pass, as in another node's cache. From here on this is its memory."""
        if self._real is None:
            (self.root,) = self.evaluator.whole([self.root])
            values, layout = tensor_of(self.root), self._layout
            assert values is not None
            self._real = values.new_empty_strided(layout.shape, layout.stride()).copy_(values)
            del self.root
        return self._real


class LazyTensor(torch.Tensor):
    contents: Contents
    views: tuple[View, ...]
    layout_meta: torch.Tensor  # has the strides that the real one would, which decide what is a view

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, contents: Contents, meta: torch.Tensor, views: tuple[View, ...] = ()) -> LazyTensor:
        lazy: LazyTensor = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=contents.evaluator.device,
        )
        # So that a compiled kernel gets an error for its address, and does not read address 0.
        torch._C._set_throw_on_mutable_data_ptr(lazy)
        lazy.contents, lazy.views, lazy.layout_meta = contents, views, meta
        return lazy

    def read(self) -> Expression:
        expression = self.contents.root
        for view in self.views:
            expression = view.read(expression)
        return expression

    def write(self, new: Expression) -> None:
        viewed = [self.contents.root]
        for view in self.views[:-1]:
            viewed.append(view.read(viewed[-1]))
        for view, old in reversed(list(zip(self.views, viewed, strict=False))):
            new = view.write(old, new)
        self.contents.root = new

    def realised(self) -> torch.Tensor:
        """Only after its pass."""
        root, meta = self.contents.realised(), self.layout_meta
        if root.dtype != meta.dtype:
            raise CannotSlice("it keeps a complex view for a later step")
        return root.as_strided(meta.shape, meta.stride(), meta.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """During its pass the recorder comes first, so this is reached only afterwards."""
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.realised, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These reach for the memory directly, so torch would not dispatch them.

    def data_ptr(self) -> NoReturn:
        raise CannotSlice("a kernel of its own reads a tensor's memory")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.data_ptr()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"LazyTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

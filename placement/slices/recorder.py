"""Turning the operations of a model's code into expressions, as that code runs."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _python_dispatch as modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..tracing.memo import signature
from ..tracing.shell import Shell
from ..weights.placeholder import Placeholder
from . import operation_rules
from .arguments import by_name, call_with, each_tensor, written_names
from .attention import Attention, Kernel
from .evaluator import Evaluator, latest_layer_call
from .expression import CannotSlice, Expression
from .lazy import Contents, LazyTensor
from .leaves import Given, stored, tensor_of
from .part_rules import broadcast
from .views import views_of

aten = torch.ops.aten

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_PLAIN = (torch.Tensor, torch.nn.Parameter, Shell, Placeholder, LazyTensor)
_FILLS = {
    "empty_like",
    "full_like",
    "ones_like",
    "zeros_like",
    "new_empty",
    "new_full",
    "new_ones",
    "new_zeros",
}


class Recorder(modes.TorchDispatchMode):
    """What follows from a lazy tensor is lazy. The rest, such as text and time, is computed at once."""

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__()
        self.evaluator = evaluator
        self.tokens = 0  # of the longest attention
        self.latent_values = self.embedded_tokens = 0
        self.unsettled_layers = 0  # called since the last `settle`
        self._contents: weakref.WeakSet[Contents] = weakref.WeakSet()
        self._given: weakref.WeakKeyDictionary[Given, int] = weakref.WeakKeyDictionary()  # and its storage
        self._layouts: dict[Hashable, Any] = {}

    @contextmanager
    def on(self) -> Iterator[None]:
        # Not `with self`, which also sets globals that an analysis on another thread sets and restores.
        modes._push_mode(self)
        try:
            yield
        finally:
            modes._pop_mode()

    @contextmanager
    def off(self) -> Iterator[None]:
        if modes._get_current_dispatch_mode() is not self:
            raise CannotSlice("another node watches its operations")
        with modes._pop_mode_temporarily():
            yield

    def owns(self, value: object) -> bool:
        return isinstance(value, LazyTensor) and value.contents.evaluator is self.evaluator

    def lazy(self, expression: Expression, meta: torch.Tensor | None = None) -> torch.Tensor:
        if meta is None:
            with torch._C._DisableTorchDispatch():
                meta = torch.empty(expression.shape, dtype=expression.dtype, device="meta")
        self._contents.add(contents := Contents(expression, meta, self.evaluator))
        return LazyTensor(contents, meta)

    def lazy_copy(self, tensor: torch.Tensor, is_shared: bool = False) -> torch.Tensor:
        """Makes what follows from a real tensor lazy. `is_shared` says that other code has it too."""
        if type(tensor) not in _PLAIN or not self.evaluator.has(tensor.device) or not tensor.numel():
            return tensor
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_like(_meta(tensor))
        return self.lazy(self.expression_of(tensor) if is_shared else stored(tensor), meta)

    def expression_of(self, tensor: torch.Tensor) -> Expression:
        if isinstance(tensor, LazyTensor):
            if self.owns(tensor):
                return tensor.read()
            tensor = tensor.realised()
        self._given[given := Given(tensor)] = tensor.untyped_storage()._cdata
        return Expression(tensor.shape, tensor.dtype, given)

    def settle(self, *others: Expression) -> None:
        self.unsettled_layers = 0
        self.evaluator.settle({*(contents.root for contents in self._contents), *others})

    def computed(self, values: Any, needed_by: str | None) -> Any:
        """The values with a real tensor, which must not be written to, in place of each lazy one."""
        evaluator = self.evaluator
        lazy = {
            id(each): self.expression_of(each) for each in tree_leaves(values) if isinstance(each, LazyTensor)
        }
        if needed_by:
            evaluator.note_obstacle(needed_by, lazy.values())
        # A head's output still has an axis of tokens, which the picture that is made of it has not.
        head = latest_layer_call(lazy.values())
        heads = [head] if head and head.numel <= 2 * max(each.numel for each in lazy.values()) else []
        if not needed_by or any(map(evaluator.is_large, lazy.values())):
            self.settle(*heads)
        evaluator.store(heads, in_one_piece=True)
        real = dict(zip(lazy, map(tensor_of, evaluator.whole(list(lazy.values()))), strict=True))
        return tree_map_only(LazyTensor, lambda each: real[id(each)], values)

    def run_whole(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a function that writes to none of its arguments, with real tensors."""
        args, kwargs = self.computed((args, kwargs), name)
        return tree_map_only(torch.Tensor, self.lazy_copy, function(*args, **kwargs))

    def attend(
        self, kernel: Kernel, tensors: list[torch.Tensor], heads: int, mask: Any, joins_heads: bool
    ) -> torch.Tensor | None:
        """None for a call that cannot be sliced."""
        if any(type(each) not in _PLAIN for each in (*tensors, *([] if mask is None else [mask]))):
            return None
        q, k, v = map(self.expression_of, tensors)
        attention = Attention(
            kernel, q, k, v, heads, mask if mask is None else self.expression_of(mask), joins_heads
        )
        if not attention.can_be_sliced:
            return None
        if self.owns(tensors[1]):
            self.tokens = max(self.tokens, attention.tokens)
            self.evaluator.state_values = max(self.evaluator.state_values, q.numel)
            self.settle()
        return self.lazy(attention.result(self.evaluator))

    def keep_leftovers(self) -> None:
        """Computes what other code has kept beyond the pass, while the weights are still as they were."""
        for contents in list(self._contents):
            contents.realised()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if LazyTensor in types:
            args, kwargs = tree_map_only(LazyTensor, self._own_or_real, (args, kwargs))
            if any(map(self.owns, tree_leaves((args, kwargs)))):
                return self._record(func, args, kwargs, all(each in _PLAIN for each in types))
        if func._schema.is_mutable:
            self._before_writing(func, by_name(func, args, kwargs))
        elif self._may_take_the_latent(func, args):
            if self.evaluator.has((zero := func([], **kwargs)).device):
                return self.lazy(broadcast(stored(zero), args[0]))
        elif self._would_be_large(func, types, args):
            position = max(_tensor_positions(args), key=lambda at: args[at].numel())
            lazy = self.lazy_copy(args[position], is_shared=True)
            if self.owns(lazy):
                return self._record(func, (*args[:position], lazy, *args[position + 1 :]), kwargs, True)
        return func(*args, **kwargs)

    def _own_or_real(self, lazy: LazyTensor) -> torch.Tensor:
        return lazy if self.owns(lazy) else lazy.realised()

    def _would_be_large(self, func: Any, types: Any, args: Any) -> bool:
        """Whether real operands would give a cheap result near the hidden state's size, such as a rotary
        table or modulation by token."""
        size = self.evaluator.state_values
        if not size or not operation_rules.can_grow(func) or any(each not in _PLAIN for each in types):
            return False
        shape = torch.broadcast_shapes(*(args[at].shape for at in _tensor_positions(args)))
        values = shape.numel() * (args[1] if func is aten.repeat_interleave.self_int else 1)
        is_by_token = max(shape, default=0) >= self.embedded_tokens and 4 * values >= size
        return len(shape) > 2 and (is_by_token or values >= size)

    def _may_take_the_latent(self, func: Any, args: Any) -> bool:
        """Whether it makes a buffer that the latent may be copied into on its way to the embedding."""
        is_early = func is aten.zeros.default and not self.evaluator.state_values
        return is_early and len(args[0]) > 2 and math.prod(args[0]) >= self.latent_values > 0

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], is_plain: bool) -> Any:
        name, given = func.overloadpacket.__name__, by_name(func, args, kwargs)
        device = given.get("device") or self.evaluator.device
        stays = is_plain and (name != "_to_copy" or self.evaluator.has(device))
        if torch.Tag.inplace_view in func.tags:
            raise CannotSlice(f"it changes a tensor's shape with {name}")
        if name in _FILLS:
            return self._filled(func, given, device)
        if stays and func is aten.scaled_dot_product_attention.default:
            result = self._torch_attention(given)
            return self.run_whole(name, func, args, kwargs) if result is None else result
        if stays and (result := self._by_rule(func, given)) is not None:
            return result
        with self.on():
            if stays and (pair := operation_rules.rotated_apart(func, given)):
                return pair
            if is_plain and name == "stack":
                return torch.cat([each.unsqueeze(given["dim"]) for each in given["tensors"]], given["dim"])
            if is_plain and name == "repeat":
                return operation_rules.repeated(*args)
            if (is_plain or func.is_view) and func.has_kernel_for_dispatch_key(_COMPOSITE.name):
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view or name == "_unsafe_view":
            return self._view(func, args, kwargs, given)
        if func._schema.is_mutable:
            return self._write(func, given, is_plain)
        return self.run_whole(name, func, args, kwargs)

    def _by_rule(self, func: Any, given: dict[str, Any]) -> torch.Tensor | None:
        build = operation_rules.rule_for(func)
        if build is None:
            return None
        made = self._layout(func, given)
        if not made.numel():
            return torch.empty(made.shape, dtype=made.dtype, device=self.evaluator.device)
        expression = build(func, each_tensor(self.expression_of, given), made)
        return self.lazy(expression, made) if expression else None

    def _layout(self, func: Any, given: dict[str, Any]) -> Any:
        key = func, signature(list(given.values()), [])
        if key not in self._layouts:
            with torch._C._DisableTorchDispatch():
                metas = each_tensor(_meta, given) | (
                    {"device": torch.device("meta")} if "device" in given else {}
                )
                self._layouts[key] = call_with(func, metas)
        return self._layouts[key]

    def _filled(self, func: Any, given: dict[str, Any], device: torch.device) -> Any:
        made = self._layout(func, given)
        like = torch.empty((), dtype=given["self"].dtype, device=device)
        value = call_with(func, given | {"self": like} | ({"size": []} if "size" in given else {}))
        if not self.evaluator.has(value.device) or not made.numel():
            return value.expand(made.shape).clone()
        return self.lazy(broadcast(self.expression_of(value), made.shape), made)

    def _torch_attention(self, given: dict[str, Any]) -> torch.Tensor | None:
        q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
        if given["is_causal"] or given["dropout_p"] or q.ndim != 4:
            return None
        options = {name: given[name] for name in ("scale", "enable_gqa") if name in given}

        def kernel(q: Any, k: Any, v: Any, heads: int, mask: Any) -> torch.Tensor:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)

        with self.on():
            mask = mask if mask is None else mask[(None,) * (4 - mask.ndim)]
        return self.attend(kernel, [q, k, v], q.shape[1], mask, joins_heads=False)

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any], given: dict[str, Any]) -> Any:
        base = args[0]
        with torch._C._DisableTorchDispatch():
            result = func(base.layout_meta, *args[1:], **kwargs)
        made = [result] if isinstance(result, torch.Tensor) else result
        views = views_of(func.overloadpacket.__name__, given, base.layout_meta, made)
        tensors = [
            LazyTensor(base.contents, meta, (*base.views, view))
            if meta.numel()
            else torch.empty(meta.shape, dtype=meta.dtype, device=self.evaluator.device)
            for meta, view in zip(made, views, strict=True)
        ]
        return tensors[0] if isinstance(result, torch.Tensor) else tensors

    def _write(self, func: Any, given: dict[str, Any], is_plain: bool) -> Any:
        target, twin = given.get("self"), operation_rules.without_writing(func)
        if is_plain and isinstance(target, LazyTensor) and written_names(func) == ["self"]:
            new = self._by_rule(twin, given) if twin else None
            if func is aten.copy_.default and self.evaluator.has(given["src"].device):
                new = given["src"]
            if new is not None and new.ndim <= target.ndim:
                target.write(broadcast(self.expression_of(new), target.shape, target.dtype))
                return target

        self._before_writing(func, given)
        real = self.computed(given, func.overloadpacket.__name__)
        lazy = {name: given[name] for name in written_names(func) if isinstance(given[name], LazyTensor)}
        if any(isinstance(given[name], list | tuple) for name in written_names(func)):
            raise CannotSlice(f"it writes to several tensors with {func}")
        real |= {name: real[name].clone() for name in lazy}
        result = call_with(func, real)
        for name, each in lazy.items():
            each.write(stored(real[name]))
        originals = {id(real[name]): given[name] for name in written_names(func)}
        return tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), result)

    def _before_writing(self, func: Any, given: dict[str, Any]) -> None:
        """Gives the expressions that read a real tensor their own copy of it."""
        written = tree_leaves([given[name] for name in written_names(func)])
        real = (each for each in written if isinstance(each, torch.Tensor) and not self.owns(each))
        storages = {each.untyped_storage()._cdata for each in real}
        for reader in [reader for reader, storage in self._given.items() if storage in storages]:
            reader.tensor = reader.tensor.clone()
            del self._given[reader]


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _tensor_positions(args: Any) -> list[int]:
    return [at for at, each in enumerate(args) if isinstance(each, torch.Tensor)]

"""A model's pass as a list of operations on shapes, recorded without weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import torch

from ..tracing.kernels import Kernels
from ..tracing.shell import Shell
from ..tracing.weightless import Weightless

aten = torch.ops.aten

_MAX_OPERATIONS = 300_000
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


class NotReplayable(Exception):
    """The pass does something that a list of operations cannot stand for."""


@dataclass(frozen=True)
class NamedWeight:
    name: str  # as the model's state dict has it


@dataclass(frozen=True)
class Filled:
    number: float


@dataclass(eq=False)
class Value:
    """One tensor. Those that do not depend on the input have a `recipe`, and are made whenever needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    recipe: NamedWeight | Filled | Step | torch.Tensor | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class Step:
    func: Any
    arguments: dict[str, Any]  # by name, with a `Value` for each tensor
    results: tuple[Value, ...]
    is_view: bool  # of its first operand
    name: str = field(init=False)
    operands: tuple[Value, ...] = field(init=False)  # those that depend on the input

    def __post_init__(self) -> None:
        self.name = self.func.overloadpacket.__name__
        self.operands = tuple(dict.fromkeys(each for each in self.values() if each.recipe is None))

    def values(self) -> Iterator[Value]:
        for argument in self.arguments.values():
            for each in argument if isinstance(argument, list) else (argument,):
                if isinstance(each, Value):
                    yield each

    def get(self, name: str) -> Any:
        """An argument, or its default."""
        if name in self.arguments:
            return self.arguments[name]
        return _defaults(self.func).get(name)


@dataclass(frozen=True)
class Tape:
    source: Value
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]  # a video's pieces, in order


def record(
    model: torch.nn.Module,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    one_pass: Callable[[torch.Tensor, Callable[[torch.Tensor], None]], None],
) -> Tape:
    """Records `one_pass`, which gets the input and a function to hand each piece of the result to."""
    recorder, outputs = _Recorder(model), []
    with recorder.on():
        x = recorder.uncounted(shape, dtype)
        source = recorder.note(x)
        one_pass(x, lambda piece: outputs.append(recorder.value_of(piece)))
    needed, steps = set(outputs), []
    for step in reversed(recorder.steps):
        if needed.intersection(step.results):
            needed.update(step.operands)
            steps.append(step)
    return Tape(source, tuple(reversed(steps)), tuple(outputs))


class _Recorder(Weightless):
    """An operation in place is recorded as one that makes a new tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(_MAX_OPERATIONS, Kernels.GPU)
        self.steps: list[Step] = []
        self._inside = False
        # By id. Each entry keeps its tensor alive, with the number of writes that its storage had had.
        self._values: dict[int, tuple[torch.Tensor, Value, int]] = {}
        self._writes: dict[int, int] = {}
        for name, weight in chain(model.named_parameters(), model.named_buffers()):
            self._values[id(weight)] = weight, Value(tuple(weight.shape), weight.dtype, NamedWeight(name)), 0

    def note(self, tensor: torch.Tensor, recipe: Filled | None = None) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, recipe)
        self._values[id(tensor)] = tensor, value, self._writes.get(_storage(tensor), 0)
        return value

    def value_of(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self._values:
            if type(tensor) is not torch.Tensor:
                raise NotReplayable(f"it uses a {type(tensor).__name__} from outside the model")
            with torch._C._DisableTorchDispatch():
                return Value(tuple(tensor.shape), tensor.dtype, tensor.clone())
        _, value, writes = self._values[id(tensor)]
        if writes != self._writes.get(_storage(tensor), 0):
            raise NotReplayable("it writes through a view")
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._inside or func is aten.cudnn_convolution.default:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.dropout_.default and not args[2]:  # not training
            return args[0]
        given = dict(zip(_defaults(func), args, strict=False)) | (kwargs or {})
        tensors: list[torch.Tensor] = []
        arguments = {name: self._with_values(each, tensors) for name, each in given.items()}
        self._inside = True
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            self._inside = False

        made = list(result) if isinstance(result, list | tuple) else [result]
        if all(type(each) is torch.Tensor and id(each) not in self._values for each in tensors + made):
            return result  # computed for real, so its values are taken when it is used
        if func is aten.detach.default:  # torch's factories do so to a tensor that something else holds too
            self._values[id(result)] = result, arguments["self"], self._writes.get(_storage(result), 0)
        elif func._schema.is_mutable:
            self._add(_out_of_place(func), arguments, made, written=True)
        elif not all(isinstance(each, torch.Tensor) for each in made):
            if tensors:
                raise NotReplayable(f"it reads a tensor's values with {func}")
        elif (number := _FILLS.get(func.overloadpacket.__name__)) is not None:
            self.note(result, Filled(number))
        elif not (tensors and result is tensors[0]):
            is_view = bool(tensors) and _storage(tensors[0]) == _storage(made[0])
            self._add(func, arguments, made, is_view=is_view)
        return result

    def _add(
        self,
        func: Any,
        arguments: dict[str, Any],
        made: list[Any],
        is_view: bool = False,
        written: bool = False,
    ) -> None:
        if written:
            if not isinstance(made[0], Shell):
                raise NotReplayable("it writes into a tensor that it keeps")
            self._writes[_storage(made[0])] = self._writes.get(_storage(made[0]), 0) + 1
        step = Step(func, arguments, tuple(map(self.note, made)), is_view)
        if step.operands or len(made) > 1 or torch.Tag.nondeterministic_seeded in func.tags:
            self.steps.append(step)
        else:
            step.results[0].recipe = step

    def _with_values(self, argument: Any, tensors: list[torch.Tensor]) -> Any:
        if isinstance(argument, list | tuple):
            return [self._with_values(each, tensors) for each in argument]
        if not isinstance(argument, torch.Tensor):
            return argument
        tensors.append(argument)
        return self.value_of(argument)


@cache
def _defaults(func: Any) -> dict[str, Any]:
    """By the names of its arguments, in order."""
    return {each.name: each.default_value for each in func._schema.arguments}


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if isinstance(tensor, Shell) else id(tensor)


def _out_of_place(func: Any) -> Any:
    name = func.overloadpacket.__name__
    twin = getattr(getattr(aten, name[:-1], None), func._overloadname, None) if name.endswith("_") else None
    if twin is None or torch.Tag.pointwise not in twin.tags:
        raise NotReplayable(f"it writes into a tensor with {func}")
    return twin

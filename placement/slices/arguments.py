"""The arguments of a torch operation, by the names that its schema gives them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

Arguments = dict[str, Any]


def by_name(func: Any, args: Any, kwargs: Arguments) -> Arguments:
    defaults = defaults_of(func)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def each_tensor(convert: Callable[[torch.Tensor], Any], given: Arguments) -> Arguments:
    def converted(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [converted(each) for each in value]
        return convert(value) if isinstance(value, torch.Tensor) else value

    return {name: converted(each) for name, each in given.items()}


@cache
def written_names(func: Any) -> list[str]:
    return [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]


@cache
def defaults_of(func: Any) -> Arguments:
    return {each.name: each.default_value for each in func._schema.arguments}


def call_with(func: Any, given: Arguments) -> Any:
    arguments = func._schema.arguments
    positional = [given[each.name] for each in arguments if not each.kwarg_only]
    return func(*positional, **{each.name: given[each.name] for each in arguments if each.kwarg_only})

"""Standing in for a module's call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def calls_replaced(module: torch.nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Calls `replacement` in place of the module and its hooks. Its first argument calls those."""
    outer = vars(module).get("_call_impl")
    vars(module)["_call_impl"] = partial(replacement, module._call_impl)
    try:
        yield
    finally:
        del vars(module)["_call_impl"]
        if outer:
            vars(module)["_call_impl"] = outer

"""Private copies of ComfyUI's functions, in which some names mean something else.

Some loaders open their file themselves, and some passes load their model first. A copy with other globals
does neither, and leaves ComfyUI as it is.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

Replacements = Mapping[str, Callable[..., Any]]  # by the name of the function or class that each replaces

_OWN_MODULES = ("comfy", "folder_paths")
NOT_LOADING: Replacements = {
    "load_model_gpu": lambda *args, **kwargs: None,
    "load_models_gpu": lambda *args, **kwargs: None,
    "loaded_models": lambda *args, **kwargs: [],
    "free_memory": lambda *args, **kwargs: [],
}


def redirected(replacements: Replacements, function: Any) -> Any:
    """Reaches the functions that it calls too, if they use one of the names themselves."""
    if isinstance(function, MethodType):
        return MethodType(redirected(replacements, function.__func__), function.__self__)
    used = set(_names_in(function.__code__)) & function.__globals__.keys()
    own = {name: _seen(replacements, name, function.__globals__[name]) for name in used}
    code, names = function.__code__, {**function.__globals__, **own}
    copy = FunctionType(code, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


without_loading = partial(redirected, NOT_LOADING)


class _Module:
    def __init__(self, replacements: Replacements, module: ModuleType) -> None:
        self._replacements, self._module = replacements, module

    def __getattr__(self, name: str) -> Any:
        return _seen(self._replacements, name, getattr(self._module, name))


def _seen(replacements: Replacements, name: str, value: Any) -> Any:
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _OWN_MODULES:
        return _Module(replacements, value)
    if name in replacements and isinstance(value, FunctionType | type):
        return replacements[name]
    if not isinstance(value, FunctionType):
        return value
    is_concerned = not replacements.keys().isdisjoint(_names_in(value.__code__))
    return redirected(replacements, value) if is_concerned else value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()

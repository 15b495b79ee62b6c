"""GGUF writers drop a tensor's axes of size 1. Only the model knows where they were."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ...weights.file import WeightFile

T = TypeVar("T")

_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\(\[([\d, ]*)\]\).*?Size\(\[([\d, ]*)\]\)")


def with_axes_restored(files: Sequence[WeightFile], build: Callable[[], T]) -> T:
    """Where torch refuses such a tensor, it gets the shape that torch asks for, and `build` runs again."""
    while True:
        try:
            return build()
        except RuntimeError as error:
            if not [file for file in files if file.header.is_gguf and _restore(file, str(error))]:
                raise


def _restore(file: WeightFile, error: str) -> bool:
    entries, has_changed = file.header.entries, False
    for key, *sizes in _MISMATCH.findall(error):
        stored, wanted = (tuple(map(int, re.findall(r"\d+", each))) for each in sizes)
        if len(wanted) <= len(stored) or [n for n in stored if n != 1] != [n for n in wanted if n != 1]:
            continue
        alike = [name for name, entry in entries.items() if entry.shape == stored]
        # A loader may have renamed all but the end.
        endings = (f".{key}", "." + ".".join(key.split(".")[-2:]))
        named = ([name for name in alike if f".{name}".endswith(ending)] for ending in endings)
        for name in next(filter(None, named), ()):
            entries[name], has_changed = replace(entries[name], shape=wanted), True
    return has_changed

"""Predicting which layer runs next, from the order in which layers have run."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def _split(name: str) -> tuple[str, int]:
    """`blocks.3.ffn.0` -> (`blocks.#.ffn.0`, 3)"""
    match = _INDEX.search(name)
    return (_INDEX.sub("#", name, count=1), int(match[0])) if match else (name, 0)


class LayerOrder:
    """Trusts what followed a layer last time; failing that, what followed its twin in another block, which
    gets most of the first pass right; failing that, the order of definition."""

    def __init__(self, names: Sequence[str]) -> None:
        self._parts = {name: _split(name) for name in names}
        self._named = {parts: name for name, parts in self._parts.items()}
        self._defined_next = dict(pairwise(names))
        self._seen_next: dict[str, str] = {}
        self._twin_next: dict[str, tuple[str, int]] = {}
        self._last: str | None = None

    def ran(self, name: str) -> None:
        if self._last is not None:
            (last_pattern, last_index), (pattern, index) = self._parts[self._last], self._parts[name]
            self._seen_next[self._last] = name
            self._twin_next[last_pattern] = (pattern, index - last_index)
        self._last = name

    def after(self, name: str) -> Iterator[str]:
        """The layers expected to follow, each once."""
        visited = {name}
        while (following := self._next(name)) is not None and following not in visited:
            visited.add(name := following)
            yield name

    def _next(self, name: str) -> str | None:
        if name in self._seen_next:
            return self._seen_next[name]
        pattern, index = self._parts[name]
        if pattern in self._twin_next:
            next_pattern, step = self._twin_next[pattern]
            if twin := self._named.get((next_pattern, index + step)):
                return twin
        return self._defined_next.get(name)

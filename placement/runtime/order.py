"""Predicting which layer runs next."""

from collections.abc import Iterable, Iterator
from itertools import pairwise


class LayerOrder:
    """What followed each layer last time. Until it has run, what was expected to."""

    def __init__(self, names: Iterable[str]) -> None:
        self.expect(names)

    def expect(self, names: Iterable[str]) -> None:
        self._next = dict(pairwise(names))
        self._last: str | None = None

    def ran(self, name: str) -> None:
        if self._last is not None:
            self._next[self._last] = name
        self._last = name

    def after(self, name: str) -> Iterator[str]:
        """The layers expected to follow, each once."""
        visited = {name}
        while (following := self._next.get(name)) is not None and following not in visited:
            visited.add(name := following)
            yield name

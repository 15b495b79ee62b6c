"""Bounded caches for several threads, and the set of them that a session owns."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Keeps the values that were used last. Its keys need not be the arguments of a function."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.get(key)

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        return self.put(key, make())  # made outside the lock: it may take seconds

    def put(self, key: Hashable, value: T) -> T:
        """Returns what the key has now, which is an earlier value if there was one."""
        with self._lock:
            value = self._values.setdefault(key, value)
            while len(self._values) > self._size:
                self._values.popitem(last=False)
            return value

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.pop(key, None)


@dataclass(frozen=True, eq=False)
class CacheId(Generic[T]):
    """Names one cache and its size. It holds no values, so a module can have it as a constant."""

    size: int
    is_large: bool = False  # its values take tens of MiB each


class Caches:
    """Gives the cache for each `CacheId`, and empties them all at once."""

    def __init__(self) -> None:
        self._caches: dict[CacheId[Any], LruCache[Any]] = {}

    def __getitem__(self, cache_id: CacheId[T]) -> LruCache[T]:
        return self._caches.setdefault(cache_id, LruCache(cache_id.size))

    def clear(self, only_large: bool = False) -> None:
        for cache_id in list(self._caches):
            if cache_id.is_large or not only_large:
                self._caches.pop(cache_id, None)

"""Cutting a series into batches of a limited size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches_of(items: Iterable[T], size_of: Callable[[T], int], most_bytes: int) -> Iterator[list[T]]:
    """In order. An item above the limit is a batch of its own."""
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        size_bytes = size_of(item)
        if batch and batch_bytes + size_bytes > most_bytes:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += size_bytes
    if batch:
        yield batch

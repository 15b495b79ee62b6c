"""Knowing how long code that took a weight without calling its module goes on using it."""

import weakref

import torch

from .layer import Layer


class Loans:
    """A weight that is lent may be in memory that is about to be refilled."""

    def __init__(self) -> None:
        self._storages: dict[Layer, list[weakref.ref[torch.UntypedStorage]]] = {}
        self._pointed_to: list[torch.Tensor] = []
        self._expiring = 0  # so many of the first of them

    def lend(self, layer: Layer, values: torch.Tensor) -> torch.Tensor:
        """The same memory under a storage of its own, which lives as long as any view or DLPack capsule."""
        with torch._C._DisableTorchDispatch():
            storage = values.untyped_storage()[:]
            lent = values.new_empty(0).set_(storage, values.storage_offset(), values.shape, values.stride())
        self._storages[layer] = [*filter(_is_alive, self._storages.get(layer, ())), weakref.ref(storage)]
        return lent

    def is_out(self, layer: Layer) -> bool:
        return any(map(_is_alive, self._storages.get(layer, ())))

    def keep_for_pointer(self, values: torch.Tensor) -> None:
        """Nothing shows when a bare pointer is done with, so its tensor stays until it has expired."""
        self._pointed_to.append(values)

    def expire_pointers(self) -> None:
        """Has the next `drop_expired` drop those that are kept now."""
        self._expiring = len(self._pointed_to)

    def drop_expired(self) -> None:
        del self._pointed_to[: self._expiring]
        self._expiring = 0

    def forget(self, layer: Layer) -> None:
        self._storages.pop(layer, None)


def _is_alive(storage: weakref.ref[torch.UntypedStorage]) -> bool:
    return storage() is not None

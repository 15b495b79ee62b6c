"""ComfyUI's dynamic VRAM, over stand-ins for the native parts of comfy_aimdo."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import mmap
import weakref
from collections.abc import Iterator
from unittest import mock

import torch

from . import pinning, streams
from .hardware import Card, card_of, lock, machine
from .memory import allocation_of, to_card

# What aimdo hands out: the owner, an offset and a size.
Region = tuple["ModelVBAR | VRAMBuffer", int, int]

_vbars: weakref.WeakSet[ModelVBAR] = weakref.WeakSet()
_serials = itertools.count(1)


class ModelMMAP:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self) -> int:
        return _address_of(self._mapping)

    def get_file_handle(self) -> None:
        """With no handle ComfyUI copies through torch, where the copy is checked."""

    def bounce(self) -> bool:
        return True


class HostBuffer:
    """Host memory that grows in place. ComfyUI registers each piece itself."""

    def __init__(self, size: int, prewarm: int = 0, max_grow_size: int = 0) -> None:
        self._piece_offsets: list[int] = []
        self._mapping = mmap.mmap(-1, max(size, max_grow_size, 1), access=mmap.ACCESS_COPY)
        self.size = size

    def get_raw_address(self) -> int:
        return _address_of(self._mapping)

    def extend(self, size: int, register: bool = False) -> None:
        if self.size + size > len(self._mapping):
            raise RuntimeError("HostBuffer.extend failed")
        self._piece_offsets.append(self.size)
        self.size += size

    def truncate(self, size: int, do_unregister: bool = True) -> None:
        while self._piece_offsets and self._piece_offsets[-1] >= size:
            address = self.get_raw_address() + self._piece_offsets.pop()
            if do_unregister and pinning.is_registered(address):
                for card in machine.cards:
                    streams.synchronize(card.index)
                pinning.Runtime.cudaHostUnregister(address)
        self.size = size

    def __del__(self) -> None:
        self.truncate(0)


class ModelVBAR:
    """A model's weights on a card: present after a fault, and evicted unless in use."""

    def __init__(self, size: int, device: int) -> None:
        self.card = card_of(device)
        self.priority = 0
        self._end = 0
        self._resident: dict[int, tuple[torch.Tensor, bytes]] = {}
        self._in_use: set[int] = set()
        _vbars.add(self)

    def prioritize(self) -> None:
        self.priority = next(_serials)

    def alloc(self, nbytes: int) -> Region:
        self._end += nbytes
        return self, self._end - nbytes, nbytes

    def fault(self, offset: int, nbytes: int) -> bytes | None:
        """A signature that changes whenever the content was lost, or None if there is no room."""
        with lock:
            if offset not in self._resident:
                _evict(self.card, nbytes - self.card.free, spare=self)
                if nbytes > self.card.free:
                    return None
                self._resident[offset] = (
                    _map_memory(self.card, nbytes),
                    str(next(_serials)).zfill(16).encode(),
                )
            self._in_use.add(offset)
            return self._resident[offset][1]

    def unpin(self, offset: int, nbytes: int) -> None:
        self._in_use.discard(offset)

    def tensor(self, offset: int, nbytes: int) -> torch.Tensor:
        return self._resident[offset][0]

    def loaded_size(self) -> int:
        return sum(tensor.nbytes for tensor, _ in list(self._resident.values()))

    def free_memory(self, nbytes: float) -> int:
        freed = 0
        with lock:
            for offset in sorted(self._resident.keys() - self._in_use, reverse=True):
                if freed >= nbytes:
                    break
                tensor, _ = self._resident.pop(offset)
                # Layers keep their views of an evicted weight, so its bytes are given back by hand.
                allocation_of(tensor).release()
                freed += tensor.nbytes
        return freed


class VRAMBuffer:
    """A stream's growing scratch space on a card."""

    def __init__(self, max_size: int, device: int) -> None:
        self._card = card_of(device)
        self._bytes = _map_memory(self._card, 0)

    def size(self) -> int:
        return self._bytes.nbytes

    def get(self, size: int, offset: int = 0) -> Region:
        if offset + size > self.size():
            # The real one grows in place. Here earlier views keep the old bytes, uncounted.
            allocation_of(self._bytes).release()
            self._bytes = _map_memory(self._card, offset + size)
        return self, offset, size

    def tensor(self, offset: int, nbytes: int) -> torch.Tensor:
        return self._bytes[offset : offset + nbytes]


def has_dynamic_vram() -> bool:
    import comfy.model_patcher

    return hasattr(comfy.model_patcher, "ModelPatcherDynamic")


@contextlib.contextmanager
def dynamic_vram() -> Iterator[None]:
    """Switch dynamic VRAM on as ComfyUI's start-up does. Models loaded inside must not be used after.

    Under --cpu ComfyUI hands out plain patchers even so, and their linear layers keep the file's dtype.
    """
    if not has_dynamic_vram():
        raise RuntimeError("This ComfyUI has no dynamic VRAM.")
    from comfy import memory_management, model_management, model_patcher

    with (
        native_stand_ins(),
        mock.patch.object(memory_management, "aimdo_enabled", True),
        mock.patch.object(model_patcher, "CoreModelPatcher", model_patcher.ModelPatcherDynamic),
    ):
        try:
            yield
        finally:
            # A dynamic model left loaded would call the real aimdo when it is next evicted.
            model_management.reset_cast_buffers()
            loaded = model_management.current_loaded_models
            others = [entry for entry in loaded if entry.model is None or not entry.model.is_dynamic()]
            for card in machine.cards:
                model_management.free_memory(1e30, card.device, keep_loaded=others)


@contextlib.contextmanager
def native_stand_ins() -> Iterator[None]:
    stand_ins = {
        "control.init": lambda *args, **kwargs: True,
        "control.init_devices": lambda devices: True,
        # Only the calls that set the log level reach the library itself.
        "control.lib": mock.Mock(),
        "host_buffer.HostBuffer": HostBuffer,
        "model_mmap.ModelMMAP": ModelMMAP,
        "model_vbar.ModelVBAR": ModelVBAR,
        "model_vbar.vbars_analyze": _resident_bytes,
        "vram_buffer.VRAMBuffer": VRAMBuffer,
        "torch.aimdo_to_tensor": lambda region, device: region[0].tensor(*region[1:]),
    }
    with contextlib.ExitStack() as patches:
        # The library goes last: aimdo's modules keep the one they find when first imported.
        for name in sorted(stand_ins, key=lambda name: name == "control.lib"):
            patches.enter_context(mock.patch(f"comfy_aimdo.{name}", stand_ins[name]))
        for card in machine.cards:
            patches.enter_context(mock.patch.object(card, "reclaim", functools.partial(_evict, card)))
        yield


def _resident_bytes(device: int | None = None) -> int:
    return sum(vbar.loaded_size() for vbar in list(_vbars) if vbar.card.index == (device or 0))


def _evict(card: Card, nbytes: int, spare: ModelVBAR | None = None) -> None:
    for vbar in sorted(_vbars, key=lambda vbar: vbar.priority):
        if nbytes > 0 and vbar.card is card and vbar is not spare:
            nbytes -= vbar.free_memory(nbytes)


def _map_memory(card: Card, nbytes: int) -> torch.Tensor:
    return to_card(torch.empty(nbytes, dtype=torch.uint8), card, outside_torch=True)


def _address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))

"""Points torch's Python interface to CUDA at the virtual cards."""

from __future__ import annotations

import collections
from types import SimpleNamespace
from typing import Any

import torch

from . import memory, pinning, streams
from .hardware import DeviceLike, card_of, machine

_HostGenerator = torch.Generator
_clone_host_storage = torch.UntypedStorage.clone


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """A CPU generator that says it is on a card."""

    def __new__(cls, device: DeviceLike = "cpu") -> Any:
        if torch.device(device).type != "cuda":
            return _HostGenerator(device)
        generator = super().__new__(cls)
        generator._device = torch.device(device)
        return generator

    @property
    def device(self) -> torch.device:
        return self._device


def get_device_properties(device: DeviceLike = None) -> SimpleNamespace:
    card = card_of(device)
    return SimpleNamespace(
        name=f"NVIDIA Virtual GPU {card.index}",
        uuid=card.uuid.removeprefix("GPU-"),
        total_memory=card.capacity,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=1,
        is_integrated=int(card.integrated),
    )


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    card = card_of(device)
    stats = collections.defaultdict(int)
    for kind in ("allocated", "active", "reserved", "requested"):
        stats[f"{kind}_bytes.all.current"] = card.used - card.used_outside_torch
        stats[f"{kind}_bytes.all.peak"] = card.peak
    stats["reserved_bytes.all.current"] += card.stranded
    return stats


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    card = card_of(device)
    return max(0, card.free - card.stranded), card.capacity


def manual_seed_all(seed: int) -> None:
    for card in machine.cards:
        card.generator.manual_seed(seed)


def _clone_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """`deepcopy` clones the storage, which would ask CUDA's allocator directly."""
    if storage.device.type != "cuda":
        return _clone_host_storage(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def replace() -> None:
    if torch.version.cuda is None:
        raise RuntimeError("The virtual cards need a CUDA build of torch.")
    # Swaps the C++ device guard, which would ask the driver, for one that does nothing.
    torch._C._ensureCUDADeviceGuardSet()
    stand_ins = {
        "_lazy_init": _do_nothing,
        "init": _do_nothing,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_lazy_call": _do_nothing,
        "device_count": lambda: len(machine.cards),
        "get_device_properties": get_device_properties,
        "get_device_name": lambda device=None: get_device_properties(device).name,
        "get_device_capability": lambda device=None: card_of(device).capability,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "get_allocator_backend": lambda: "native",
        "mem_get_info": mem_get_info,
        "memory_stats": memory_stats,
        "memory_summary": lambda device=None, abbreviated=False: f"{card_of(device).used} bytes in use",
        "reset_peak_memory_stats": lambda device=None: card_of(device).reset_peak(),
        "empty_cache": _do_nothing,
        "ipc_collect": _do_nothing,
        "cudart": lambda: pinning.Runtime,
        "_cudart": pinning.Runtime,
        "manual_seed": lambda seed: card_of().generator.manual_seed(seed),
        "manual_seed_all": manual_seed_all,
        "get_rng_state": lambda device=None: card_of(device).generator.get_state(),
        "set_rng_state": lambda state, device=None: card_of(device).generator.set_state(state),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "StreamContext": streams.StreamContext,
        "stream": streams.StreamContext,
        "device": streams.DeviceContext,
        "current_device": streams.current_device,
        "set_device": streams.set_device,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "synchronize": streams.synchronize,
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        for name, stand_in in stand_ins.items():
            if hasattr(module, name):
                setattr(module, name, stand_in)
    torch.Generator = Generator
    torch.Tensor.record_stream = memory.record_stream
    torch.UntypedStorage.clone = _clone_storage

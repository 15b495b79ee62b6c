"""Spreading a skeleton's blocks over devices with accelerate, around those that overrides have locked."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from ..devices.machine import CPU
from ..errors import StagehandError
from ..policy import Override, plain
from .skeleton import Skeleton

Shards = dict[str, torch.device]  # by block


def size_of(skeleton: Skeleton, shards: Shards | None = None) -> Counter[torch.device]:
    """Sums the weights by device, tied ones once. Without `shards`, all are under the CPU."""
    blocks = skeleton.blocks()
    placed = dict.fromkeys(blocks, CPU) if shards is None else shards
    tensors = {(device, id(each)): each for name, device in placed.items() for each in blocks[name]}
    sizes: Counter[torch.device] = Counter()
    for (device, _), tensor in tensors.items():
        sizes[device] += tensor.numel() * tensor.itemsize
    return sizes


def locked_blocks(skeleton: Skeleton, overrides: Sequence[tuple[Override, torch.device]]) -> Shards:
    """Finds the blocks that overrides place. Each takes those that share a weight with it along."""
    blocks = skeleton.blocks()
    locked: dict[str, tuple[Override, torch.device]] = {}
    for override, device in overrides:
        named = [name for name in blocks if f"{plain(name)}.".startswith(f"{plain(override.subject)}.")]
        if not named:
            valid = [name for name, tensors in blocks.items() if tensors]
            shown = valid if len(valid) < 9 else [*valid[:4], "...", *valid[-3:]]
            raise StagehandError(
                f"the override {override} names no block of this model. Use one of {', '.join(shown)}, or a "
                "module that holds several.",
                "unknown_role",
            )
        shared = {id(each) for name in named for each in blocks[name]}
        for name in (name for name in blocks if name in named or shared & set(map(id, blocks[name]))):
            if (first := locked.setdefault(name, (override, device)))[1] != device:
                raise StagehandError(
                    f"the overrides {first[0]} and {override} both cover the weights of {name}. Remove one.",
                    "conflict",
                )
    return {name: device for name, (_, device) in locked.items()}


def shard(skeleton: Skeleton, ceilings: Mapping[torch.device, int], locked: Shards) -> Shards | None:
    """Fills the devices in their order, with the CPU last. None if they cannot hold the model."""
    from accelerate import infer_auto_device_map

    taken = size_of(skeleton, locked)
    left = {device: size - taken[device] for device, size in ceilings.items()}
    if min(left.values()) < 0:
        return None
    cards = [device for device in left if device != CPU]
    # accelerate keeps room on its first card for a block that comes from the CPU. With none there, that room
    # is set aside on a card that does not exist.
    slots = [*cards] if cards and CPU in left else [None, *(cards or [CPU])]
    budgets: dict[int | str, int] = {index: left[each] if each else 0 for index, each in enumerate(slots)}
    if cards and CPU in left:
        budgets["cpu"] = left[CPU]
    rest = copy.deepcopy(skeleton.model)
    for name in locked:
        parent, _, child = name.rpartition(".")
        is_module = isinstance(getattr(rest.get_submodule(parent), child), torch.nn.Module)
        setattr(rest.get_submodule(parent), child, torch.nn.Module() if is_module else None)
    found = infer_auto_device_map(
        rest, budgets, skeleton.block_classes, clean_result=False, offload_buffers=True
    )

    shards = dict(locked)
    for name in (name for name in skeleton.blocks() if name not in locked):
        slot = next(slot for prefix, slot in found.items() if f"{name}.".startswith(f"{prefix}."))
        if (device := CPU if slot == "cpu" else None if slot == "disk" else slots[slot]) is None:
            return None
        shards[name] = device
    return shards

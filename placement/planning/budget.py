"""How much of a device a stage may have, and what a back end takes besides tensors."""

from dataclasses import dataclass

import torch

from ..devices.machine import CPU, Host
from ..units import GIB, MIB

CARD_RESERVE_BYTES = GIB
CONTEXT_BYTES = 512 * MIB  # of a card that this process has not used yet
STAGING_BYTES = 64 * MIB
_LITTLE_BYTES = 256 * MIB


@dataclass(frozen=True)
class Allowance:
    fixed_bytes: int
    share: float  # of the working memory, lost to the allocator
    gap_bytes: int  # the most that gaps between small tensors add to that
    process_bytes: int  # RAM for library code, tokenizers and the models' Python objects
    code_bytes: int  # what each kind of stage adds to that for good


# The CPU's are fitted to benchmarks/plan_accuracy.py. The GPUs' are cautious guesses.
_CPU_ALLOWANCE = Allowance(56 * MIB, 0.08, 72 * MIB, 36 * MIB, 52 * MIB)
_GPU_ALLOWANCE = Allowance(64 * MIB, 0.10, 0, 768 * MIB, 52 * MIB)


def allowance(device: torch.device) -> Allowance:
    return _CPU_ALLOWANCE if device == CPU else _GPU_ALLOWANCE


def host_reserve_bytes(host: Host) -> int:
    """What optional weights leave to the rest of the system."""
    return max(min(2 * GIB, host.size_bytes // 4), host.size_bytes // 10)


@dataclass(frozen=True)
class Room:
    """What one stage can have on a device, its model's present copies included."""

    spare_bytes: int  # with nothing evicted
    budget_bytes: int  # with resting models evicted; optional weights stay within this
    reach_bytes: int  # with the reserve used too; an estimate above this earns a warning
    capacity_bytes: int  # with nothing else there at all; a lower bound above this is refused
    limited: bool = False  # by a VRAM Limit rather than by the device

    @property
    def fit_bytes(self) -> int:
        """A stage that needs more looks for a smaller way. A little is not worth that, reserve or not."""
        return min(self.reach_bytes, max(self.budget_bytes, _LITTLE_BYTES))


def room_of(
    usable_bytes: int, reserve_bytes: int, limit_bytes: int | None, other_bytes: int, resting_bytes: int
) -> Room:
    """`usable_bytes` is what the process can have in all, and `other_bytes` what it holds beside models."""
    capacity = usable_bytes if limit_bytes is None else min(usable_bytes, limit_bytes)
    budget = min(usable_bytes - reserve_bytes, capacity) - other_bytes
    return Room(budget - resting_bytes, budget, capacity - other_bytes, capacity, capacity < usable_bytes)

"""How much of a device a stage may have, and what a back end takes besides tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

import torch

from ..config import Limit
from ..devices.machine import CPU, Card, Host, Machine
from ..policy import DEFAULT_RESERVE_MB
from ..units import GIB, MIB

CARD_RESERVE_BYTES = DEFAULT_RESERVE_MB * MIB
CONTEXT_BYTES = 512 * MIB  # of a card that this process has not used yet
_LITTLE_BYTES = 256 * MIB
_DESKTOP_BYTES = 1536 * MIB  # a desktop with a browser, and this process's own context


@dataclass(frozen=True)
class Allowance:
    fixed_bytes: int
    share: float  # of the working memory, lost to the allocator
    gap_bytes: int  # the most that gaps between small tensors add to that
    process_bytes: int  # RAM for library code, tokenizers and the models' Python objects
    code_bytes: int  # what each kind of stage adds to that for good


# The CPU's are fitted to benchmarks/plan_accuracy.py. The GPUs' share is to an H100, where CUDA's
# pool held 10 to 40% more than a pass's tensors.
_CPU_ALLOWANCE = Allowance(56 * MIB, 0.08, 72 * MIB, 20 * MIB, 52 * MIB)
_GPU_ALLOWANCE = Allowance(64 * MIB, 0.30, 0, 768 * MIB, 52 * MIB)


def allowance(device: torch.device) -> Allowance:
    return _CPU_ALLOWANCE if device == CPU else _GPU_ALLOWANCE


def host_reserve_bytes(host: Host) -> int:
    """What optional weights leave to the rest of the system."""
    return max(min(2 * GIB, host.size_bytes // 4), host.size_bytes // 10)


def foreign_bytes(card: Card) -> int:
    """What other programs hold on a card, or 0 if that is no more than a desktop's."""
    if not card.foreign_pids or card.total_bytes is None or card.free_bytes is None:
        return 0
    theirs = card.total_bytes - card.free_bytes - (card.reclaimable_bytes or 0)
    return theirs if theirs > max(_DESKTOP_BYTES, card.total_bytes // 10) else 0


def caution_bytes(card: Card) -> int:
    """What is left free, beyond the reserve, for other programs on a card to grow into."""
    return min(foreign_bytes(card) // 4, (card.total_bytes or 0) // 10)


def _card_commit_bytes(machine: Machine) -> int:
    """Windows charges a card's memory to the commit limit too. This is what the page file cannot cover."""
    host, card = machine.host, machine.visible.get(machine.main)
    if host.commit_free_bytes is None or card is None or card.unified:
        return 0
    return max(0, (card.free_bytes or 0) - (host.commit_free_bytes - host.available_bytes))


def reserve_on(machine: Machine, pool: torch.device, card_reserve_bytes: int) -> int:
    if pool == machine.ram:
        return host_reserve_bytes(machine.host) + _card_commit_bytes(machine)
    return card_reserve_bytes + caution_bytes(machine.visible[pool])


def usable_bytes(machine: Machine, device: torch.device) -> int:
    """The most that this process can have on a device."""
    host, card = machine.host, machine.visible.get(device)
    if card is None:
        return host.usable_bytes
    reclaimable = card.reclaimable_bytes or 0
    if device == machine.ram:
        return min(host.usable_bytes + reclaimable, card.total_bytes or host.size_bytes, host.size_bytes)
    if card.free_bytes is None and card.total_bytes is None:
        return host.usable_bytes  # nothing is known, so assume no less than the host has
    free = (card.total_bytes or 0) - reclaimable if card.free_bytes is None else card.free_bytes
    return free + reclaimable - (0 if device == machine.main or reclaimable else CONTEXT_BYTES)


def idle(machine: Machine) -> Machine:
    """The machine without what other programs hold just now."""
    cards = (
        replace(card, free_bytes=None, foreign_pids=()) if card.total_bytes else card
        for card in machine.cards
    )
    host = replace(machine.host, available_bytes=machine.host.size_bytes, commit_free_bytes=None)
    return replace(machine, cards=tuple(cards), host=host)


class Bound(Enum):
    """What sets a budget's capacity."""

    DEVICE = "device"
    LIMIT = "limit"
    POLICY = "policy"
    SIZE = "size"  # of the device, with nothing else on it


@dataclass(frozen=True)
class Budget:
    """What one stage can have on a device, its model's present copies included."""

    spare_bytes: int  # with nothing evicted
    allowed_bytes: int  # with resting models evicted; optional weights stay within this
    most_bytes: int  # with the reserve used too; an estimate above this earns a warning
    capacity_bytes: int  # with nothing else there at all; a lower bound above this is refused
    bound: Bound = Bound.DEVICE

    @property
    def fit_bytes(self) -> int:
        """The most that a stage takes before it looks for a smaller way. A little is not worth that."""
        return min(self.most_bytes, max(self.allowed_bytes, _LITTLE_BYTES))

    def less(self, size_bytes: int) -> Budget:
        """This budget beside others that take so much, as far as they can have it."""
        sizes = (self.spare_bytes, self.allowed_bytes, self.most_bytes)
        spare, allowed, most = (size - size_bytes for size in sizes)
        return Budget(spare, allowed, most, self.capacity_bytes, self.bound)

    def capped(self, cap_bytes: int | None) -> Budget:
        """This budget for a component that a Policy allows only so much RAM."""
        if cap_bytes is None:
            return self
        sizes = (self.spare_bytes, self.allowed_bytes, self.most_bytes, self.capacity_bytes)
        spare, allowed, most, capacity = (min(size, cap_bytes) for size in sizes)
        return Budget(spare, allowed, most, capacity, Bound.POLICY if most < self.most_bytes else self.bound)


def budget_of(
    usable_bytes: int, reserve_bytes: int, limit_bytes: int | None, other_bytes: int, resting_bytes: int
) -> Budget:
    """Works out a budget from what the process can have in all, and what it holds beside models."""
    capacity = usable_bytes if limit_bytes is None else min(usable_bytes, limit_bytes)
    allowed = min(usable_bytes - reserve_bytes, capacity) - other_bytes
    bound = Bound.LIMIT if capacity < usable_bytes else Bound.DEVICE
    return Budget(allowed - resting_bytes, allowed, capacity - other_bytes, capacity, bound)


def budget_on(
    machine: Machine,
    pool: torch.device,
    card_reserve_bytes: int,
    limit: Limit,
    other_bytes: int = 0,
    resting_bytes: int = 0,
) -> Budget:
    reserve, limit_bytes = reserve_on(machine, pool, card_reserve_bytes), limit.on(pool, pool == machine.ram)
    return budget_of(usable_bytes(machine, pool), reserve, limit_bytes, other_bytes, resting_bytes)

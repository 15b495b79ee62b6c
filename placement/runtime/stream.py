"""Bringing layers to the compute device ahead of their turn, through one reused arena."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from ..devices.machine import CPU
from ..planning.cost import MAX_LAYERS_AHEAD
from ..planning.stage_plan import StagePlan
from ..planning.streaming import least_arena_bytes
from .arena import Arena, aligned
from .forms import Values
from .layer import Layer
from .order import LayerOrder
from .pinning import Pinner
from .slot import Slot
from .transfer import READERS, Copies, CudaLink, Fill, HostLink, Link, shaped

Fetched = dict[Slot, Values]


def arena_bytes_for(slots: list[Slot]) -> int:
    return sum(aligned(weight.held.size_bytes) for slot in slots for weight in slot.weights)


@dataclass(frozen=True)
class _Ticket:
    start: int
    fetched: Fetched
    fill: Fill


class Stream:
    """All methods run on the compute thread. Layers go by their names."""

    def __init__(
        self, missing: dict[str, list[Slot]], size_bytes: int, link: Link, order: LayerOrder
    ) -> None:
        self._link = link
        self._order = order
        self._arena = Arena(size_bytes)
        self._memory = link.empty(size_bytes)
        sized = {name: (slots, arena_bytes_for(slots)) for name, slots in missing.items()}
        self._missing = {name: each for name, each in sized.items() if each[1] <= size_bytes}
        self._ahead: dict[str, _Ticket] = {}
        self._lent: dict[str, _Ticket] = {}
        self._has_begun = False

    @property
    def size_bytes(self) -> int:
        return self._arena.size_bytes

    @property
    def device(self) -> torch.device:
        return self._memory.device

    def acquire(self, name: str) -> Fetched:
        """The layer's missing weights, valid until `release`. Empty if the stream does not carry it."""
        ticket, is_foreseen = self._ahead.pop(name, None), self._has_begun
        if ticket is None and name in self._missing:
            ticket, is_foreseen = self._demand(name), False
        if ticket:
            self._lent[name] = ticket
        if not is_foreseen:
            self._has_begun = True
            self._look_ahead()
        if ticket is None:
            return {}
        self._link.wait(ticket.fill)
        return ticket.fetched

    def release(self, name: str) -> None:
        """Gives the layer's range back, to be refilled while whatever follows computes."""
        if ticket := self._lent.pop(name, None):
            self._arena.give_back(ticket.start)
            self._look_ahead()

    def close(self) -> None:
        self._link.close()

    def _demand(self, name: str) -> _Ticket | None:
        """A wrong guess: the layer goes ahead of every fill that has not begun."""
        for other, ahead in reversed(list(self._ahead.items())):
            if ahead.fill.tasks and ahead.fill.tasks[0].cancel():
                self._abandon(other)
        while (ticket := self._issue(name)) is None and self._ahead:
            self._abandon(next(reversed(self._ahead)))
        return ticket

    def _look_ahead(self) -> None:
        expected = {self._order.last}  # which may have yet to acquire what was brought for it
        for name in islice(filter(self._missing.__contains__, self._order.after_last()), MAX_LAYERS_AHEAD):
            expected.add(name)
            while name not in self._ahead and name not in self._lent:
                if ticket := self._issue(name):
                    self._ahead[name] = ticket
                elif stale := next((other for other in self._ahead if other not in expected), None):
                    self._abandon(stale)
                else:
                    return

    def _issue(self, name: str) -> _Ticket | None:
        slots, size_bytes = self._missing[name]
        start = self._arena.take(size_bytes)
        if start is None:
            return None
        fetched, offset = {}, start
        copies: Copies = []
        for slot in slots:
            sources, merged_form = slot.supply()
            tensors = []
            for source in sources:
                tensors.append(shaped(self._memory[offset:], source))
                offset += aligned(source.size_bytes)
            fetched[slot] = Values(tensors, merged_form)
            copies += zip(sources, tensors, strict=True)
        return _Ticket(start, fetched, self._link.fill(copies))

    def _abandon(self, name: str) -> None:
        ticket = self._ahead.pop(name)
        self._link.abandon(ticket.fill)
        self._arena.give_back(ticket.start)


def open_stream(
    layers: Sequence[Layer],
    device: torch.device,
    plan: StagePlan | None,
    pinner: Pinner | None,
    order: LayerOrder,
) -> Stream | None:
    """For those of the layers that lack weights on the device, if any do."""

    def is_missing(slot: Slot) -> bool:
        if slot.merged is not None or device in slot.copies or slot.is_edited:
            return False
        # Other makers' GPUs are only touched from the compute thread, so only file reads run ahead.
        return device.type == "cuda" or all(each.type == "cuda" for each in slot.devices())

    missing = {layer.name: list(filter(is_missing, layer.slots)) for layer in layers if layer.borrows}
    missing = {name: slots for name, slots in missing.items() if slots}
    sizes = [arena_bytes_for(slots) for slots in missing.values()]
    # A model that gave way after it was planned streams more than its plan says.
    planned = plan.arena_bytes if plan and plan.streamed_bytes else least_arena_bytes(sizes)
    size_bytes = min(sum(sizes), planned)
    if not size_bytes:
        return None
    # On the CPU more readers only take cores from compute.
    link = CudaLink(device, pinner) if pinner else HostLink(1 if device == CPU else READERS)
    return Stream(missing, size_bytes, link, order)

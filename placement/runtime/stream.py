"""Bringing layers to the compute device ahead of their turn, through one reused arena."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from ..weights.source import Source
from .arena import Arena, aligned
from .layer import Layer
from .order import LayerOrder
from .slot import Slot
from .transfer import Link, shaped

_MAX_AHEAD = 16

Fetched = dict[Slot, list[torch.Tensor]]


def arena_bytes_for(slots: list[Slot]) -> int:
    return sum(aligned(weight.held.size_bytes) for slot in slots for weight in slot.weights)


@dataclass(frozen=True)
class _Ticket:
    start: int
    fetched: Fetched
    filling: Future[Any]


class Stream:
    """All methods run on the compute thread; one worker does the reading and copying."""

    def __init__(self, missing: dict[Layer, list[Slot]], link: Link, order: LayerOrder) -> None:
        self._link = link
        self._order = order
        self._arena = Arena(link.arena.numel())
        self._missing = {layer.name: (slots, arena_bytes_for(slots)) for layer, slots in missing.items()}
        self._missing = {
            name: each for name, each in self._missing.items() if each[1] <= self._arena.size_bytes
        }
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="stagehand-stream")
        self._ahead: dict[str, _Ticket] = {}
        self._lent: dict[str, _Ticket] = {}

    @property
    def size_bytes(self) -> int:
        return self._arena.size_bytes

    @property
    def device(self) -> torch.device:
        return self._link.arena.device

    def acquire(self, layer: Layer) -> Fetched:
        """The layer's missing weights, valid until `release`. Empty if the stream does not carry it."""
        if layer.name not in self._missing:
            return {}
        fence = self._link.fence()
        ticket = self._ahead.pop(layer.name, None) or self._demand(layer.name, fence)
        if ticket is None:
            return {}
        self._lent[layer.name] = ticket
        self._look_ahead(layer.name, fence)
        self._link.wait(ticket.filling.result())
        return ticket.fetched

    def release(self, layer: Layer) -> None:
        if ticket := self._lent.pop(layer.name, None):
            self._retire(ticket)

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._link.close()

    def _demand(self, name: str, fence: Any) -> _Ticket | None:
        """A wrong guess: the layer goes ahead of every fill that has not begun."""
        for other in [other for other, ticket in self._ahead.items() if ticket.filling.cancel()]:
            self._retire(self._ahead.pop(other))
        while (ticket := self._issue(name, fence)) is None and self._ahead:
            self._retire(self._ahead.pop(next(iter(self._ahead))))
        return ticket

    def _look_ahead(self, name: str, fence: Any) -> None:
        expected = list(islice(filter(self._missing.__contains__, self._order.after(name)), _MAX_AHEAD))
        for upcoming in expected:
            while upcoming not in self._ahead and upcoming not in self._lent:
                if ticket := self._issue(upcoming, fence):
                    self._ahead[upcoming] = ticket
                elif stale := next((other for other in self._ahead if other not in expected), None):
                    self._retire(self._ahead.pop(stale))
                else:
                    return

    def _issue(self, name: str, fence: Any) -> _Ticket | None:
        slots, size_bytes = self._missing[name]
        start = self._arena.take(size_bytes)
        if start is None:
            return None
        fetched: Fetched = {slot: [] for slot in slots}
        copies = []
        offset = start
        for slot in slots:
            for source in slot.sources():
                out = shaped(self._link.arena[offset:], source)
                fetched[slot].append(out)
                copies.append((source, out))
                offset += aligned(source.size_bytes)
        return _Ticket(start, fetched, self._worker.submit(self._fill, copies, fence))

    def _fill(self, copies: list[tuple[Source, torch.Tensor]], fence: Any) -> Any:
        with torch.inference_mode():  # it is per thread, and the arena may be an inference tensor
            return self._link.fill(copies, fence)

    def _retire(self, ticket: _Ticket) -> None:
        # The one worker runs fills in order, so a fill that has begun ends before its range is reused.
        ticket.filling.cancel()
        self._arena.give_back(ticket.start)

"""Page-locking host buffers, so that a card can copy from them directly."""

import contextlib
import ctypes
import logging
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Protocol

import torch

from ..transfer_sizes import STAGING_BYTES
from .host_memory import Pages, pages_of

log = logging.getLogger(__name__)


class PinAccount(Protocol):
    """The count of page-locked memory that the pack shares with the program around it."""

    own_bytes: int  # the pack's part of it

    def left_bytes(self, wanted_bytes: int) -> int:
        """How much more may be locked, once idle models of that program have made room for the wish."""

    def pin(self, tensor: torch.Tensor) -> bool: ...

    def unpin(self, tensor: torch.Tensor) -> None: ...


class Pinner:
    """Locks buffers for one card, within the account and within a limit on the pack's total."""

    def __init__(self, card: torch.device, account: PinAccount, limit_bytes: int | None) -> None:
        self._card, self._account, self._limit_bytes = card, account, limit_bytes
        self._is_refused = False
        self._pinned: list[weakref.ref[Pages]] = []

    def left_bytes(self, wanted_bytes: int) -> int:
        """How much more may be locked. Below 0 if the pack is above a limit that was since lowered."""
        if self._limit_bytes is None:
            return self._account.left_bytes(wanted_bytes)
        within_limit = self._limit_bytes - self._account.own_bytes
        return min(within_limit, self._account.left_bytes(min(wanted_bytes, within_limit)))

    def pin_weights(self, wanted: Iterable[torch.Tensor], others: Iterable[torch.Tensor] = ()) -> None:
        """Locks `wanted` in order, leaving room for the staging ring. `others` are unlocked to make room."""
        waiting = [pages for pages in _pages_of(wanted) if not pages.unpin]
        needed_bytes = sum(map(len, waiting)) + STAGING_BYTES
        left_bytes = self.left_bytes(needed_bytes)
        for pages in _pages_of(others) if left_bytes < needed_bytes else ():
            if left_bytes < needed_bytes and pages.unpin:
                _unpin(pages)
                left_bytes = self.left_bytes(needed_bytes)

        for pages in waiting:
            if self._is_refused or len(pages) + STAGING_BYTES > left_bytes:
                continue
            if self._pin(pages):
                self._pinned.append(weakref.ref(pages))
                left_bytes -= len(pages)
                continue
            # The driver's own limit is lower, and the ring must be within it.
            most_bytes = self._account.own_bytes - STAGING_BYTES
            while self._pinned and self._account.own_bytes > most_bytes:
                if (latest := self._pinned.pop()()) is not None:
                    _unpin(latest)

    def pin_ring(self, buffer: torch.Tensor) -> None:
        if (pages := pages_of(buffer)) is not None:
            self._pin(pages)

    def _pin(self, pages: Pages) -> bool:
        # Over the same bytes without owning them, so that the pages still go with their last tensor.
        alias = torch.frombuffer((ctypes.c_char * len(pages)).from_address(pages.address), dtype=torch.uint8)
        with torch.cuda.device(self._card):
            if self._account.pin(alias):
                pages.unpin = partial(_release, self._account, alias, self._card)
                return True
            # CUDA keeps the failure for the next kernel launch, so spend it on one that does not matter.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._card).add_(1)
        if not self._is_refused:
            log.warning("Stagehand: the driver refused page-locked memory; carrying on with slower copies.")
        self._is_refused = True
        return False


def unpin(tensors: Iterable[torch.Tensor]) -> None:
    for pages in _pages_of(tensors):
        _unpin(pages)


def _pages_of(tensors: Iterable[torch.Tensor]) -> Iterable[Pages]:
    return (pages for pages in map(pages_of, tensors) if pages is not None)


def _unpin(pages: Pages) -> None:
    release, pages.unpin = pages.unpin, None
    if release:
        release()


def _release(account: PinAccount, alias: torch.Tensor, card: torch.device) -> None:
    torch.cuda.synchronize(card)
    account.unpin(alias)

"""Noticing that a card's driver swaps to RAM. On Windows it does so in place of failing, without a word."""

import logging
import platform
import sys
import time

import torch

from ...planning import wording
from ...planning.rates import StageRates
from ...planning.timing import duration_of
from ...units import MIB
from ..memory import unreserved_bytes
from .managed import AnnouncedPass
from .run import Run

log = logging.getLogger(__name__)

DRIVER_SWAPS = sys.platform == "win32" or "microsoft" in platform.release().lower()  # and under WSL
_SLOWNESS, _LEAST_DELAY_S = 3, 1.0
_FULL_BYTES = 256 * MIB


class CrawlWatch:
    """Slow steps have many causes, and a full card is often harmless. It takes both."""

    def __init__(self, run: Run, device: torch.device, current: AnnouncedPass, rates: StageRates) -> None:
        self._run, self._device, self._current, self._rates = run, device, current, rates
        self._is_on = DRIVER_SWAPS and device.type == "cuda"
        self._steps_s: list[float] = []
        self._start_s = self._now()

    def begin_step(self) -> None:
        self._start_s = self._now()

    def end_step(self) -> None:
        """A pass without steps is one step."""
        if not self._is_on:
            return
        seconds = self._now() - self._start_s
        # The plan's time is a simulation, so it comes last.
        if seconds > _LEAST_DELAY_S and unreserved_bytes(self._device) < _FULL_BYTES:
            expected_s = self._expected_s()
            if expected_s and seconds > max(_SLOWNESS * expected_s, expected_s + _LEAST_DELAY_S):
                self._tell(seconds / expected_s)
        self._steps_s.append(seconds)

    def _now(self) -> float:
        return time.perf_counter() - self._current.activation_s

    def _expected_s(self) -> float:
        """The plan's time or the longest earlier step's, whichever is less. The first step warms up."""
        plan = self._current.plan if self._current.is_plain else None
        planned = plan and duration_of(plan, 1, 0, 0, self._rates)
        known = (planned.seconds if planned else 0, max(self._steps_s[1:], default=0))
        return min(filter(None, known), default=0)

    def _tell(self, slowness: float) -> None:
        self._is_on = self._current.is_plain = False  # and its times are not this machine's rates
        message = wording.crawl_text(self._current.footprint.title, slowness, self._device, self._run.machine)
        log.warning("Stagehand: %s", message)
        if self._run.stage:
            self._run.stage.report.crawl = message

"""The thread on which analyses take turns, off the server's event loop. A run's goes first."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...errors import StagehandError
from ...pacing import Pace, Stopped
from ...tracing.weightless import LOCK

T = TypeVar("T")

SECONDS_VARIABLE = "STAGEHAND_PLAN_SECONDS"
_SECONDS = 10
_PAUSE_SECONDS = 0.1


class AnalyzerThread:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="analyzer")  # it starts with the first
        self._waiting_runs = 0

    async def for_run(self, work: Callable[[], T]) -> T:
        self._waiting_runs += 1
        try:
            return await self._at(Pace(_deadline()), work)
        finally:
            self._waiting_runs -= 1

    async def for_client(self, work: Callable[[], T], has_left: Callable[[], bool]) -> T | None:
        """Gives way whenever a run needs the thread or a trace, and begins again. None if the client left."""
        deadline = _deadline()
        while not has_left():
            try:
                return await self._at(Pace(deadline, lambda: self._is_in_the_way or has_left()), work)
            except Stopped:
                await asyncio.sleep(_PAUSE_SECONDS)
        return None

    @property
    def _is_in_the_way(self) -> bool:
        return self._waiting_runs > 0 or LOCK.is_awaited

    async def _at(self, pace: Pace, work: Callable[[], T]) -> T:
        def paced() -> T:
            with pace.kept():
                pace.check()
                return work()

        return await asyncio.get_running_loop().run_in_executor(self._executor, paced)


def _deadline() -> float:
    try:
        return time.monotonic() + float(os.environ.get(SECONDS_VARIABLE, _SECONDS))
    except ValueError:
        raise StagehandError(f"{SECONDS_VARIABLE} is not a number. Give seconds, or unset it.") from None

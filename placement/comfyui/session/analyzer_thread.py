"""The thread on which analyses take turns, off the server's event loop. A run's goes first."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...pacing import Pace, Stopped
from ...tracing.weightless import LOCK

T = TypeVar("T")

_PAUSE_SECONDS = 0.1


class AnalyzerThread:
    seconds: float = 10  # from a request to its deadline

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="analyzer")  # it starts with the first
        self._waiting_runs = 0

    async def for_run(self, work: Callable[[], T]) -> T:
        self._waiting_runs += 1
        try:
            return await self._at(Pace(time.monotonic() + self.seconds), work)
        finally:
            self._waiting_runs -= 1

    async def for_client(self, work: Callable[[], T], has_left: Callable[[], bool]) -> T | None:
        """Gives way whenever a run needs the thread or a trace, and begins again. None if the client left."""
        deadline = time.monotonic() + self.seconds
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

        return await asyncio.get_running_loop().run_in_executor(self._executor, _on_passing_thread, paced)


def _on_passing_thread(work: Callable[[], T]) -> T:
    """A thread that has run a large tensor operation keeps OpenMP workers until it ends. With more workers
    than cores, GNU OpenMP sleeps between operations, which slows all of the process's work on the CPU."""
    with ThreadPoolExecutor(1, thread_name_prefix="analysis") as passing:
        return passing.submit(work).result()

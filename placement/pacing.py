"""Keeping an analysis within its time, and out of the way of a run."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


# Neither is an `Exception`, which a model's code or a rule's fallback would take for a fault of its own.
class OutOfTime(BaseException):
    """The deadline has passed during work that has a fallback."""


class Stopped(BaseException):
    """The analysis is not wanted any more, or not just now."""


@dataclass
class Pace:
    deadline: float = math.inf  # on the monotonic clock
    must_stop: Callable[[], bool] = bool
    is_late: bool = False  # some work was given up
    has_fallback: bool = False  # the work that is under way

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self.deadline

    def check(self) -> None:
        if self.must_stop():
            raise Stopped
        if self.has_fallback and self.is_over:
            self.is_late = True
            raise OutOfTime

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Makes this the pace of the present thread."""
        token = _PACE.set(self)
        try:
            yield
        finally:
            _PACE.reset(token)

    @contextmanager
    def with_fallback(self) -> Iterator[None]:
        """What runs inside ends with `OutOfTime` at the deadline."""
        before, self.has_fallback = self.has_fallback, True
        try:
            self.check()
            yield
        finally:
            self.has_fallback = before


_PACE: ContextVar[Pace | None] = ContextVar("stagehand_pace", default=None)


def current_pace() -> Pace:
    """A run has no deadline, and nothing stops it here."""
    return _PACE.get() or Pace()


class AwaitedLock:
    """A reentrant lock that tells its holder when another thread waits for it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: list[None] = []

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiting)

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            self._waiting.append(None)
            self._lock.acquire()
            self._waiting.pop()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

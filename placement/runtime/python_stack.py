"""Room on Python's stack for all the calls of a pass.

From 3.11 that stack grows in blocks of 16 KiB. A call that crosses into a new block maps it, and its return
unmaps it. Where that happens inside a model's layers, it happens thousands of times in each step.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A frame of 128 KiB gets a block of twice that. Its own part is never touched, and the rest is for its calls.
_FRAME_SLOTS = 1 << 14


def with_stack_room(function: Callable[P, T]) -> Callable[P, T]:
    def in_a_large_frame(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    in_a_large_frame.__code__ = in_a_large_frame.__code__.replace(co_stacksize=_FRAME_SLOTS)
    return wraps(function)(in_a_large_frame)

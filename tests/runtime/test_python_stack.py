"""At no depth of its caller does a pass map and unmap Python's stack for each of its calls."""

import pytest

from comfyui_stagehand.placement.runtime.python_stack import with_stack_room

resource = pytest.importorskip("resource")


def at_depth(depth, function, *args):
    return at_depth(depth - 1, function, *args) if depth else function(*args)


def page_faults(calls):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(calls):
        at_depth(20, int)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_calls_take_no_fresh_pages_at_any_depth():
    roomy = with_stack_room(page_faults)
    assert max(min(at_depth(depth, roomy, 200) for _ in range(3)) for depth in range(200)) < 100

"""Which layer is expected next, and that reused memory is never lent twice."""

import random
from types import SimpleNamespace

import pytest

from comfyui_stagehand.placement.measures import Call
from comfyui_stagehand.placement.planning.visits import visits_of
from comfyui_stagehand.placement.runtime.arena import Arena
from comfyui_stagehand.placement.runtime.cast_buffer import CastBuffer
from comfyui_stagehand.placement.runtime.order import LayerOrder
from comfyui_stagehand.placement.units import KIB


def order_after(ran, expected="", defined="abcdef"):
    order = LayerOrder(defined)
    if expected:
        order.expect(visits_of(map(Call, expected), defined))
    for name in ran:
        order.ran(name)
    return order


@pytest.mark.parametrize(
    ("expected", "ran", "following"),
    [
        ("", "b", "cdef"),
        ("badcef", "b", "adcef"),
        ("badcef", "bdcefb", "dcef"),  # what ran corrects what was expected
        ("", "abcdefab", "cdefa"),  # it wraps into the next step
        ("abcbcbcdef", "abcbc", "def"),  # chunks do not make a loop of it
        ("", "abcbcbcdefa", "bcdef"),
    ],
)
def test_the_order_that_is_expected(expected, ran, following):
    assert "".join(order_after(ran, expected).after_last()) == following


def test_a_repeat_is_expected_from_the_trace_or_from_the_last_pass():
    def repeats(ran, expected=""):
        return order_after(ran, expected).will_repeat(ran[-1])

    assert [repeats("abcbcb"[:count], "abcbcbcdef") for count in range(1, 7)] == [0, 1, 1, 1, 1, 0]
    assert [repeats(ran) for ran in ("ab", "abb", "abbcdefab", "abbcdefabb")] == [0, 1, 1, 0]


def test_arena_ranges_never_overlap():
    rng, arena, taken, granted = random.Random(0), Arena(64 * 512), {}, 0
    for _ in range(3000):
        size = 512 * rng.randint(1, 30)
        if (start := arena.take(size)) is None:
            assert taken, "an empty arena has room for anything up to its size"
            arena.give_back(victim := rng.choice(list(taken)))
            del taken[victim]
        else:
            assert start + size <= arena.size_bytes
            assert all(start + size <= a or b <= start for a, b in taken.items())
            taken[start], granted = start + size, granted + 1
    assert granted > 1000


def test_a_layer_inside_another_and_one_too_large_get_memory_of_their_own():
    class Slot:
        def __init__(self, size_bytes):
            self.size_bytes = size_bytes

        def value(self, fetched, memory):
            return memory(self.size_bytes)

    def call(*sizes):
        layer = SimpleNamespace(slots=[Slot(size) for size in sizes])
        return layer, *buffer.values(layer, {}, ()).values()

    buffer = CastBuffer(4 * KIB)
    outer, first, second, too_large = call(100, 100, 4 * KIB)
    inside, inner = call(100)
    buffer.release(inside)
    _, late = call(100)
    for number, each in enumerate(taken := (first, second, too_large, inner, late)):
        each.fill_(number)
    assert [each.unique().tolist() for each in taken] == [[0], [1], [2], [3], [4]]
    buffer.release(outer)
    assert call(100)[1].data_ptr() == first.data_ptr()

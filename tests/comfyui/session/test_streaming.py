"""The stream runs ahead in the layers' real order, in bounded memory, with every wait that CUDA needs."""

import random

import pytest
import torch

from comfyui_stagehand.placement.planning.visits import Call, visits_of
from comfyui_stagehand.placement.runtime.arena import Arena
from comfyui_stagehand.placement.runtime.order import LayerOrder
from comfyui_stagehand.placement.runtime.stream import Stream
from comfyui_stagehand.placement.runtime.transfer import CudaLink
from comfyui_stagehand.placement.units import MIB
from jobs import DISK, Job, bytes_read, staged_models
from testbed import models


def order_after(ran, expected="", defined="abcdef"):
    order = LayerOrder(defined)
    if expected:
        order.expect(visits_of(map(Call, expected), defined))
    for name in ran:
        order.ran(name)
    return order


@pytest.mark.cpu_only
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


@pytest.mark.cpu_only
def test_a_repeat_is_expected_from_the_trace_or_from_the_last_pass():
    def repeats(ran, expected=""):
        return order_after(ran, expected).will_repeat(ran[-1])

    assert [repeats("abcbcb"[:count], "abcbcbcdef") for count in range(1, 7)] == [0, 1, 1, 1, 1, 0]
    assert [repeats(ran) for ran in ("ab", "abb", "abbcdefab", "abbcdefabb")] == [0, 1, 1, 0]


@pytest.mark.cpu_only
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


@pytest.fixture
def misses(monkeypatch):
    """The layers that were not on their way when they were needed."""
    names, demand = [], Stream._demand
    monkeypatch.setattr(Stream, "_demand", lambda self, name: names.append(name) or demand(self, name))
    return names


def test_layers_are_on_their_way_before_they_are_needed(comfy, misses, models_dir):
    missed_so_far = []
    comfy.run(
        *Job("wan", DISK, models.WAN_MEDIUM)
        .each_step(lambda: missed_so_far.append(len(misses)))
        .latent(steps=3)
    )
    assert sum(layer.borrows for layer in staged_models(models.WAN_MEDIUM)[0].layers) > 80
    assert missed_so_far[1] == 1  # the very first layer: the trace gave the order of the rest
    assert len(misses) <= 2  # and the jump back to it
    # Three passes, and one arena read ahead for a fourth.
    assert bytes_read() < 3 * models.model_path(models_dir, models.WAN_MEDIUM).stat().st_size + 65 * MIB


@pytest.mark.cpu_only
def test_the_buffers_are_smaller_than_one_flux_block(comfy):
    sizes = []
    job = Job("flux", DISK)
    job.each_step(lambda: sizes.append(staged_models(models.FLUX)[0].plan.arena_bytes))
    comfy.run(*job.latent(steps=1))
    assert 2 * 108 * MIB < sizes[0] < 648 * MIB / 2  # two of its largest layers, and half a block


def skip_compute_wait(monkeypatch):
    monkeypatch.setattr(CudaLink, "wait", lambda self, filled: None)


def skip_fence(monkeypatch):
    monkeypatch.setattr(CudaLink, "fence", lambda self: torch.cuda.Event())


def skip_slot_wait(monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda self: None)


@pytest.mark.parametrize("plant", [skip_compute_wait, skip_fence, skip_slot_wait])
def test_the_checker_catches_each_missing_wait(comfy, machine, monkeypatch, plant):
    if plant is skip_compute_wait:
        # A worker that is far ahead has waited for the copy itself, to reuse its slot. Then there is no race.
        monkeypatch.setattr(Stream, "_look_ahead", lambda self: None)
    comfy.run(*Job("wan", DISK).latent(seed=1))
    assert machine.races == []
    plant(monkeypatch)
    comfy.run(*Job("wan", DISK).latent(seed=2))
    assert machine.races
    machine.races.clear()

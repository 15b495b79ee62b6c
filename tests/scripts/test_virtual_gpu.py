"""The virtual cards must fail where real ones do, or the tests that run on them prove nothing."""

import gc
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

SLOT_BYTES = 4096

planted_then_fixed = pytest.mark.parametrize("correct", [False, True], ids=["planted", "fixed"])


def expect_race(machine, phrase, *, unless):
    found = list(machine.races)
    machine.races.clear()
    if unless:
        assert found == []
    else:
        assert any(phrase in race for race in found), found


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def card(machine, monkeypatch):
    # Garbage from earlier tests would change the count when it is collected.
    gc.collect()
    card = machine.cards[1]
    monkeypatch.setattr(card, "capacity", card.used + 1000)
    card.reset_peak()
    return card


@pytest.fixture
def arena(machine):
    arena = torch.zeros(2 * SLOT_BYTES, dtype=torch.uint8, device="cuda:1")
    torch.cuda.synchronize(1)
    yield arena
    torch.cuda.synchronize(1)


@pytest.fixture
def copy_stream(machine):
    return torch.cuda.Stream("cuda:1")


@pytest.fixture
def slot(machine):
    slot = torch.frombuffer(memoryview(mmap.mmap(-1, SLOT_BYTES)), dtype=torch.uint8)
    assert torch.cuda.cudart().cudaHostRegister(slot.data_ptr(), SLOT_BYTES, 0) == 0
    yield slot
    torch.cuda.synchronize(1)
    if slot.is_pinned():
        torch.cuda.cudart().cudaHostUnregister(slot.data_ptr())


def upload(target, source, stream):
    """Copies from a worker thread, and returns the event that marks the end."""

    def work():
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
            return stream.record_event()

    return in_thread(work)


def test_allocation_past_the_capacity_fails(card):
    held = torch.empty(600, dtype=torch.uint8, device="cuda:1")
    assert torch.cuda.mem_get_info(1) == (400, card.capacity)
    for allocate in (held.clone, lambda: held + 1, lambda: torch.ones(101).to("cuda:1")):
        with pytest.raises(torch.OutOfMemoryError):
            allocate()
    card.capacity += 200
    assert held.clone().device == held.device


def test_bytes_are_freed_with_the_last_view(card):
    before = card.used
    whole = torch.empty(800, dtype=torch.uint8, device="cuda:1")
    weight = torch.nn.Parameter(whole[64:128].view(torch.float16).view(4, 8))
    del whole
    assert card.used == before + 800
    del weight
    assert (card.used, card.peak) == (before, before + 800)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_are_an_error(machine, other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, 2, device="cuda:0") @ torch.ones(2, 2, device=other)


def test_host_scalars_and_indices_are_allowed(machine):
    values = torch.arange(4, device="cuda:1")
    assert (values[torch.tensor([1, 3])] * torch.tensor(2) % 4).tolist() == [2, 2]


def test_only_bytes_from_elsewhere_count_as_received(machine):
    before = [card.bytes_received for card in machine.cards]
    torch.ones(10).to("cuda:0").clone().to("cuda:1").half().cpu()
    assert [card.bytes_received for card in machine.cards] == [count + 40 for count in before]


def test_the_current_device_and_stream_belong_to_the_thread(copy_stream):
    def current():
        return torch.ones(1).to("cuda").device.index, torch.cuda.current_stream(1) == copy_stream

    with torch.cuda.stream(copy_stream):
        assert current() == (1, True)
        assert in_thread(current) == (0, False)
    assert current() == (0, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_are_float32_whatever_the_alignment(machine, dtype):
    inputs, weight = torch.randn(1, 256).to(dtype), torch.randn(64, 256).to(dtype)
    shifted = torch.empty(weight.numel() + 1, dtype=dtype, device="cuda:0")[1:].view_as(weight).copy_(weight)
    expected = (inputs.float() @ weight.float().T).to(dtype)
    assert torch.equal((inputs.cuda() @ shifted.T).cpu(), expected)


def test_fp8_products_need_a_recent_card(machine, monkeypatch):
    ones = torch.ones(16, 16, device="cuda:0").to(torch.float8_e4m3fn)
    scale = torch.tensor(0.5, device="cuda:0")
    with pytest.raises(RuntimeError, match="compute capability"):
        torch._scaled_mm(ones, ones.T, scale, scale, out_dtype=torch.float16)
    monkeypatch.setattr(machine.cards[0], "capability", (8, 9))
    assert torch._scaled_mm(ones, ones.T, scale, scale, out_dtype=torch.float16).eq(4).all()


def test_pinned_bytes_follow_registration(machine, slot):
    assert slot.is_pinned()
    before = machine.pinned_bytes
    assert int(torch.cuda.cudart().cudaHostUnregister(slot.data_ptr())) == 0
    assert not slot.is_pinned()
    assert machine.pinned_bytes == before - SLOT_BYTES


def test_refused_pinning_fails_the_next_kernel_once(machine, monkeypatch):
    host, values = torch.ones(4), torch.ones(4, device="cuda:0")
    monkeypatch.setattr(machine, "refuse_pinning", True)
    assert torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0) != 0
    assert not host.is_pinned()
    with pytest.raises(RuntimeError, match="CUDA error"):
        values + 1
    assert (values + 1).sum() == 8


@planted_then_fixed
def test_compute_must_wait_for_its_copy(machine, arena, slot, copy_stream, correct):
    copied = upload(arena[:SLOT_BYTES], slot, copy_stream)
    if correct:
        torch.cuda.current_stream(1).wait_event(copied)
    arena[SLOT_BYTES - 4 : SLOT_BYTES].view(torch.float32).neg()
    expect_race(machine, "neg reads", unless=correct)


def test_other_ranges_of_the_storage_are_free_to_use(machine, arena, slot, copy_stream):
    arena[SLOT_BYTES:].add_(1)
    upload(arena[:SLOT_BYTES], slot, copy_stream)
    arena[SLOT_BYTES:].add_(1)
    assert machine.races == []


@planted_then_fixed
def test_a_copy_must_wait_for_the_last_reader(machine, arena, slot, copy_stream, correct):
    computed = torch.cuda.current_stream(1).record_event()
    arena[:8].view(torch.float32).neg()
    if correct:
        computed.record(torch.cuda.current_stream(1))
    copy_stream.wait_event(computed)
    upload(arena[:SLOT_BYTES], slot, copy_stream)
    expect_race(machine, "where neg reads", unless=correct)


@planted_then_fixed
def test_the_host_must_wait_before_it_refills_a_slot(machine, arena, slot, copy_stream, correct):
    copied = upload(arena[:SLOT_BYTES], slot, copy_stream)
    torch.cuda.current_stream(1).wait_event(copied)
    if correct:
        copied.synchronize()
    memoryview(slot.numpy())[100] = 7
    torch.cuda.synchronize(1)
    expect_race(machine, "refilled", unless=correct)


def test_pageable_memory_can_be_refilled_at_once(machine, arena, copy_stream):
    pageable = torch.ones(SLOT_BYTES, dtype=torch.uint8)
    copied = upload(arena[:SLOT_BYTES], pageable, copy_stream)
    pageable.zero_()
    copied.synchronize()
    assert arena.sum() == SLOT_BYTES
    assert machine.races == []


@planted_then_fixed
def test_fresh_memory_belongs_to_its_stream(machine, slot, copy_stream, correct):
    fresh = torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cuda:1")
    if correct:
        copy_stream.wait_stream(torch.cuda.current_stream(1))
    upload(fresh, slot, copy_stream).synchronize()
    expect_race(machine, "the allocation", unless=correct)


@planted_then_fixed
def test_unregistering_must_wait_for_copies(machine, arena, slot, copy_stream, correct):
    upload(arena[:SLOT_BYTES], slot, copy_stream)
    if correct:
        copy_stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(slot.data_ptr())
    expect_race(machine, "unregistered", unless=correct)


@planted_then_fixed
def test_freeing_must_allow_for_other_streams(machine, copy_stream, correct):
    with torch.cuda.stream(copy_stream):
        weight = torch.ones(4, device="cuda:1")
    torch.cuda.current_stream(1).wait_stream(copy_stream)
    weight.neg()
    if correct:
        weight.record_stream(torch.cuda.current_stream(1))
    del weight
    expect_race(machine, "freed", unless=correct)


@pytest.mark.parametrize("wait", [torch.Tensor.cpu, torch.Tensor.item, lambda one: one.copy_(torch.ones(1))])
def test_blocking_calls_wait_for_their_stream(machine, arena, copy_stream, wait):
    with torch.cuda.stream(copy_stream):
        arena.add_(1)
        wait(torch.ones(1, device="cuda:1"))
    arena.add_(1)
    assert machine.races == []


@planted_then_fixed
def test_a_copy_between_cards_orders_only_their_current_streams(machine, arena, copy_stream, correct):
    with torch.cuda.stream(copy_stream):
        arena.add_(1)
    with torch.cuda.stream(copy_stream if correct else None):
        arena.copy_(torch.zeros_like(arena, device="cuda:0"))
        arena.add_(1)
    expect_race(machine, "copy_ writes", unless=correct)

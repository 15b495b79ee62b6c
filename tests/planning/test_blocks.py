"""Finding a model's blocks by its layers' names, and sharing them out."""

from itertools import accumulate, combinations_with_replacement, pairwise

from hypothesis import given
from hypothesis import strategies as st

from comfyui_stagehand.placement.measures import Call
from comfyui_stagehand.placement.planning.blocks import block_counts, blocks_of


def test_a_block_has_its_own_weights_and_its_inner_blocks_and_they_come_as_they_run():
    layers = ["time.0", "blocks.0", "blocks.0.ffn.0", "blocks.0.inner.1.q", "blocks.1.q", "vace.0.q", "head"]
    calls = [Call(each) for each in ("time.0", "blocks.0.ffn.0", "vace.0.q", "blocks.1.q")]
    assert list(blocks_of(layers, calls).items()) == [
        ("blocks.0", [1, 2, 3]),
        ("vace.0", [5]),
        ("blocks.1", [4]),
    ]


def test_shares_follow_room_and_speed():
    assert block_counts([1] * 12, [20, 10], [1, 1]) == [8, 4]
    assert block_counts([1] * 12, [20, 20], [1, 3]) == [3, 9]
    assert block_counts([1] * 12, [20, 6], [1, 9]) == [6, 6]
    assert block_counts([1] * 12, [2, 2], [1, 3]) == [4, 8]


@given(st.lists(st.integers(1, 9), min_size=2, max_size=9), st.data())
def test_nothing_overflows_if_any_division_fits(sizes, data):
    rooms = data.draw(st.lists(st.integers(0, 30), min_size=2, max_size=3))
    speeds = [data.draw(st.integers(1, 5)) for _ in rooms]

    def fits(ends):
        return all(sum(sizes[a:b]) <= room for (a, b), room in zip(pairwise([0, *ends]), rooms, strict=True))

    ends = list(accumulate(block_counts(sizes, rooms, speeds)))
    cuts = combinations_with_replacement(range(len(sizes) + 1), len(rooms) - 1)
    assert ends[-1] == len(sizes) and fits(ends) == any(fits([*each, len(sizes)]) for each in cuts)

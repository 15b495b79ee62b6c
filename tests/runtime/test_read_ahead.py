"""Reading ahead into the system's file cache."""

import os
import sys

import pytest

from comfyui_stagehand.placement.runtime.read_ahead import ReadAhead, joined
from comfyui_stagehand.placement.units import GIB, MIB
from comfyui_stagehand.placement.weights import reading
from comfyui_stagehand.placement.weights.file import Extent


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not say what is cached")
def test_reading_ahead_fills_the_cache_and_a_missing_file_is_left_to_its_stage(tmp_path):
    (path := tmp_path / "bytes.bin").write_bytes(os.urandom(9 * MIB))
    with path.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        ahead = ReadAhead([(str(path), 0, 9 * MIB), (f"{path}.gone", 0, MIB)], GIB, set())
        ahead._thread.join()
        try:
            assert all(reading._is_cached(stream.fileno(), start * MIB, MIB) for start in range(9))
        except OSError:
            pytest.skip("this file system does not say what is cached")


def test_neighbours_are_joined_but_not_over_a_gap_or_across_files():
    extents = [("a", 30, 5), ("b", 35, 5), ("a", 10, 10), ("a", 0, 10), ("a", 12, 3), ("a", 10, 10)]
    assert joined(Extent(*each) for each in extents) == [("a", 0, 20), ("a", 30, 5), ("b", 35, 5)]

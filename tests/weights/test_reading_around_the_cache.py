"""A range that has left the file cache since the last step is read from the drive directly."""

import errno
import os
import sys

import pytest

from comfyui_stagehand.placement.units import MIB
from comfyui_stagehand.placement.weights import reading

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems always read through the cache")


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Checks the bytes of a range, and returns how many of them came by direct reads."""
    import fcntl

    (path := tmp_path / "bytes.bin").write_bytes(content := os.urandom(20 * MIB + 123))
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct reads")
    reader, direct, directly = reading.RangeReader(), [], reading._directly

    def spy(file, buffer, offset):
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT
        direct.append(directly(file, buffer, offset))
        return direct[-1]

    def read(offset, size, is_cached=False):
        direct.clear()
        monkeypatch.setattr(reading, "_is_cached", lambda *arguments: is_cached)
        with path.open("rb", buffering=0) as stream:
            done = reader.read(stream, memoryview(buffer := bytearray(size)), offset)
        assert buffer[:done] == content[offset : offset + size]
        return sum(direct)

    monkeypatch.setattr(reading, "_directly", spy)
    read.reader = reader
    return read


@pytest.mark.parametrize(("offset", "size"), [(0, MIB), (4097, 17 * MIB + 5), (12 * MIB - 1, 8 * MIB + 124)])
def test_all_of_a_repeated_range_comes_directly_whatever_its_alignment(read, offset, size):
    assert [read(offset, size), read(offset, size)] == [0, size]


def test_a_range_that_is_cached_or_new_to_this_run_goes_through_the_cache(read):
    assert [read(7, MIB), read(7, MIB, is_cached=True), read(7, MIB)] == [0, 0, MIB]
    read.reader.start_over()
    assert read(7, MIB) == 0


def test_a_range_past_the_end_gives_what_there_is(read):
    assert [read(19 * MIB, 2 * MIB), read(19 * MIB, 2 * MIB)] == [0, 0]


def test_a_file_system_that_refuses_direct_reads_gets_plain_ones(read, monkeypatch):
    def refuse(*arguments):
        refusals.append(arguments)
        raise OSError(errno.EINVAL, "not supported")

    refusals = []
    monkeypatch.setattr(os, "preadv", refuse)
    assert [read(7, 3 * MIB), read(7, 3 * MIB)] == [0, 0] and refusals

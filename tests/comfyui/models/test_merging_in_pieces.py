"""The shortcuts that streaming takes give the plain way's bytes. Their speed is the benchmark's business."""

import errno
import os
import sys

import pytest
import torch

from comfyui_stagehand.placement.comfyui import low_rank
from comfyui_stagehand.placement.recent import Recent
from comfyui_stagehand.placement.units import MIB
from comfyui_stagehand.placement.weights import reading
from jobs import DISK, RAM, RESIDENT, STOCK, Job, held_bytes
from testbed import models

CPU_ONLY = pytest.mark.cpu_only
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="other systems always read through the cache")


@pytest.fixture
def merged_in_pieces(monkeypatch):
    """For each such merge, whether it was in place. The small models' weights take several pieces."""
    calls, in_pieces = [], low_rank._in_pieces
    monkeypatch.setattr(low_rank, "_AGREES", Recent(256))
    monkeypatch.setattr(low_rank, "_MIN_VALUES", 1)
    monkeypatch.setattr(low_rank, "_PIECE_VALUES", 48 * 128)

    def spy(weight, terms, out):
        calls.append(out is weight)
        return in_pieces(weight, terms, out)

    monkeypatch.setattr(low_rank, "_in_pieces", spy)
    return calls


def with_two_loras(settings, first=0.7):
    return Job("wan", settings).with_lora(strength=first).with_lora(strength=4.0).latent()


@CPU_ONLY
@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("settings", [DISK, RESIDENT], ids=["disk", "resident"])
def test_loras_merged_in_pieces_give_stocks_bits(comfy, merged_in_pieces, monkeypatch, settings, bfloat16):
    monkeypatch.setattr("comfy.cli_args.args.bf16_unet", bfloat16)
    expected = comfy.digest(*with_two_loras(STOCK))
    assert comfy.digest(*with_two_loras(settings)) == expected and any(merged_in_pieces)


@CPU_ONLY
def test_a_kept_copy_is_never_merged_into(comfy, merged_in_pieces, monkeypatch):
    monkeypatch.setattr("comfy.cli_args.args.bf16_unet", True)  # so that the layer computes with that copy
    base = comfy.digest(*Job("wan", RAM).latent())
    patched = comfy.digest(*with_two_loras(RAM))
    assert merged_in_pieces and comfy.digest(*Job("wan", RAM).latent()) == base != patched


@CPU_ONLY
def test_comfyuis_merge_wins_where_the_bits_differ(comfy, merged_in_pieces, monkeypatch):
    import comfy.lora as stock_lora

    calculate = stock_lora.calculate_weight
    monkeypatch.setattr(
        stock_lora, "calculate_weight", lambda *args, **kwargs: calculate(*args, **kwargs) * 1.01
    )
    expected = comfy.digest(*with_two_loras(STOCK))
    assert comfy.digest(*with_two_loras(DISK)) == expected and merged_in_pieces and not any(merged_in_pieces)


@pytest.fixture
def uncached(comfy):
    """Reads a range of a file that has just left the cache."""
    content = torch.randint(256, (20 * MIB + 123,), dtype=torch.uint8).numpy().tobytes()
    (path := comfy.scratch("vae", "bytes.bin")).write_bytes(content)

    def check(offset, size):
        with path.open("rb", buffering=0) as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            done = reading.read_range(stream, memoryview(buffer := bytearray(size)), offset, is_repeat=True)
        assert buffer[:done] == content[offset : offset + size]

    return check


@CPU_ONLY
@ON_LINUX
@pytest.mark.parametrize(
    ("offset", "size"), [(0, MIB), (4097, 17 * MIB + 5), (12 * MIB - 1, 8 * MIB + 124), (19 * MIB, 2 * MIB)]
)
def test_reads_around_the_cache_give_the_files_bytes(uncached, monkeypatch, offset, size):
    monkeypatch.setattr(reading, "_is_cached", lambda *arguments: False)
    uncached(offset, size)


@CPU_ONLY
@ON_LINUX
@pytest.mark.parametrize("name", ["_is_cached", "_directly"])
def test_a_file_system_without_them_gets_plain_reads(uncached, monkeypatch, name):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "not supported")

    monkeypatch.setattr(reading, name, refuse)
    uncached(7, 3 * MIB + 1)


@ON_LINUX
def test_only_a_runs_later_steps_go_around_the_cache(comfy, monkeypatch):
    around = []
    monkeypatch.setattr(reading, "_MIN_DIRECT_BYTES", 1)
    monkeypatch.setattr(reading, "_is_cached", lambda *arguments: around.append(arguments))
    expected = comfy.reference(*Job("wan", STOCK).latent(steps=1))
    assert comfy.digest(*Job("wan", DISK).latent(steps=3)) == comfy.reference(
        *Job("wan", STOCK).latent(steps=3)
    )
    of_three = len(around)
    assert comfy.digest(*Job("wan", DISK).latent(steps=1)) == expected
    assert len(around) - of_three < of_three / 2


def test_ten_times_the_layers_hold_no_more(comfy, monkeypatch):
    monkeypatch.setattr("comfyui_stagehand.placement.planning.streaming._MIN_ARENA_BYTES", 2 * MIB)
    peaks = []
    for blocks in (3, 30):
        models.write_wan(
            comfy.scratch("diffusion_models", name := f"{blocks}.safetensors"), 128, 2048, blocks
        )
        job, seen = Job("wan", DISK, name), []
        comfy.run(
            *job.each_step(lambda seen=seen, name=name: seen.append(sum(held_bytes(name).values()))).latent()
        )
        peaks.append(max(seen))
    assert 2 * MIB <= peaks[0] <= peaks[1] < peaks[0] * 1.1  # norms stay resident

"""Whether a file is still the one that was opened."""

import itertools
import os
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from comfyui_stagehand.placement.errors import StagehandError
from comfyui_stagehand.placement.weights.file import WeightFile, keeping_files_open
from comfyui_stagehand.placement.weights.identity import identity_of
from comfyui_stagehand.placement.weights.source import source_of


def written(path, value):
    path.write_bytes(safetensors.torch.save({"w": torch.full((64, 1024), value)}))
    os.utime(path, ns=(10**18, 10**18))
    return str(path)


def test_a_drive_that_gives_a_new_inode_each_time_changes_nothing(tmp_path, monkeypatch):
    path, inodes = written(tmp_path / "a.safetensors", 1.0), itertools.count()

    def renumbered(ask):
        def answer(*args, **kwargs):
            status = ask(*args, **kwargs)
            fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
            return SimpleNamespace(**fields | {"st_ino": next(inodes)})

        return answer

    for name in ("stat", "fstat"):
        monkeypatch.setattr(os, name, renumbered(getattr(os, name)))
    file = WeightFile(path, "a")
    assert source_of(file, "w").read().eq(1).all() and identity_of(path) == identity_of(path) == file.identity


def test_another_model_of_the_same_size_and_time_is_noticed(tmp_path):
    file = WeightFile(path := written(tmp_path / "a.safetensors", 1.0), "a")
    os.replace(written(tmp_path / "b.safetensors", 2.0), path)
    assert identity_of(path) != file.identity
    with pytest.raises(StagehandError, match="replaced"):
        source_of(file, "w").read()


def test_a_file_that_is_kept_open_is_checked_and_closed_as_the_block_ends(tmp_path):
    file = WeightFile(path := written(tmp_path / "a.safetensors", 1.0), "a")
    streams, read = [], file.reader.read
    file.reader.read = lambda stream, *args: streams.append(stream) or read(stream, *args)
    with pytest.raises(StagehandError, match="a was replaced"), keeping_files_open():
        assert all(source_of(file, "w").read().eq(1).all() for _ in range(2))
        with open(path, "r+b") as stream:
            stream.write(bytes(8))
    assert streams[0] is streams[1] and streams[0].closed


def test_among_files_that_are_kept_open_the_one_that_fails_is_named(tmp_path):
    first, second = (WeightFile(written(tmp_path / f"{name}.sft", 1.0), name) for name in ("one", "two"))

    def fail(*args):
        raise OSError(5, "The drive went away")

    with pytest.raises(StagehandError, match="one cannot be read: The drive went away"), keeping_files_open():
        for file in (first, second):
            source_of(file, "w").read()
        first.reader.read = fail
        source_of(first, "w").read()

"""Which files may share a twin and its traces."""

import pytest
import torch

from comfyui_stagehand.placement.weights.file import WeightFile
from testbed.random_weights import write_safetensors


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"config": "{}"}},
        {"values": {"settings": b"xyz"}},
        {"shapes_and_dtypes": {"weight": ((4, 2), torch.float16), "settings": ((3,), torch.uint8)}},
        {"shapes_and_dtypes": {"weight": ((2, 4), torch.bfloat16), "settings": ((3,), torch.uint8)}},
    ],
    ids=["metadata", "blob", "shape", "dtype"],
)
def test_files_that_a_loader_can_tell_apart_have_different_layouts(tmp_path, change):
    def layout(**changes):
        tensors = {"weight": ((2, 4), torch.float16), "settings": ((3,), torch.uint8)}
        arguments = {"shapes_and_dtypes": tensors, "values": {"settings": b"abc"}, **changes}
        write_safetensors(path := tmp_path / "model.safetensors", **arguments)
        return WeightFile(str(path), path.name).layout

    assert layout() == layout(seed=1) != layout(**change)

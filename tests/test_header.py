"""The safetensors reader against the safetensors package, and against damage."""

import io
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_stagehand.placement.weights.deferring import placeholders
from comfyui_stagehand.placement.weights.file import WeightFile
from comfyui_stagehand.placement.weights.safetensors_header import BadHeader, read_header

pytestmark = pytest.mark.cpu_only
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.uint8]
GOOD = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.ones(5).half()}, {"k": "v"})


def as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


@seeded
@given(
    layout=st.dictionaries(
        st.text(min_size=1, max_size=6),
        st.tuples(st.lists(st.integers(0, 4), max_size=3), st.sampled_from(DTYPES)),
        min_size=1,
        max_size=5,
    ),
    padding=st.integers(0, 7),
)
def test_tensors_read_back_at_any_alignment(tmp_path_factory, layout, padding):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: (torch.rand(shape, generator=generator) * 99).to(dtype)
        for name, (shape, dtype) in layout.items()
    }
    data = safetensors.torch.save(tensors)
    length = int.from_bytes(data[:8], "little")
    path = tmp_path_factory.getbasetemp() / "aligned.safetensors"
    path.write_bytes(
        (length + padding).to_bytes(8, "little") + data[8 : 8 + length] + b" " * padding + data[8 + length :]
    )

    found = {name: each.read() for name, each in placeholders(WeightFile(str(path), "x")).items()}
    assert list(found) == sorted(tensors)
    for name, tensor in tensors.items():
        assert (found[name].shape, found[name].dtype, as_bytes(found[name])) == (
            tensor.shape,
            tensor.dtype,
            as_bytes(tensor),
        )


@seeded
@given(
    changes=st.dictionaries(st.integers(0, len(GOOD) - 1), st.integers(0, 255), max_size=3),
    keep=st.integers(0, len(GOOD) + 400),
)
def test_damage_is_named_or_leaves_every_tensor_inside_the_file(changes, keep):
    data = bytes(changes.get(index, byte) for index, byte in enumerate(GOOD))[:keep]
    try:
        header = read_header(io.BytesIO(data), len(data))
    except BadHeader as fault:
        assert data != GOOD and str(fault)
    else:
        assert all(8 < entry.offset <= len(data) - entry.size_bytes for entry in header.entries.values())


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"dtype": "F32", "shape": [2], "data_offsets": [2, 10]}, "overlap"),
        ({"dtype": "F32", "shape": [3], "data_offsets": [4, 12]}, "makes no sense"),
        ({"dtype": "F32", "shape": [-1, -2], "data_offsets": [4, 12]}, "makes no sense"),
        ({"dtype": "F32", "shape": "2", "data_offsets": [4, 12]}, "makes no sense"),
        ({"dtype": "F3", "shape": [2], "data_offsets": [4, 12]}, "the dtype F3"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [400, 408]}, "did not finish"),
        (None, "makes no sense"),
    ],
)
def test_a_bad_entry(entry, cause):
    table = json.dumps({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}, "b": entry}).encode()
    data = len(table).to_bytes(8, "little") + table + bytes(12)
    with pytest.raises(BadHeader, match=cause):
        read_header(io.BytesIO(data), len(data))

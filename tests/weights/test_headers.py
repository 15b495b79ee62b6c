"""The header readers against the formats' own packages, and against damage."""

import io
import json

import gguf
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_stagehand.placement.weights import gguf_header, pickle_header
from comfyui_stagehand.placement.weights.deferring import placeholders
from comfyui_stagehand.placement.weights.file import WeightFile
from comfyui_stagehand.placement.weights.header import BadHeader
from comfyui_stagehand.placement.weights.safetensors_header import read_header
from testbed.gguf_files import PACKED_TYPES, write_gguf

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


def gguf_bytes(path, architecture="flux", describe=id, name="a"):
    write_gguf(path, architecture, {name: (2, 32), "b": (5,), "c": (4, 8)}, "Q4_0", describe=describe)
    return path.read_bytes()


def torch_bytes(**options):
    buffer = io.BytesIO()
    torch.save({"a": torch.ones(2, 3).t(), "b": torch.ones(5).half()}, buffer, **options)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "a.gguf"
    return [
        (gguf_header, gguf_bytes(path, describe=lambda writer: writer.add_array("words", ["x", "yz"]))),
        (pickle_header, torch_bytes()),
        (pickle_header, torch_bytes(_use_new_zipfile_serialization=False)),
    ]


@settings(seeded, max_examples=600)
@given(
    st.integers(0, 2),
    st.dictionaries(st.integers(0, 2000), st.integers(0, 255), max_size=3),
    st.integers(0, 5000),
)
@pytest.mark.filterwarnings("ignore")
def test_damage_to_other_formats_is_named_or_leaves_every_tensor_inside(samples, which, changes, keep):
    reader, good = samples[which]
    changes = {index % len(good): byte for index, byte in changes.items()}
    data = bytes(changes.get(index, byte) for index, byte in enumerate(good))[:keep]
    try:
        header = reader.read_header(io.BytesIO(data), len(data))
    except BadHeader as fault:
        assert data != good and str(fault)
    else:
        placed = [entry for entry in header.entries.values() if entry.offset is not None]
        assert all(0 <= entry.offset <= len(data) - entry.span_bytes for entry in placed)


@seeded
@given(
    layout=st.dictionaries(
        st.text("ab.é狐", min_size=1, max_size=6),
        st.tuples(st.integers(1, 3), st.sampled_from([1, 32, 256])),
        min_size=1,
        max_size=4,
    ),
    kind=st.sampled_from(PACKED_TYPES),
    alignment=st.sampled_from([8, 32, 256]),
)
def test_a_gguf_table_is_the_packages(tmp_path_factory, layout, kind, alignment):
    path = tmp_path_factory.getbasetemp() / "table.gguf"
    write_gguf(path, "flux", layout, kind, describe=lambda writer: writer.add_custom_alignment(alignment))
    entries = gguf_header.read_header(io.BytesIO(path.read_bytes()), path.stat().st_size).entries
    expected = {
        each.name: (layout[each.name], each.data_offset, each.n_bytes)
        for each in gguf.GGUFReader(path).tensors
    }
    assert {name: (each.shape, each.offset, each.size_bytes) for name, each in entries.items()} == expected


def after_name(data, skipped, new):
    """Overwrites part of the entry of `b`: its rank, size, type and offset take 4, 8, 4 and 8 bytes."""
    start = data.index((1).to_bytes(8, "little") + b"b") + 9 + skipped
    return data[:start] + new + data[start + len(new) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda good: after_name(good, 16, bytes(8)), "overlap"),
        (lambda good: after_name(good, 16, b"\0\0\1"), "did not finish"),
        (lambda good: after_name(good, 12, b"\xf0"), "GGUF type 240"),
        (lambda good: after_name(good, 12, b"\x02"), "makes no sense"),
        (lambda good: good[:24] + (1 << 40).to_bytes(8, "little") + good[32:], "more than 100 MiB"),
        (lambda good: good[:8] + (1 << 40).to_bytes(8, "little") + good[16:], "more than 1,048,576"),
        (lambda good: good[:4] + b"\0\0\0\3" + good[8:], "big-endian"),
    ],
)
def test_a_bad_gguf_entry(samples, damage, cause):
    data = damage(samples[0][1])
    with pytest.raises(BadHeader, match=cause):
        gguf_header.read_header(io.BytesIO(data), len(data))


def test_a_gguf_language_model_of_another_kind_is_named(tmp_path):
    gguf_bytes(tmp_path / "a.gguf", "phi3", name="blk.0.attn_q.weight")
    with pytest.raises(RuntimeError, match="a phi3 language model"):
        WeightFile(str(tmp_path / "a.gguf"), "a.gguf")


def test_a_header_past_the_limit_is_not_read():
    with pytest.raises(BadHeader, match="more than 100 MiB"):
        read_header(io.BytesIO((101 << 20).to_bytes(8, "little") + b'{"a": 1}'), 1 << 40)

"""A placeholder behaves as the tensor that it stands for, and reads as late as it can."""

import copy
import io

import pytest
import safetensors.torch
import torch

from comfyui_stagehand.placement.weights.deferring import deferring, placeholders
from comfyui_stagehand.placement.weights.file import WeightFile
from comfyui_stagehand.placement.weights.placeholder import Placeholder

VALUES = torch.arange(24.0).reshape(4, 6) / 7


@pytest.fixture
def file(tmp_path):
    safetensors.torch.save_file({"weight": VALUES}, tmp_path / "w.safetensors")
    return WeightFile(str(tmp_path / "w.safetensors"), "w")


def assembled(w):
    whole = torch.empty(8, 6)
    whole[:4] = w
    whole.narrow(0, 4, 4).copy_(w * 2)
    return whole


def interleaved(w):
    whole = torch.empty_like(w)
    whole[:2], whole[2:] = w[2:], w[:2]
    return whole


def edited_after_a_copy(w):
    before = w.clone()
    w.t()[1:3].add_(1)
    return torch.cat([before, w])


def loaded_into_a_module(w):
    layer = torch.nn.Linear(4, 6, bias=False, dtype=torch.float16)
    layer.load_state_dict({"weight": w.t()})
    return layer.to(torch.bfloat16).weight


WHAT_LOADERS_DO = [
    lambda w: w.transpose(0, 1).contiguous(),
    lambda w: w[1:3].reshape(-1),
    lambda w: w.t().reshape(2, 12),
    lambda w: torch.cat(w.chunk(2, dim=1)[::-1], dim=1),
    lambda w: w.half().float() * 3 + VALUES,
    lambda w: w.view(torch.int32),
    lambda w: torch.nn.functional.pad(w, (0, 2)),
    assembled,
    interleaved,
    edited_after_a_copy,
    loaded_into_a_module,
]


@pytest.mark.parametrize("operation", WHAT_LOADERS_DO)
def test_a_loaders_work_is_put_off(file, operation):
    with deferring():
        result = operation(placeholders(file)["weight"])
    assert isinstance(result, Placeholder) and file.bytes_read == 0
    expected = operation(VALUES.clone())
    assert result.source.file is file
    assert result.dtype == expected.dtype and torch.equal(result.read(), expected)


def pickled(w):
    buffer = io.BytesIO()
    torch.save(w, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()))


DIRECT_USES = [
    lambda w: torch.nn.functional.linear(VALUES, w),
    lambda w: torch.empty_like(w).copy_(w),
    lambda w: torch.tensor(w.tolist()),
    lambda w: torch.from_numpy(w.numpy()),
    lambda w: torch.tensor(w[2, 3].item()),
    lambda w: torch.from_dlpack(w),
    lambda w: w.to("cpu", torch.float16),
    lambda w: torch.add(VALUES, 1, out=w[:]) * 1,
    lambda w: safetensors.torch.load(safetensors.torch.save({"w": w}))["w"],
    copy.deepcopy,
    pickled,
]


@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize("operation", [*WHAT_LOADERS_DO, *DIRECT_USES])
def test_any_use_gives_the_real_tensors_result(file, operation, inference):
    with torch.inference_mode(inference), torch.no_grad():
        assert torch.equal(operation(placeholders(file)["weight"]), operation(VALUES.clone()))


def test_a_loader_can_read_a_blob_by_value(file):
    with deferring():
        weight = placeholders(file)["weight"]
        found = weight.numpy().tobytes(), weight.tolist(), weight[1, 1].item(), bool(weight.std() > 0)
    assert found == (VALUES.numpy().tobytes(), VALUES.tolist(), 1.0, True)


def test_a_table_filled_entry_by_entry_can_be_read():
    with deferring():
        table = torch.empty(1500)
        for index in range(1500):
            table[index] = index
    assert table.tolist() == list(range(1500))


def test_a_weight_that_the_file_lacks_is_zeros_and_not_noise():
    with deferring():
        layer = torch.nn.Linear(3, 3)
    assert layer.weight.read().count_nonzero() == 0


def test_a_reshape_in_place_is_refused_and_not_lost(file):
    with pytest.raises(NotImplementedError, match="unsqueeze_"):
        placeholders(file)["weight"].unsqueeze_(0)

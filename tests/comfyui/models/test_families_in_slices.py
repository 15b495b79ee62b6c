"""ComfyUI's own transformer classes, narrow, against their whole pass."""

import functools

import pytest
import torch

from comfyui_stagehand.placement.slices.evaluator import Slices
from testbed.transformer_families import TESTED, call, decibels

pytestmark = pytest.mark.cpu_only


@functools.lru_cache(1)
def model_of(name):
    return TESTED[name].build(narrow=True)


def result(name, dtype, slices=None, batch=1):
    model = model_of(name)
    with torch.inference_mode():
        found, obstacle = call(model, TESTED[name].inputs(batch, 3, 5, 7, dtype), slices)
    assert obstacle == "" and found.isfinite().all()
    return found.float()


@pytest.mark.parametrize(
    ("slices", "batch"), [(Slices(4), 1), (Slices(11), 3), (Slices(8, True, 2), 2)], ids=str
)
@pytest.mark.parametrize("name", TESTED)
def test_float32_is_within_90_db_of_the_whole_pass(name, slices, batch):
    assert (
        decibels(result(name, torch.float32, slices, batch), result(name, torch.float32, None, batch)) >= 90
    )


@pytest.mark.parametrize("name", TESTED)
def test_bfloat16_is_no_further_off_than_bfloat16_is_from_float32(name):
    whole = result(name, torch.bfloat16)
    own_error = decibels(whole, result(name, torch.float32))
    for slices in (Slices(11), Slices(8, True, 2)):
        assert decibels(result(name, torch.bfloat16, slices), whole) >= own_error

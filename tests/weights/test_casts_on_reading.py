"""A source that is cast as it is read gives what torch's own cast gives."""

from itertools import permutations

import pytest
import torch

from comfyui_stagehand.placement.weights.source import Cast, Held

NARROW = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


@pytest.mark.parametrize(("stored", "wanted"), list(permutations(NARROW, 2)), ids=str)
def test_every_value_of_a_narrow_float_is_rounded_as_torch_rounds_it(stored, wanted):
    patterns = torch.arange(1 << 16).to(torch.int16).view(stored)
    values = patterns.repeat(21)[:-7]  # several pieces, and an odd rest
    found = torch.empty(len(values) - 3, dtype=wanted)
    Cast(Held(values), wanted).read_into(found, 3)
    expected = values[3:].to(wanted).float()
    assert torch.equal(found.float().isnan(), is_nan := expected.isnan())
    assert torch.equal(found.float()[~is_nan].view(torch.int32), expected[~is_nan].view(torch.int32))

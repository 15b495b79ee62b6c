"""Bands and tiles on plain modules, with no graph around them."""

import random
from itertools import pairwise

import pytest
import torch
from torch import nn

from banding import in_bands
from comfyui_stagehand.placement.bands import tiles
from comfyui_stagehand.placement.bands.tape import NotReplayable


class Applies(nn.Module):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.inner = function, nn.Sequential(*children)

    def forward(self, x):
        return self.function(x, self.inner)


def draw_layer(rng):
    kernel, dilation, pad = (
        rng.choice([1, 2, 3, 5]),
        rng.choice([1, 1, 2]),
        [rng.randint(0, 3) for _ in range(4)],
    )
    return rng.choice(
        [
            nn.Conv2d(4, 4, kernel, rng.choice([1, 1, 2, 3]), rng.randint(0, 2), dilation),
            nn.Conv2d(
                4, 4, 3, padding=1, groups=2, padding_mode=rng.choice(["replicate", "reflect", "circular"])
            ),
            nn.Upsample(
                scale_factor=rng.choice([2, 3, 1.5]),
                mode=rng.choice(["nearest", "nearest-exact", "bilinear"]),
            ),
            nn.GroupNorm(2, 4),
            nn.SiLU(inplace=True),
            nn.ConstantPad2d(pad, 0.5),
            Applies(lambda x, inner: x + inner(x), nn.GroupNorm(1, 4), nn.Conv2d(4, 4, 3, padding=1)),
            Applies(lambda x, inner: inner(x.movedim(1, -1)).movedim(-1, 1), nn.LayerNorm(4)),
            Applies(lambda x, inner: x.transpose(2, 3) * 1),
            Applies(lambda x, inner: x - x.mean(2, keepdim=True)),
            Applies(lambda x, inner: x.flip(2)[:, :, 1:]),
            Applies(lambda x, inner: x * torch.linspace(1, 2, x.shape[2])[:, None]),
            Applies(lambda x, inner: torch.stack([x, -x], 3).flatten(2, 3)),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_stack_of_layers_gives_its_whole_result(seed):
    rng, banded = random.Random(seed), 0
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for _ in range(25):
            model = nn.Sequential(
                nn.Upsample(scale_factor=4), *(draw_layer(rng) for _ in range(4))
            ).requires_grad_(False)
            x = torch.randn(1, 4, rng.randint(15, 21), 17)
            try:
                found, planned = in_bands(model, x, rng.randint(1, 20))
            except NotReplayable:
                continue
            torch.testing.assert_close(found, model(x), atol=1e-4, rtol=1e-4, msg=str(model))
            banded += planned.height > 21
    assert banded > 15


def writes_through_a_view(x, inner):
    y = x * 2
    y[:, :1].mul_(3)
    return y


@pytest.mark.parametrize("function", [writes_through_a_view, lambda x, inner: x * 2 if x.sum() > 0 else x])
def test_what_a_tape_cannot_stand_for_is_refused(function):
    with pytest.raises(NotReplayable):
        in_bands(Applies(function), torch.ones(1, 4, 8, 8), 4)


@pytest.mark.parametrize("sizes", [(128, 128), (37, 91), (21, 45, 80)])
def test_tiles_shrink_one_cut_at_a_time_and_their_weights_add_up(sizes):
    grids = list(tiles.grids(sizes, lambda sides: torch.Size(sides).numel()))
    for larger, smaller in pairwise(grids):
        ((before, after),) = [pair for pair in zip(larger, smaller, strict=True) if pair[0] != pair[1]]
        assert after == before.finer() and after.side < before.side
    areas = [torch.Size([axis.side for axis in grid]).numel() for grid in grids]
    assert min(after / before for before, after in pairwise(areas)) > 0.5 and areas[-1] < areas[0] / 20
    for axis in {axis for grid in grids for axis in grid}:
        total, spans = torch.zeros(axis.size), axis.spans()
        for span, weight in zip(spans, tiles.blend_weights(spans), strict=True):
            total[span.start : span.stop] += weight
        assert all(after.start < before.stop for before, after in pairwise(spans))
        torch.testing.assert_close(total, torch.ones(axis.size))


def test_time_is_not_cut_where_that_saves_nothing():
    assert {grid[0].count for grid in tiles.grids((21, 45, 80), lambda sides: sides[1] * sides[2])} == {1}

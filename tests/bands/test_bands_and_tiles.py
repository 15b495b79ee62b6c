"""Bands and tiles on plain modules, with no graph around them."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from comfyui_stagehand.placement.bands import tiles
from comfyui_stagehand.placement.bands.player import Bands, Ends, Player
from comfyui_stagehand.placement.bands.schedule import schedule
from comfyui_stagehand.placement.bands.tape import NotReplayable, record
from comfyui_stagehand.placement.comfyui.vae import model as vae_model
from comfyui_stagehand.placement.devices.machine import CPU
from testbed.random_weights import usual_values

pytestmark = pytest.mark.cpu_only


def in_bands(model, x, rows, one_pass=None):
    """The result, and its schedule."""
    planned = schedule(record(model, tuple(x.shape), x.dtype, one_pass or (lambda x, emit: emit(model(x)))))
    made = [torch.full(value.shape, torch.nan) for value in planned.tape.outputs]

    def emit(number, row, band):
        made[number].narrow(-2, row, band.shape[-2]).copy_(band)

    def source(axis, span):
        return x if axis is None else x.narrow(axis, span.start, len(span))

    with torch.inference_mode():
        Player(planned, Bands(rows), CPU, Ends(source, model.state_dict().get, emit, id, int)).play()
    return torch.cat(made, 2), planned


def small_vae(family):
    import comfy.ldm.wan.vae
    import comfy.ldm.wan.vae2_2
    import comfy.taesd.taesd
    from comfy.ldm.models.autoencoder import AutoencoderKL

    wan = {"dim": 8, "z_dim": 4, "temperal_downsample": [False, True, True]}
    if family == "taesd":
        model = comfy.taesd.taesd.TAESD()
    elif family in ("sd", "hunyuan"):
        config = {
            "double_z": True,
            "z_channels": 4,
            "resolution": 256,
            "in_channels": 3,
            "out_ch": 3,
            "ch": 32,
        }
        config |= {"ch_mult": [1, 2, 2, 2], "num_res_blocks": 2, "attn_resolutions": []}
        config |= {"conv3d": True, "time_compress": 4} if family == "hunyuan" else {}
        model = AutoencoderKL(ddconfig=config, embed_dim=4)
    else:
        model = (
            comfy.ldm.wan.vae.WanVAE(**wan)
            if family == "wan21"
            else comfy.ldm.wan.vae2_2.WanVAE(**wan, dec_dim=8)
        )
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim:
            weight.data.normal_(*usual_values(name, weight.shape), generator=generator)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "decoding", "shape"),
    [
        ("sd", True, (1, 4, 11, 5)),
        ("sd", False, (1, 3, 88, 40)),
        ("taesd", True, (1, 4, 9, 4)),
        ("hunyuan", True, (1, 4, 2, 7, 3)),
        ("wan21", True, (1, 4, 3, 9, 3)),
        ("wan21", True, (1, 4, 1, 9, 3)),
        ("wan21", False, (1, 3, 9, 88, 24)),
        ("wan22", True, (1, 4, 3, 7, 3)),
        ("wan22", False, (1, 3, 9, 112, 48)),
    ],
)
def test_each_vae_family_gives_its_whole_result_in_bands(family, decoding, shape):
    from comfy.ldm.modules.diffusionmodules.model import pytorch_attention

    model, x = small_vae(family), torch.randn(shape, generator=torch.Generator().manual_seed(1))
    expected = model.decode(x) if decoding else model.encode(x)
    with vae_model.attention_replaced(model, lambda live: pytorch_attention):
        for rows in (45, 19):
            found, planned = in_bands(model, x, rows, partial(vae_model.run, model, decoding))
            torch.testing.assert_close(found, expected, atol=1e-4 * expected.std(), rtol=0)
    # Nothing above the latent's resolution runs whole.
    latent_height = min(shape[-2], expected.shape[-2])
    convolved = (
        step for phase in planned.phases if not phase.rules for step in phase.steps if "conv" in step.name
    )
    assert {step.results[0].shape[-2] for step in convolved} == {latent_height}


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
def test_v2_tiles_shrink_one_cut_at_a_time_and_their_weights_add_up(sizes):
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

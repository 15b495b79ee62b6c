"""ComfyUI's VAE architectures give their whole result in bands."""

from functools import partial

import pytest
import torch

from banding import in_bands
from comfyui_stagehand.placement.comfyui.estimate import vae_calls
from testbed.random_weights import usual_values

pytestmark = pytest.mark.cpu_only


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
    with vae_calls.attention_replaced(model, lambda live: pytorch_attention):
        for rows in (45, 19):
            found, planned = in_bands(model, x, rows, partial(vae_calls.run, model, decoding))
            torch.testing.assert_close(found, expected, atol=1e-4 * expected.std(), rtol=0)
    # Nothing above the latent's resolution runs whole.
    latent_height = min(shape[-2], expected.shape[-2])
    convolved = (
        step for phase in planned.phases if not phase.rules for step in phase.steps if "conv" in step.name
    )
    assert {step.results[0].shape[-2] for step in convolved} == {latent_height}

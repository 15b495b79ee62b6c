"""Tensor names and shapes as published files have them, taken from ComfyUI's classes on the meta device.

ComfyUI is imported inside each function, so this module can be imported before ComfyUI's flags are set.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Shapes = dict[str, tuple[int, ...]]

CLIP_L_WIDTH = 768

# Detection fixes the width and the context; one level of one block is the least that has attention.
_SD15_UNET: dict[str, Any] = {
    "image_size": 32,
    "in_channels": 4,
    "model_channels": 320,
    "num_res_blocks": [1],
    "channel_mult": [1],
    "num_heads": 8,
    "use_spatial_transformer": True,
    "context_dim": CLIP_L_WIDTH,
    "legacy": False,
}


def sd15_unet(full_size: bool = False) -> Shapes:
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    sizes = {"transformer_depth": [1], "transformer_depth_middle": -1, "transformer_depth_output": [0, 1]}
    if full_size:
        sizes = {
            "num_res_blocks": [2] * 4,
            "channel_mult": [1, 2, 4, 4],
            "transformer_depth": [1] * 6 + [0] * 2,
            "transformer_depth_middle": 1,
            "transformer_depth_output": [1] * 9 + [0] * 3,
        }
    return shapes_of(lambda: UNetModel(**(_SD15_UNET | sizes), out_channels=4, operations=eager_operations()))


def sd15_controlnet() -> Shapes:
    from comfy.cldm.cldm import ControlNet

    depths = {"transformer_depth": [1], "transformer_depth_middle": -1, "transformer_depth_output": [0, 0]}
    return shapes_of(
        lambda: ControlNet(**_SD15_UNET, **depths, hint_channels=3, operations=eager_operations())
    )


def clip_l() -> Shapes:
    shapes = _clip("sd1_clip_config.json")
    del shapes["text_projection.weight"]  # published files lack it
    return shapes


def clip_g() -> Shapes:
    return _clip("clip_config_bigg.json")


def _clip(config_name: str) -> Shapes:
    import comfy.clip_model

    config = json.loads(Path(comfy.clip_model.__file__).with_name(config_name).read_text())
    return shapes_of(
        lambda: comfy.clip_model.CLIPTextModel(config, torch.float32, "meta", eager_operations())
    )


def t5(config_name: str) -> Shapes:
    """`config_name` is one of ComfyUI's, such as t5_config_xxl or umt5_config_xxl."""
    from comfy.text_encoders import t5

    config = json.loads(Path(t5.__file__).with_name(f"{config_name}.json").read_text())
    return shapes_of(lambda: t5.T5(config, torch.float32, "meta", eager_operations()))


def image_vae(latent_channels: int, quant_convs: bool) -> Shapes:
    """SD 1.5's VAE has 4 channels and the two quantisation convolutions; Flux's has 16 and none."""
    from comfy.ldm.models.autoencoder import AutoencoderKL

    config = {
        "double_z": True,
        "z_channels": latent_channels,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": 128,
        "ch_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "attn_resolutions": [],
    }
    shapes = shapes_of(lambda: AutoencoderKL(ddconfig=config, embed_dim=latent_channels))
    return {name: shape for name, shape in shapes.items() if quant_convs or "quant_conv" not in name}


def tiny_vae(latent_channels: int = 4) -> Shapes:
    """TAESD, with its encoder and decoder in one file."""
    from comfy.taesd.taesd import TAESD

    return shapes_of(lambda: TAESD(latent_channels=latent_channels))


def flux(double: int, single: int, context: int = CLIP_L_WIDTH) -> Shapes:
    """Flux Schnell at full width. With a context as narrow as CLIP-L it needs no T5."""
    from comfy.ldm.flux.model import Flux, FluxParams

    config = {
        "in_channels": 16,
        "out_channels": 16,
        "vec_in_dim": CLIP_L_WIDTH,
        "context_in_dim": context,
        "hidden_size": 3072,
        "mlp_ratio": 4.0,
        "num_heads": 24,
        "depth": double,
        "depth_single_blocks": single,
        "axes_dim": [16, 56, 56],
        "theta": 10000,
        "patch_size": 2,
        "qkv_bias": True,
        "guidance_embed": False,
    }
    if "txt_ids_dims" in FluxParams.__dataclass_fields__:
        config["txt_ids_dims"] = []
    shapes = shapes_of(lambda: Flux(**config, operations=eager_operations()))
    # Newer ComfyUI renames these on loading.
    return {name.replace("_norm.weight", "_norm.scale"): shape for name, shape in shapes.items()}


def wan(dim: int, ffn_dim: int, layers: int) -> Shapes:
    """Wan 2.1 text to video. Heads are 128 wide, so `dim` is a multiple of that."""
    from comfy.ldm.wan.model import WanModel

    sizes = {"dim": dim, "ffn_dim": ffn_dim, "num_heads": dim // 128, "num_layers": layers}
    return shapes_of(lambda: WanModel(model_type="t2v", **sizes, operations=eager_operations()))


def wan_vae(dim: int) -> Shapes:
    from comfy.ldm.wan.vae import WanVAE

    return shapes_of(lambda: WanVAE(dim=dim, z_dim=16, temperal_downsample=[False, True, True]))


def wan22_vae() -> Shapes:
    """ComfyUI fixes its size."""
    from comfy.ldm.wan.vae2_2 import WanVAE

    return shapes_of(lambda: WanVAE(dim=160, z_dim=48, temperal_downsample=[False, True, True]))


def audio_vae() -> Shapes:
    """Stable Audio's Oobleck VAE, under the older weight norm names that its published file has."""
    from comfy.ldm.audio.autoencoder import AudioOobleckVAE

    def published(name: str) -> str:
        name = name.replace("parametrizations.weight.original0", "weight_g")
        return name.replace("parametrizations.weight.original1", "weight_v")

    return {published(name): shape for name, shape in shapes_of(AudioOobleckVAE).items()}


def count_parameters(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def eager_operations() -> type:
    import comfy.ops

    # With dynamic VRAM, ComfyUI's own versions of these have no weights until a file is loaded.
    eager = {"Linear": torch.nn.Linear, "Embedding": torch.nn.Embedding}
    return type("Operations", (comfy.ops.disable_weight_init,), eager)


def shapes_of(build: Callable[[], torch.nn.Module]) -> Shapes:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}

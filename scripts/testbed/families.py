"""Diffusion models of many families, as small as ComfyUI's detection lets them be.

Each is a few tensors that settle the family and its sizes. ComfyUI's own model class then gives the rest.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from .architectures import Shapes, eager_operations
from .comfyui import import_from_pack


@dataclass(frozen=True)
class Family:
    model_class: str  # in ComfyUI's supported_models
    seeds: Shapes
    text_width: int
    latent: tuple[int, ...]
    extras: dict[str, int] = field(default_factory=dict)  # the widths of what else its text encoder gives
    config: dict[str, Any] = field(default_factory=dict)  # for a family whose detection reads every block


_SDXL = {
    "use_checkpoint": False, "image_size": 32, "out_channels": 4, "use_spatial_transformer": True,
    "num_classes": "sequential", "adm_in_channels": 2816, "in_channels": 4, "model_channels": 320,
    "num_res_blocks": [2, 2, 2], "transformer_depth": [0, 0, 2, 2, 10, 10], "channel_mult": [1, 2, 4],
    "transformer_depth_middle": 10, "use_linear_in_transformer": True, "context_dim": 2048,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10], "use_temporal_attention": False,
    "legacy": False,
}  # fmt: skip

FAMILIES = {
    "SDXL": Family("SDXL", {}, 2048, (1, 4, 128, 128), {"pooled_output": 1280}, _SDXL),
    "SD3": Family(
        "SD3",
        {
            "joint_blocks.0.context_block.attn.qkv.weight": (384, 128),
            "x_embedder.proj.weight": (128, 16, 2, 2),
            "final_layer.linear.weight": (64, 128),
            "y_embedder.mlp.0.weight": (128, 2048),
            "context_embedder.weight": (128, 4096),
            "pos_embed": (1, 64, 128),
        },
        4096,
        (1, 16, 4, 4),
        {"pooled_output": 2048},
    ),
    "Flux 2": Family(
        "Flux2",
        {
            "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
            "single_blocks.0.norm.key_norm.scale": (128,),
            "double_stream_modulation_img.lin.weight": (36864, 6144),
            "img_in.weight": (6144, 128),
            "txt_in.weight": (6144, 15360),
        },
        15360,
        (1, 128, 64, 64),
        {"pooled_output": 768},
    ),
    "Qwen-Image": Family(
        "QwenImage",
        {
            "txt_norm.weight": (3584,),
            "img_in.weight": (3072, 64),
            "transformer_blocks.0.attn.to_q.bias": (3072,),
        },
        3584,
        (1, 16, 1, 4, 4),
    ),
    "Z-Image": Family(
        "ZImage",
        {
            "cap_embedder.1.weight": (3840, 2560),
            "noise_refiner.0.attention.k_norm.weight": (128,),
            "cap_pad_token": (1, 3840),
            **{f"layers.{index}.ffn_norm1.weight": (3840,) for index in range(30)},
        },
        2560,
        (1, 16, 128, 128),
    ),
    "Wan 2.2": Family(
        "WAN22_T2V",
        {
            "head.modulation": (1, 2, 128),
            "head.head.weight": (192, 128),
            "patch_embedding.weight": (128, 48, 1, 2, 2),
            "blocks.0.ffn.0.weight": (256, 128),
        },
        4096,
        (1, 48, 2, 4, 4),
    ),
    "HunyuanVideo": Family(
        "HunyuanVideo",
        {
            "txt_in.individual_token_refiner.blocks.0.norm1.weight": (256,),
            "txt_in.input_embedder.weight": (256, 4096),
            "img_in.proj.weight": (256, 16, 1, 2, 2),
            "final_layer.linear.weight": (64, 256),
            "vector_in.in_layer.weight": (256, 768),
            "double_blocks.0.img_attn.qkv.bias": (768,),
            "single_blocks.0.linear2.bias": (256,),
        },
        4096,
        (1, 16, 2, 4, 4),
        {"pooled_output": 768},
    ),
    "LTX": Family(
        "LTXV",
        {
            "adaln_single.emb.timestep_embedder.linear_1.bias": (384,),
            "transformer_blocks.0.attn2.to_k.weight": (384, 384),
        },
        4096,
        (1, 128, 2, 2, 2),
        {"attention_mask": 8},
    ),
    "ACE-Step": Family(
        "ACEStep", {"genre_embedder.weight": (2560, 768)}, 768, (1, 8, 16, 323), {"conditioning_lyrics": 8}
    ),
}


def shapes_of(family: Family) -> Shapes:
    import comfy.model_detection
    import comfy.supported_models

    deferring = import_from_pack(
        "placement.weights.deferring"
    ).deferring  # some read values as they are built
    with deferring():
        seeds = {name: torch.empty(shape) for name, shape in family.seeds.items()}
    config = family.config or comfy.model_detection.detect_unet_config(seeds, "")
    model_config = getattr(comfy.supported_models, family.model_class)(dict(config))
    model_config.set_inference_dtype(torch.float32, None)
    model_config.custom_operations = eager_operations()
    with deferring():
        model = model_config.get_model(seeds, "", device=torch.device("cpu")).diffusion_model
        return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

"""Tensor names and shapes of the models that work beside a diffusion model, from ComfyUI's classes."""

import json
from pathlib import Path
from typing import Any

import torch

from .architectures import Shapes, eager_operations, shapes_of
from .comfyui import import_from_pack
from .families import FAMILIES

LTX_UPSAMPLER = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1, "dims": 3}


def sdxl_controlnet() -> Shapes:
    from comfy.cldm.cldm import ControlNet

    unused = ("out_channels", "use_temporal_attention")
    config = {name: each for name, each in FAMILIES["SDXL"].config.items() if name not in unused}
    sizes = {**config, "num_heads": -1, "num_head_channels": 64, "hint_channels": 3}
    return shapes_of(lambda: ControlNet(**sizes, operations=eager_operations()))


def clip_vision(config_name: str = "clip_vision_config_vitl") -> Shapes:
    import comfy.clip_model

    config = json.loads(Path(comfy.clip_model.__file__).with_name(f"{config_name}.json").read_bytes())
    model = comfy.clip_model.CLIPVisionModelProjection
    return shapes_of(lambda: model(config, torch.float32, "meta", eager_operations()))


def style_adapter() -> Shapes:
    """T2I-Adapter's, which takes what CLIP ViT-L gives."""
    from comfy.t2i_adapter.adapter import StyleAdapter

    return shapes_of(lambda: StyleAdapter(width=1024, context_dim=768, num_head=8, n_layes=3, num_token=8))


def redux() -> Shapes:
    return {
        "redux_up.weight": (12288, 1152),
        "redux_up.bias": (12288,),
        "redux_down.weight": (4096, 12288),
        "redux_down.bias": (4096,),
    }


def t2i_adapter() -> Shapes:
    from comfy.t2i_adapter.adapter import Adapter_light

    return shapes_of(lambda: Adapter_light(cin=192, channels=[320, 640, 1280, 1280], nums_rb=4))


def upscaler(architecture: str = "Compact", **sizes: Any) -> Shapes:
    """`architecture` is one of spandrel's."""
    import importlib

    model = getattr(importlib.import_module(f"spandrel.architectures.{architecture}"), architecture)
    return {name: tuple(each.shape) for name, each in model(**sizes).state_dict().items()}


def hunyuan_upsampler() -> Shapes:
    from comfy.ldm.hunyuan_video.upsampler import SRModel3DV2

    return shapes_of(lambda: SRModel3DV2(32, 32, hidden_channels=16, num_blocks=2))


def ltx_upsampler() -> Shapes:
    """Its file has `LTX_UPSAMPLER` as the metadata `config`."""
    from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler

    return shapes_of(lambda: LatentUpsampler.from_config(LTX_UPSAMPLER, operations=eager_operations()))


def wav2vec2() -> Shapes:
    from comfy.audio_encoders.wav2vec2 import Wav2Vec2Model

    sizes = {"embed_dim": 768, "num_heads": 12, "num_layers": 12}
    unset = dict.fromkeys(("conv_norm", "conv_bias", "do_normalize", "do_stable_layer_norm"), False)
    return shapes_of(lambda: Wav2Vec2Model(**sizes, **unset, operations=eager_operations()))


def whisper() -> Shapes:
    from comfy.audio_encoders.whisper import WhisperLargeV3

    with import_from_pack("placement.weights.deferring").deferring():  # it reads values as it is built
        built = WhisperLargeV3(operations=eager_operations())
        return {f"model.{name}": tuple(each.shape) for name, each in built.state_dict().items()}


def birefnet() -> Shapes:
    import comfy.bg_removal_model as stock

    config = json.loads((Path(stock.__file__).parent / "background_removal" / "birefnet.json").read_bytes())
    model = stock.BG_REMOVAL_MODELS["birefnet"]
    with import_from_pack("placement.weights.deferring").deferring():  # it reads values as it is built
        built = model(config, torch.float32, "cpu", eager_operations())
        return {name: tuple(each.shape) for name, each in built.state_dict().items()}


def moge() -> Shapes:
    from comfy.ldm.moge.model import MoGeModelV1

    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 4, "layer_norm_eps": 1e-6}
    return shapes_of(lambda: MoGeModelV1({**sizes, "use_swiglu_ffn": False}, operations=eager_operations()))


def uso_projector() -> Shapes:
    """A model patch for Flux."""
    shapes = shapes_of(lambda: _patch_class("SigLIPMultiFeatProjModel")(operations=eager_operations()))
    return {f"feature_embedder.{name}": shape for name, shape in shapes.items()}


def qwen_block_control() -> Shapes:
    """A model patch for Qwen-Image."""
    return shapes_of(lambda: _patch_class("QwenImageBlockWiseControlNet")(operations=eager_operations()))


def _patch_class(name: str) -> Any:
    import comfy_extras.nodes_model_patch

    return getattr(comfy_extras.nodes_model_patch, name)

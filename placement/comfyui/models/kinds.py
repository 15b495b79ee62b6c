"""The table of the kinds of model."""

from dataclasses import replace
from functools import partial

import comfy.lora

from ...config import COMPANION_ROLES, Part, Role
from ..build.auxiliary_builders import build_auxiliary, build_clip_vision, build_controlnet
from ..build.builders import build_diffusion, build_text_encoder, build_vae
from ..build.detection import clip_type_for
from ..build.kind import ModelKind, StockLoader
from ..estimate.model_calls import describe_call
from ..estimate.sampling import describe_sampling
from ..estimate.text import describe_encoding
from ..estimate.vae_ways import describe_vae_pass
from .clip import wrap_clip
from .companions import CompanionPatcher, wrap_controlnet, wrap_model_patch
from .diffusion import wrap_diffusion
from .standalone import StandalonePatcher, wrap_standalone
from .vae import wrap_vae

# Those that the Loader gives, in the order of its outputs.
KINDS = (
    ModelKind(
        Role.DIFFUSION,
        "diffusion model",
        "MODEL",
        (Part.DIFFUSION,),
        build=build_diffusion,
        describe=describe_sampling,
        wrap=wrap_diffusion,
        lora_keys=comfy.lora.model_lora_keys_unet,
    ),
    ModelKind(
        Role.TEXT_ENCODER,
        "text encoder",
        "CLIP",
        (Part.TEXT_ENCODER,),
        build=build_text_encoder,
        describe=describe_encoding,
        wrap=wrap_clip,
        lora_keys=comfy.lora.model_lora_keys_clip,
        clip_type_for=clip_type_for,
        computes_in_float32=True,
    ),
    ModelKind(
        Role.VAE,
        "VAE",
        "VAE",
        (Part.VAE, Part.AUDIO_VAE),
        build=build_vae,
        describe=describe_vae_pass,
        wrap=wrap_vae,
        has_fp8=False,
        follows_cpu_vae=True,
    ),
)


def _auxiliary(role: Role, noun: str, socket: str, stage: tuple[str, str], *loader: str) -> ModelKind:
    """`stage` is the kind and the title of a call of it."""
    return ModelKind(
        role,
        noun,
        socket,
        (),
        build=build_auxiliary,
        describe=partial(describe_call, *stage),
        wrap=wrap_standalone,
        has_fp8=False,
        patcher_class=StandalonePatcher,
        stock_loader=StockLoader(*loader),
        takes_compute_dtype=False,
        computes_in_float32=role not in COMPANION_ROLES,
    )


# Those with a loader node each, by that node's id.
AUXILIARY_KINDS = {
    "StagehandControlNetLoader": replace(
        _auxiliary(
            Role.CONTROLNET, "ControlNet", "CONTROL_NET", ("sample", "Running a ControlNet"),
            "ControlNetLoader", "control_net_name", "controlnet",
        ),
        build=build_controlnet, wrap=wrap_controlnet, patcher_class=CompanionPatcher,
        has_fp8=True, takes_compute_dtype=True,
    ),
    "StagehandModelPatchLoader": replace(
        _auxiliary(
            Role.MODEL_PATCH, "model patch", "MODEL_PATCH", ("sample", "Running a model patch"),
            "ModelPatchLoader", "name", "model_patches",
        ),
        wrap=wrap_model_patch, patcher_class=CompanionPatcher,
    ),
    "StagehandCLIPVisionLoader": replace(
        _auxiliary(
            Role.CLIP_VISION, "CLIP vision model", "CLIP_VISION",
            ("vision", "Encoding a picture with CLIP vision"),
            "CLIPVisionLoader", "clip_name", "clip_vision",
        ),
        build=build_clip_vision,
    ),
    "StagehandStyleModelLoader": replace(
        _auxiliary(
            Role.STYLE_MODEL, "style model", "STYLE_MODEL", ("style", "Running the style model"),
            "StyleModelLoader", "style_model_name", "style_models",
        ),
        stays_on_cpu=True,
    ),
    "StagehandUpscaleModelLoader": _auxiliary(
        Role.UPSCALER, "upscale model", "UPSCALE_MODEL", ("upscale", "Upscaling a tile"),
        "UpscaleModelLoader", "model_name", "upscale_models",
    ),
    "StagehandLatentUpscaleModelLoader": _auxiliary(
        Role.UPSCALER, "latent upscale model", "LATENT_UPSCALE_MODEL", ("upscale", "Upscaling a latent"),
        "LatentUpscaleModelLoader", "model_name", "latent_upscale_models",
    ),
    "StagehandAudioEncoderLoader": _auxiliary(
        Role.AUDIO_ENCODER, "audio encoder", "AUDIO_ENCODER", ("audio_encode", "Encoding sound"),
        "AudioEncoderLoader", "audio_encoder_name", "audio_encoders",
    ),
    "StagehandMoGeModelLoader": _auxiliary(
        Role.GEOMETRY, "MoGe model", "MOGE_MODEL", ("vision", "Estimating a picture's geometry"),
        "LoadMoGeModel", "model_name", "geometry_estimation",
    ),
    "StagehandBackgroundRemovalLoader": _auxiliary(
        Role.BACKGROUND_REMOVAL, "background removal model", "BACKGROUND_REMOVAL",
        ("vision", "Removing a background"),
        "LoadBackgroundRemovalModel", "bg_removal_name", "background_removal",
    ),
}  # fmt: skip
LOADER_NODES = ("StagehandLoader", *AUXILIARY_KINDS)
KIND_OF_SOCKET = {kind.socket: kind for kind in (*KINDS, *AUXILIARY_KINDS.values())}

"""The table of the kinds of model."""

from dataclasses import replace
from functools import partial

import comfy.lora

from ...config import Part, Role
from ...stock_loaders import STOCK_LOADERS
from ..build.auxiliary_builders import build_auxiliary, build_clip_vision, build_controlnet
from ..build.builders import build_diffusion, build_text_encoder, build_vae
from ..build.detection import clip_type_for
from ..build.kind import ModelKind
from ..build.taking_over import build_lent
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
LENT_KIND = replace(KINDS[0], noun="managed model", build=build_lent, has_fp8=False)  # Stagehand Manage's


def _standalone(role: Role, noun: str, socket: str, stage_kind: str, stage_title: str) -> ModelKind:
    return ModelKind(
        role,
        noun,
        socket,
        (),
        build=build_auxiliary,
        describe=partial(describe_call, stage_kind, stage_title),
        wrap=wrap_standalone,
        has_fp8=False,
        computes_in_float32=True,
        patcher_class=StandalonePatcher,
        takes_compute_dtype=False,
    )


def _companion(role: Role, noun: str, socket: str) -> ModelKind:
    kind = _standalone(role, noun, socket, "sample", f"Running the {noun}")
    return replace(kind, wrap=wrap_model_patch, patcher_class=CompanionPatcher, computes_in_float32=False)


_AUXILIARY_KINDS = {
    "StagehandControlNetLoader": replace(
        _companion(Role.CONTROLNET, "ControlNet", "CONTROL_NET"),
        build=build_controlnet,
        wrap=wrap_controlnet,
        has_fp8=True,
        takes_compute_dtype=True,
    ),
    "StagehandModelPatchLoader": _companion(Role.MODEL_PATCH, "model patch", "MODEL_PATCH"),
    "StagehandCLIPVisionLoader": replace(
        _standalone(
            Role.CLIP_VISION,
            "CLIP vision model",
            "CLIP_VISION",
            "vision",
            "Encoding a picture with CLIP vision",
        ),
        build=build_clip_vision,
    ),
    "StagehandStyleModelLoader": replace(
        _standalone(Role.STYLE_MODEL, "style model", "STYLE_MODEL", "style", "Running the style model"),
        stays_on_cpu=True,
    ),
    "StagehandUpscaleModelLoader": _standalone(
        Role.UPSCALER, "upscale model", "UPSCALE_MODEL", "upscale", "Upscaling a tile"
    ),
    "StagehandLatentUpscaleModelLoader": _standalone(
        Role.UPSCALER, "latent upscale model", "LATENT_UPSCALE_MODEL", "upscale", "Upscaling a latent"
    ),
    "StagehandAudioEncoderLoader": _standalone(
        Role.AUDIO_ENCODER, "audio encoder", "AUDIO_ENCODER", "audio_encode", "Encoding sound"
    ),
    "StagehandMoGeModelLoader": _standalone(
        Role.GEOMETRY, "MoGe model", "MOGE_MODEL", "vision", "Estimating a picture's geometry"
    ),
    "StagehandBackgroundRemovalLoader": _standalone(
        Role.BACKGROUND_REMOVAL,
        "background removal model",
        "BACKGROUND_REMOVAL",
        "vision",
        "Removing a background",
    ),
}
# Those with a loader node each, by that node's id.
AUXILIARY_KINDS = {
    name: replace(kind, stock_loader=STOCK_LOADERS[name]) for name, kind in _AUXILIARY_KINDS.items()
}
LOADER_NODES = ("StagehandLoader", *AUXILIARY_KINDS)
KIND_OF_SOCKET = {kind.socket: kind for kind in (*KINDS, *AUXILIARY_KINDS.values())}

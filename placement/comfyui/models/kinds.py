"""The table of the kinds of model that the Loader gives, in the order of its outputs."""

import comfy.lora

from ...config import Part, Role
from ..build.builders import build_diffusion, build_text_encoder, build_vae
from ..build.detection import clip_type_for
from ..build.kind import ModelKind
from ..estimate.sampling import describe_sampling
from ..estimate.text import describe_encoding
from ..estimate.vae_ways import describe_vae_pass
from .clip import wrap_clip
from .diffusion import wrap_diffusion
from .vae import wrap_vae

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
KIND_OF_SOCKET = {kind.socket: kind for kind in KINDS}

"""Having ComfyUI's own loaders build each role around placeholders. All of this runs under `deferring`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import comfy.model_management as management
import comfy.sd
import comfy.utils
import folder_paths
import torch

from ..config import Part
from ..errors import StagehandError
from ..planning.rounding import FP8_DTYPES
from ..runtime.forms import leaves
from ..weights.deferring import placeholders
from ..weights.placeholder import Placeholder
from . import compat
from .adoption import settle_dtypes
from .detection import ModelFile
from .memory import unload_only
from .settings import Settings


def build_diffusion(settings: Settings, to_run: bool) -> tuple[Any, Settings]:
    """A stock patcher, and the settings as far as the model can follow them."""
    patcher = _diffusion_patcher(settings, to_run)
    supported = patcher.model.model_config.supported_inference_dtypes
    adjusted = settings.for_model(supported, "this model cannot compute in")
    if adjusted is not settings:
        patcher = _diffusion_patcher(adjusted, to_run)

    model, wanted = patcher.model, adjusted.run_dtype
    if wanted is None or wanted in FP8_DTYPES:
        # Older loaders choose for the main device, whichever one computes.
        device = settings.build_device
        elsewhere = device != patcher.load_device
        wanted = management.unet_manual_cast(model.get_dtype(), device, supported) if elsewhere else None
        if settings.native_dtypes:  # fp8 products, on a card that has bfloat16 for the rest
            wanted = torch.bfloat16
    if wanted is not None and wanted != (model.manual_cast_dtype or model.get_dtype()):
        patcher.set_model_compute_dtype(wanted)
    return patcher, adjusted


def build_text_encoder(parts: Sequence[Settings], clip_type: Any) -> Any:
    """None if the one file is a checkpoint with no text encoder."""
    clip = _text_encoder(parts, parts[0], clip_type)
    # ComfyUI takes one dtype for all the files. A file that wants another gets a build of its own.
    for part in parts[1:]:
        if part.model_dtype != parts[0].model_dtype:
            twin = _text_encoder(parts, part, clip_type).cond_stage_model
            for name, weight in twin.named_parameters():
                first = leaves(weight)[0]
                if isinstance(first, Placeholder) and first.source.file is part.file.weights:
                    comfy.utils.set_attr(clip.cond_stage_model, name, weight)
    return clip


def build_vae(settings: Settings) -> tuple[Any, Settings]:
    """None in place of the VAE if the file is a checkpoint without one."""
    vae = _vae(settings)
    if vae is None:
        return None, settings
    adjusted = settings.for_model(vae.working_dtypes, "this VAE cannot compute in")
    return (vae if adjusted is settings else _vae(adjusted)), adjusted


def _from_checkpoint(file: ModelFile, **arguments: Any) -> Any:
    loader = comfy.sd.load_state_dict_guess_config
    outputs = {"output_model": False, "output_clip": False, "output_vae": False}
    return loader(
        placeholders(file.weights),
        metadata=compat.metadata(file.weights),
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        **{**outputs, **arguments},
        **compat.without_dynamic_vram(loader),
    )


def _diffusion_patcher(settings: Settings, to_run: bool) -> Any:
    file, fp8_products = settings.file, settings.compute_dtype in FP8_DTYPES
    options = {
        "load_device": settings.build_device,
        "dtype": settings.model_dtype,
        "fp8_optimizations": fp8_products,
    }

    def alone() -> Any:
        loader = comfy.sd.load_diffusion_model_state_dict
        state_dict, metadata = placeholders(file.weights), compat.metadata(file.weights)
        return loader(state_dict, options, metadata, **compat.without_dynamic_vram(loader))

    if file.checkpoint and to_run:
        # Its other keys say things about the diffusion model, such as that it predicts v. No size depends
        # on them, and this loader may evict models, which only the execution thread may do.
        patcher = _from_checkpoint(file, output_model=True, model_options=options)[0]
        unload_only(patcher, patcher.load_device)  # that loader may have "loaded" it
        if fp8_products:  # an option that it lacks
            patcher.model.diffusion_model = alone().model.diffusion_model
    else:
        patcher = alone()
    settle_dtypes(patcher.model)
    return patcher


def _text_encoder(parts: Sequence[Settings], like: Settings, clip_type: Any) -> Any:
    # ComfyUI loads the model at once if it starts on its load device; an indexed CPU equals none.
    options = {
        "load_device": like.build_device,
        "initial_device": torch.device("cpu", 0),
        "dtype": like.model_dtype,
    }
    if len(parts) == 1 and like.file.checkpoint:
        clip = _from_checkpoint(like.file, output_clip=True, te_model_options=options)[1]
    else:
        loader = comfy.sd.load_text_encoder_state_dicts
        clip = loader(
            [compat.text_encoder_state_dict(part.file.weights) for part in parts],
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=clip_type,
            model_options=options,
            **compat.without_dynamic_vram(loader),
        )
    if clip is not None:
        settle_dtypes(clip.cond_stage_model)
        _drop_empty_vision_towers(clip.cond_stage_model, like.file.config.title)
    return clip


class _NoVisionTower(torch.nn.Module):
    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StagehandError(
            f"{self._title} has no vision tower, but it was given a picture. Use its safetensors version.",
            "bad_file",
        )


def _drop_empty_vision_towers(model: torch.nn.Module, title: str) -> None:
    """In GGUF, Qwen VL has its tower in another file. Zeros would take gigabytes and spoil the picture."""
    for module in list(model.modules()):
        if tower := module._modules.get("visual"):
            firsts = (leaves(each)[0] for each in tower.parameters())
            if not any(isinstance(each, Placeholder) and each.source.file for each in firsts):
                module.visual = _NoVisionTower(title)


def _vae(settings: Settings) -> Any:
    file = settings.file
    state_dict = placeholders(file.weights)
    if file.config.part is Part.AUDIO_VAE and any(name.startswith("audio_vae.") for name in state_dict):
        prefixes = {"audio_vae.": "autoencoder.", "vocoder.": "vocoder."}
        state_dict = comfy.utils.state_dict_prefix_replace(state_dict, prefixes, filter_keys=True)
    elif file.checkpoint:
        prefixes = dict.fromkeys(file.checkpoint.vae_key_prefix, "")
        state_dict = comfy.utils.state_dict_prefix_replace(state_dict, prefixes, filter_keys=True)
        state_dict = file.checkpoint.process_vae_state_dict(state_dict)
    metadata = compat.metadata(file.weights)
    vae = comfy.sd.VAE(
        sd=state_dict, device=settings.build_device, dtype=settings.run_dtype, metadata=metadata
    )
    if vae.first_stage_model is None or (file.config.part is Part.AUDIO_VAE and not _is_audio(vae)):
        return None
    model = vae.first_stage_model
    tensors = (*model.parameters(), *model.buffers())
    if any(each.is_floating_point() and each.dtype != vae.vae_dtype for each in tensors):
        model.to(vae.vae_dtype)  # under dynamic VRAM it has taken the file's dtypes
    return vae


def _is_audio(vae: Any) -> bool:
    return bool(vae.latent_dim == 1 or vae.extra_1d_channel is not None or vae.output_channels == 2)

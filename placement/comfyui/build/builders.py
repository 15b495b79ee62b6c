"""Having ComfyUI's own loaders build each kind around placeholders. All of this runs under `deferring`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import comfy.model_management as management
import comfy.sd
import comfy.utils
import folder_paths
import torch

from ...config import Part
from ...errors import StagehandError
from ...planning.rounding import FP8_DTYPES
from ...runtime.forms import leaves
from ...weights.deferring import placeholders
from ...weights.members import tiny_vae_name
from ...weights.placeholder import Placeholder
from .. import compat
from ..memory import unload_only
from .adoption import settle_dtypes
from .detection import ModelFile
from .recipes import Built, Recipe
from .settings import ConfiguredFile
from .shared_tokenizers import sharing_tokenizers


def build_diffusion(recipe: Recipe, to_run: bool) -> Built:
    because = "this model cannot compute in"
    file = _as_detected(recipe, because)
    patcher = _diffusion_patcher(file, to_run)
    supported = patcher.model.model_config.supported_inference_dtypes
    adjusted = file.for_model(supported, because)
    if adjusted != file:
        patcher = _diffusion_patcher(adjusted, to_run)
    return computing_as_configured(patcher, adjusted)


def computing_as_configured(patcher: Any, file: ConfiguredFile) -> Built:
    model, wanted = patcher.model, file.run_dtype
    supported = model.model_config.supported_inference_dtypes
    if wanted is None or wanted in FP8_DTYPES:
        # Older loaders choose for the main device, whichever one computes.
        device = file.build_device
        elsewhere = device != patcher.load_device
        wanted = management.unet_manual_cast(model.get_dtype(), device, supported) if elsewhere else None
        if file.native_dtypes:  # fp8 products, on a card that has bfloat16 for the rest
            wanted = torch.bfloat16
    if wanted is not None and wanted != compute_dtype_of(patcher):
        patcher.set_model_compute_dtype(wanted)
    return Built(patcher, model, (file,), model.get_dtype(), compute_dtype_of(patcher))


def compute_dtype_of(diffusion_patcher: Any) -> Any:
    return diffusion_patcher.get_model_object("manual_cast_dtype") or diffusion_patcher.model.get_dtype()


def build_text_encoder(recipe: Recipe, to_run: bool) -> Built | None:
    files = recipe.files
    if (clip := _text_encoder(files, files[0], recipe.clip_type)) is None:
        return None
    # ComfyUI takes one dtype for all the files. A file that wants another gets a build of its own.
    for file in files[1:]:
        if file.model_dtype != files[0].model_dtype:
            other = _text_encoder(files, file, recipe.clip_type).cond_stage_model
            for name, weight in other.named_parameters():
                first = leaves(weight)[0]
                if isinstance(first, Placeholder) and first.source.file is file.weights:
                    comfy.utils.set_attr(clip.cond_stage_model, name, weight)
    weight_dtype = management.text_encoder_dtype(files[0].build_device)
    return Built(clip, clip.cond_stage_model, files, weight_dtype, torch.float32)


def build_vae(recipe: Recipe, to_run: bool) -> Built | None:
    because = "this VAE cannot compute in"
    file = _as_detected(recipe, because)
    if (vae := _vae(file)) is None:
        return None
    adjusted = file.for_model(vae.working_dtypes, because)
    vae = vae if adjusted == file else _vae(adjusted)
    return Built(vae, vae.first_stage_model, (adjusted,), vae.vae_dtype, vae.vae_dtype)


def _as_detected(recipe: Recipe, because: str) -> ConfiguredFile:
    """Adjusts the settings before the model is built, if detection allows it, to spare a second build."""
    file = recipe.files[0]
    is_known = file.supported_dtypes and file.role is recipe.kind.role
    return file.for_model(file.supported_dtypes, because) if is_known else file


def _from_checkpoint(file: ModelFile, **arguments: Any) -> Any:
    loader = comfy.sd.load_state_dict_guess_config
    outputs = {"output_model": False, "output_clip": False, "output_vae": False}
    return sharing_tokenizers(loader, [file.weights], None)(
        placeholders(file.weights),
        metadata=compat.metadata(file.weights),
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        **{**outputs, **arguments},
        **compat.without_dynamic_vram(loader),
    )


def _diffusion_patcher(file: ConfiguredFile, to_run: bool) -> Any:
    fp8_products = file.compute_dtype in FP8_DTYPES
    options = {"load_device": file.build_device, "dtype": file.model_dtype, "fp8_optimizations": fp8_products}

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


def _text_encoder(files: Sequence[ConfiguredFile], like: ConfiguredFile, clip_type: Any) -> Any:
    # ComfyUI loads the model at once if it starts on its load device; an indexed CPU equals none.
    start = torch.device("cpu", 0)
    options = {"load_device": like.build_device, "initial_device": start, "dtype": like.model_dtype}
    if len(files) == 1 and like.checkpoint:
        clip = _from_checkpoint(like, output_clip=True, te_model_options=options)[1]
    else:
        loader = comfy.sd.load_text_encoder_state_dicts
        clip = sharing_tokenizers(loader, [file.weights for file in files], clip_type)(
            [compat.text_encoder_state_dict(file.weights) for file in files],
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=clip_type,
            model_options=options,
            **compat.without_dynamic_vram(loader),
        )
    if clip is not None:
        settle_dtypes(clip.cond_stage_model)
        _drop_empty_vision_towers(clip.cond_stage_model, like.title)
    return clip


class _NoVisionTower(torch.nn.Module):
    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        cause = f"{self._title} has no vision tower, but it was given a picture."
        raise StagehandError(
            f"{cause} Put its mmproj file beside it, with the model's name in the file's name.", "bad_file"
        )


def _drop_empty_vision_towers(model: torch.nn.Module, title: str) -> None:
    """In GGUF a model has its tower in another file. Zeros would take gigabytes and spoil the picture."""
    for module in list(model.modules()):
        for name in module._modules.keys() & {"visual", "vision_model", "multi_modal_projector"}:
            tower = module.get_submodule(name)
            firsts = (leaves(each)[0] for each in tower.parameters())
            if not any(isinstance(each, Placeholder) and each.source.file for each in firsts):
                setattr(module, name, _NoVisionTower(title))


def _vae(file: ConfiguredFile) -> Any:
    is_in_checkpoint = file.checkpoint and file.config.part is not Part.AUDIO_VAE
    starts = tuple(file.checkpoint.vae_key_prefix) if is_in_checkpoint else ""
    state_dict: dict[str, Any] = placeholders(file.weights, starts)
    state_dict |= compat.tiny_vae_scales(tiny_vae_name(file.weights.path))
    if file.config.part is Part.AUDIO_VAE and any(name.startswith("audio_vae.") for name in state_dict):
        prefixes = {"audio_vae.": "autoencoder.", "vocoder.": "vocoder."}
        state_dict = comfy.utils.state_dict_prefix_replace(state_dict, prefixes, filter_keys=True)
    elif file.checkpoint:
        prefixes = dict.fromkeys(file.checkpoint.vae_key_prefix, "")
        state_dict = comfy.utils.state_dict_prefix_replace(state_dict, prefixes, filter_keys=True)
        state_dict = file.checkpoint.process_vae_state_dict(state_dict)
    metadata = compat.metadata(file.weights)
    vae = comfy.sd.VAE(sd=state_dict, device=file.build_device, dtype=file.run_dtype, metadata=metadata)
    if vae.first_stage_model is None or (file.config.part is Part.AUDIO_VAE and not _is_audio(vae)):
        return None
    model = vae.first_stage_model
    tensors = (*model.parameters(), *model.buffers())
    if any(each.is_floating_point() and each.dtype != vae.vae_dtype for each in tensors):
        model.to(vae.vae_dtype)  # under dynamic VRAM it has taken the file's dtypes
    return vae


def _is_audio(vae: Any) -> bool:
    return bool(vae.latent_dim == 1 or vae.extra_1d_channel is not None or vae.output_channels == 2)

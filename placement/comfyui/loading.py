"""The Loader: model configs in, staged MODEL, CLIP and VAE out, with only headers read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management

from ..config import Limit, ModelConfig, Part, Role
from ..errors import StagehandError
from ..weights.deferring import deferring
from . import building
from .adoption import adopt
from .detection import ModelFile, clip_type_for, inspect_file
from .outputs import Missing, StagedCLIP, StagedVAE
from .patcher import StagedPatcher
from .settings import Settings, resolve

_ROLE_OF_PART = {
    Part.DIFFUSION: Role.DIFFUSION,
    Part.TEXT_ENCODER: Role.TEXT_ENCODER,
    Part.VAE: Role.VAE,
    Part.AUDIO_VAE: Role.VAE,
}
_NOUNS = {Role.DIFFUSION: "diffusion model", Role.TEXT_ENCODER: "text encoder", Role.VAE: "VAE"}


def load(configs: Sequence[ModelConfig], clip_type: str, limit: Limit) -> tuple[Any, Any, Any]:
    try:
        with deferring():
            files = []
            for config in dict.fromkeys(configs):
                with _blaming([config]):
                    files.append(inspect_file(config))
            by_role = {role: _files_for(role, files) for role in Role}
            model = _output(Role.DIFFUSION, by_role, lambda parts: _diffusion(parts[0], limit))
            model_config = model.model.model_config if by_role[Role.DIFFUSION] else None
            clip = _output(
                Role.TEXT_ENCODER, by_role, lambda parts: _clip(parts, clip_type, model_config, limit)
            )
            return model, clip, _output(Role.VAE, by_role, lambda parts: _vae(parts[0], limit))
    except StagehandError as error:
        raise StagehandError(f"Stagehand Loader: {error}") from error.__cause__


def _is_whole_checkpoint(file: ModelFile) -> bool:
    return bool(file.checkpoint) and file.config.part is Part.ALL


def _files_for(role: Role, files: Sequence[ModelFile]) -> list[ModelFile]:
    """A file or part named for the role replaces that of a whole checkpoint."""
    named = []
    for file in files:
        wanted = _ROLE_OF_PART.get(file.config.part, file.role)
        if wanted is not file.role and not file.checkpoint:
            raise StagehandError(
                f"part is {file.config.part.value}, but {file.config.title} is a {_NOUNS[file.role]} and "
                "nothing else. Set part to all in its ModelConfig."
            )
        if wanted is role and not _is_whole_checkpoint(file):
            named.append(file)
    chosen = named or [file for file in files if _is_whole_checkpoint(file)]
    if len(chosen) > 1 and not (named and role is Role.TEXT_ENCODER):
        raise StagehandError(
            f"{chosen[0].config.title} and {chosen[1].config.title} both give a {_NOUNS[role]}, and a Loader "
            "holds one. Give each its own Loader, or set part in a checkpoint's ModelConfig."
        )
    return chosen


def _output(role: Role, by_role: dict[Role, list[ModelFile]], make: Callable[[list[Settings]], Any]) -> Any:
    files, noun = by_role[role], _NOUNS[role]
    made = None
    if files:
        with _blaming([file.config for file in files]):
            made = make([resolve(file, role) for file in files])
        if made is None and not _is_whole_checkpoint(files[0]):
            config = files[0].config
            raise StagehandError(
                f"part is {config.part.value}, but ComfyUI finds none in {config.title}. Choose another part "
                "or file in its ModelConfig."
            )
    if made is not None:
        return made
    titles = dict.fromkeys(file.config.title for each in by_role.values() for file in each)
    return Missing(
        f"The Stagehand Loader of {', '.join(titles)} has no {noun}, but that output is in use. Add a "
        f"ModelConfig with a {noun} file and join it to the others with Merge ModelConfigs."
    )


@contextmanager
def _blaming(configs: Sequence[ModelConfig]) -> Iterator[None]:
    """ComfyUI's loaders do not say which file they choked on."""
    try:
        yield
    except (StagehandError, management.InterruptProcessingException):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise StagehandError(
            f"ComfyUI cannot build a model from {' and '.join(config.title for config in configs)} "
            f"({type(error).__name__}: {cause}). Check clip_type, and try the file in a stock loader: if it "
            "fails there too, it is damaged or needs a newer ComfyUI."
        ) from error


def _diffusion(settings: Settings, limit: Limit) -> StagedPatcher:
    stock, adjusted = building.build_diffusion(settings)
    patcher = StagedPatcher.replacing(stock, adopt(stock.model, [adjusted], stock.model.get_dtype(), limit))
    return _reloadable(patcher, lambda: _diffusion(settings, limit))


def _clip(parts: Sequence[Settings], clip_type: str, model_config: Any, limit: Limit) -> Any:
    for part in parts[1:]:
        if part.device != parts[0].device:
            raise StagehandError(
                f"{parts[0].component.title} computes on {parts[0].device} and {part.component.title} on "
                f"{part.device}, but they form one CLIP. Give them the same computation_device."
            )
    files = [part.file for part in parts]
    model_config = model_config or next((file.checkpoint for file in files if file.checkpoint), None)
    clip = building.build_text_encoder(parts, clip_type_for(clip_type, files, model_config))
    if clip is not None:
        residency = adopt(clip.cond_stage_model, parts, management.text_encoder_dtype(parts[0].device), limit)
        clip.__class__ = StagedCLIP
        clip.patcher = StagedPatcher.replacing(clip.patcher, residency)
        _reloadable(clip.patcher, lambda: _clip(parts, clip_type, model_config, limit).patcher)
    return clip


def _vae(settings: Settings, limit: Limit) -> Any:
    vae, adjusted = building.build_vae(settings)
    if vae is not None:
        vae.__class__ = StagedVAE
        vae.patcher = StagedPatcher.replacing(
            vae.patcher, adopt(vae.first_stage_model, [adjusted], vae.vae_dtype, limit)
        )
        _reloadable(vae.patcher, lambda: _vae(settings, limit).patcher)
    return vae


def _reloadable(patcher: StagedPatcher, rebuild: Callable[[], StagedPatcher]) -> StagedPatcher:
    """ComfyUI's device-select and multi-GPU nodes ask for a second instance of a model through this."""

    def reload(**ignored: Any) -> StagedPatcher:
        with deferring():
            return rebuild()

    patcher.cached_patcher_init = (reload, ())
    return patcher

"""From a Loader's files to its three models, built around placeholders.

The Loader builds them to run. The analyzer builds twins of them in the same way, to measure.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import comfy.model_management as management
import torch

from ..config import ModelConfig, Part, Role
from ..errors import StagehandError
from ..runtime.layer import Layer
from ..weights.deferring import deferring
from ..weights.file import raising_read_faults
from . import building
from .adoption import adopt
from .detection import ModelFile, clip_type_for, inspect_file
from .missing import Missing
from .settings import Settings, resolve
from .target import Target
from .units import Unit, units_of

_ROLE_OF_PART = {
    Part.DIFFUSION: Role.DIFFUSION,
    Part.TEXT_ENCODER: Role.TEXT_ENCODER,
    Part.VAE: Role.VAE,
    Part.AUDIO_VAE: Role.VAE,
}
_NOUNS = {Role.DIFFUSION: "diffusion model", Role.TEXT_ENCODER: "text encoder", Role.VAE: "VAE"}


@dataclass(frozen=True)
class Recipe:
    role: Role
    parts: tuple[Settings, ...]  # one for each file
    clip_type: Any = None
    is_stock: bool = False  # it describes what a stock loader builds


@dataclass(frozen=True)
class Built:
    stock: Any  # ComfyUI's model patcher, CLIP or VAE
    model: torch.nn.Module
    layers: list[Layer]
    parts: tuple[Settings, ...]  # as far as the model could follow them

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        return units_of(self.model, self.layers, self.parts)


Outputs = dict[Role, tuple[Recipe, Built] | Missing]


def inspect_files(configs: Sequence[ModelConfig]) -> list[ModelFile]:
    files = []
    for config in dict.fromkeys(configs):
        with _blaming([config]), deferring():
            files.append(inspect_file(config))
    return files


def assemble(
    files: Sequence[ModelFile],
    clip_type: str,
    target: Target,
    make: Callable[[Recipe], Built | None],
    node_id: str,
) -> Outputs:
    """`make` is `build`, or a cache in front of it."""
    by_role = {role: _files_for(role, files) for role in Role}
    outputs: Outputs = {}
    model_config = None
    try:
        for role, chosen in by_role.items():
            recipe_for = partial(_recipe, role, chosen, clip_type, model_config, node_id=node_id)
            made = _made(chosen, recipe_for, make, target) if chosen else None
            if made and role is Role.DIFFUSION:
                model_config = made[1].model.model_config
            outputs[role] = made or _missing(role, by_role)
    finally:
        for file in files:  # for one small tensor, a build may have loaded all of a file that cannot stream
            file.weights.forget()
    return outputs


def _made(
    files: Sequence[ModelFile],
    recipe_for: Callable[[Target], Recipe],
    make: Callable[[Recipe], Built | None],
    target: Target,
) -> tuple[Recipe, Built] | None:
    """None if the one file is a whole checkpoint without that role."""
    with _blaming([file.config for file in files]):
        built = make(recipe := recipe_for(target))
    if built is None and not _is_whole_checkpoint(files[0]):
        config = files[0].config
        raise StagehandError(
            f"part is {config.part.value}, but ComfyUI finds none in {config.title}. Choose another part or "
            "file in its ModelConfig."
        )
    if built is not None and len(built.units) == 1:
        # Its files compute together, so a setting for one of them places all that are free.
        tied = next((part.device for part in recipe.parts if not part.site.is_free), None)
        if tied and any(part.site.is_free for part in recipe.parts):
            built = make(recipe := recipe_for(replace(target, assigned={recipe.parts[0].ids[-1]: tied})))
        _check_one_device(recipe.parts, target)
    return (recipe, built) if built else None


@raising_read_faults()
def build(recipe: Recipe, to_run: bool) -> Built | None:
    """None if the file is a checkpoint without that role."""
    parts = recipe.parts
    with deferring():
        if recipe.role is Role.DIFFUSION:
            stock, adjusted = building.build_diffusion(parts[0], to_run)
            model, parts, dtype = stock.model, (adjusted,), stock.model.get_dtype()
        elif recipe.role is Role.TEXT_ENCODER:
            if (stock := building.build_text_encoder(parts, recipe.clip_type)) is None:
                return None
            model, dtype = stock.cond_stage_model, management.text_encoder_dtype(parts[0].build_device)
        else:
            stock, adjusted = building.build_vae(parts[0])
            if stock is None:
                return None
            model, parts, dtype = stock.first_stage_model, (adjusted,), stock.vae_dtype
    with torch.inference_mode():
        return Built(stock, model, *adopt(model, parts, dtype))


def _recipe(
    role: Role, files: list[ModelFile], clip_type: str, model_config: Any, target: Target, node_id: str
) -> Recipe:
    name = f"{node_id}:{role.value}"
    parts = tuple(
        resolve(file, role, target, (f"{name}:{number}", name) if len(files) > 1 else (name,))
        for number, file in enumerate(files, 1)
    )
    if role is not Role.TEXT_ENCODER:
        return Recipe(role, parts)
    model_config = model_config or next((file.checkpoint for file in files if file.checkpoint), None)
    with deferring():
        return Recipe(role, parts, clip_type_for(clip_type, files, model_config))


def _check_one_device(parts: Sequence[Settings], target: Target) -> None:
    first, name_of = parts[0], target.machine.name_of
    for part in parts[1:]:
        if part.device != first.device:
            raise StagehandError(
                f"{first.component.title} computes on {name_of(first.device)} and {part.component.title} on "
                f"{name_of(part.device)}, but they form one text encoder. Give them the same "
                "computation_device, or the same override.",
                "conflict",
            )


def _missing(role: Role, by_role: dict[Role, list[ModelFile]]) -> Missing:
    noun = _NOUNS[role]
    titles = dict.fromkeys(file.config.title for each in by_role.values() for file in each)
    return Missing(
        f"The Stagehand Loader of {', '.join(titles)} has no {noun}, but that output is in use. Add a "
        f"ModelConfig with a {noun} file and join it to the others with Merge ModelConfigs."
    )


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
            "holds one. Give each its own Loader, or set part in a checkpoint's ModelConfig.",
            "conflict",
        )
    return chosen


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
            "fails there too, it is damaged or needs a newer ComfyUI.",
            "bad_file",
        ) from error

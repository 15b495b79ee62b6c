"""Sharing a Loader's files out among the kinds of model, and having each built."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management

from ...caches import Caches
from ...config import ModelConfig, Part, Role
from ...errors import StagehandError
from ...weights.deferring import deferring
from .detection import ModelFile, inspect_file
from .environment import Environment
from .kind import ModelKind
from .missing import Missing
from .recipes import Built, Recipe
from .settings import ConfiguredFile, configure

Outputs = dict[ModelKind, tuple[Recipe, Built] | Missing]


def inspect_files(
    configs: Sequence[ModelConfig], caches: Caches, role: Role | None = None
) -> list[ModelFile]:
    files = []
    for config in dict.fromkeys(configs):
        with _blaming([config]), deferring():
            files.append(inspect_file(config, caches, role))
    return files


def assemble(
    kinds: Sequence[ModelKind],
    files: Sequence[ModelFile],
    clip_type: str,
    environment: Environment,
    make: Callable[[Recipe], Built | None],
    node_id: str,
) -> Outputs:
    """Makes one output of each kind. `make` is `build`, or a cache in front of it."""
    by_kind = {kind: _files_for(kind, kinds, files) for kind in kinds}
    titles = ", ".join(dict.fromkeys(file.title for each in by_kind.values() for file in each))
    outputs: Outputs = {}
    model_config = None  # the diffusion model's
    try:
        for kind, chosen in by_kind.items():
            recipe_for = partial(
                _recipe, kind, chosen, clip_type, model_config, f"{node_id}:{kind.role.value}"
            )
            made = _made(chosen, recipe_for, make, environment) if chosen else None
            model_config = model_config or (made and getattr(made[1].module, "model_config", None))
            outputs[kind] = made or Missing(
                f"The Stagehand Loader of {titles} has no {kind.noun}, but that output is in use. Add a "
                f"ModelConfig with a {kind.noun} file and join it to the others with Merge ModelConfigs."
            )
    finally:
        for file in files:  # for one small tensor, a build may have loaded all of a file that cannot stream
            file.weights.forget()
    return outputs


def _made(
    files: Sequence[ModelFile],
    recipe_for: Callable[[Environment], Recipe],
    make: Callable[[Recipe], Built | None],
    environment: Environment,
) -> tuple[Recipe, Built] | None:
    """None if the one file is a whole checkpoint without that kind."""
    with _blaming([file.config for file in files]):
        recipe = recipe_for(environment)
        built = make(recipe)
    if built is None and not _is_whole_checkpoint(files[0]):
        raise StagehandError(
            f"part is {files[0].config.part.value}, but ComfyUI finds none in {files[0].title}. Choose "
            "another part or file in its ModelConfig."
        ).about(files[0].config)
    if built is not None and len(built.components) == 1:
        # Its files compute together, so a setting for one of them decides for all that are free.
        tied = next((file.device for file in recipe.files if not file.execution.is_free), None)
        if tied and any(file.execution.is_free for file in recipe.files):
            recipe = recipe_for(replace(environment, execution_devices={recipe.files[0].ids[-1]: tied}))
            built = make(recipe)
        _check_one_device(recipe.files, environment)
    return (recipe, built) if built else None


def _recipe(
    kind: ModelKind,
    files: list[ModelFile],
    clip_type: str,
    model_config: Any,
    name: str,
    environment: Environment,
) -> Recipe:
    configured = tuple(
        configure(file, kind, environment, (f"{name}:{number}", name) if len(files) > 1 else (name,))
        for number, file in enumerate(files, 1)
    )
    with deferring():
        known_type = kind.clip_type_for and kind.clip_type_for(clip_type, files, model_config)
        return Recipe(kind, configured, known_type)


def _check_one_device(files: Sequence[ConfiguredFile], environment: Environment) -> None:
    first, name_of = files[0], environment.machine.name_of
    for file in files[1:]:
        if file.device != first.device:
            raise StagehandError(
                f"{first.title} computes on {name_of(first.device)} and {file.title} on "
                f"{name_of(file.device)}, but they form one text encoder. Give them the same "
                "computation_device, or the same override.",
                "conflict",
            )


def _is_whole_checkpoint(file: ModelFile) -> bool:
    return bool(file.checkpoint) and file.config.part is Part.ALL


def _files_for(kind: ModelKind, kinds: Sequence[ModelKind], files: Sequence[ModelFile]) -> list[ModelFile]:
    """A file or part named for the kind replaces that of a whole checkpoint."""
    named = []
    for file in files:
        own = next(each for each in kinds if each.role is file.role)
        wanted = next((each for each in kinds if file.config.part in each.parts), own)
        if wanted is not own and not file.checkpoint:
            raise StagehandError(
                f"part is {file.config.part.value}, but {file.title} is a {own.noun} and nothing else. "
                "Set part to all in its ModelConfig."
            ).about(file.config)
        if wanted is kind and not _is_whole_checkpoint(file):
            named.append(file)
    chosen = named or [file for file in files if _is_whole_checkpoint(file)]
    if len(chosen) > 1 and not (named and kind.clip_type_for):
        raise StagehandError(
            f"{chosen[0].title} and {chosen[1].title} both give a {kind.noun}, and a Loader holds one. "
            "Give each its own Loader, or set part in a checkpoint's ModelConfig.",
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

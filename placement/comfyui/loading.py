"""The Loader: model configs in, staged MODEL, CLIP and VAE out, with only headers read."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..config import Limit, ModelConfig, Role
from ..errors import StagehandError
from ..runtime.residency import Residency
from .memory import LEDGER
from .missing import Missing
from .patcher import StagedPatcher
from .recipes import Built, Recipe, assemble, build, inspect_files
from .staged import stage_clip, stage_diffusion
from .target import Target
from .vae.ladder import stage_vae

LOADER = "Stagehand Loader: "


def load(configs: Sequence[ModelConfig], clip_type: str, limit: Limit) -> list[Any]:
    try:
        outputs = assemble(inspect_files(configs), clip_type, Target.live(), partial(build, to_run=True))
    except StagehandError as error:
        raise error.prefixed(LOADER) from error.__cause__
    return [each if isinstance(each, Missing) else _staged(*each, limit) for each in outputs.values()]


def _staged(recipe: Recipe, built: Built, limit: Limit) -> Any:
    for part in built.parts:
        part.log_notes()
    files = [part.file.weights for part in built.parts]
    residency = Residency(built.layers, files, built.parts[0].device, limit, LEDGER)
    patcher = StagedPatcher.replacing(getattr(built.stock, "patcher", built.stock), residency)

    def reload(**ignored: Any) -> Any:
        again = build(recipe, to_run=True)
        assert again is not None
        output = _staged(recipe, again, limit)
        return getattr(output, "patcher", output)

    # ComfyUI's device-select and multi-GPU nodes ask for a second instance of a model through this.
    patcher.cached_patcher_init = (reload, ())
    if recipe.role is Role.DIFFUSION:
        return stage_diffusion(patcher, recipe)
    return (stage_clip if recipe.role is Role.TEXT_ENCODER else stage_vae)(built.stock, patcher, recipe)

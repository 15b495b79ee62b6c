"""The Loader's MODEL and CLIP: stock's classes, with each pass announced to the planner before it starts."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.samplers
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP

from ..planning.footprints import Estimate, Way
from .activation import Pass, announced, pass_of
from .ensemble import EnsemblePatcher
from .guests import brought_along, guests_of
from .memory import MORE_THAN_ANY_DEVICE, on_device
from .passes.sampling import Sampling, sampling
from .passes.text import encoding
from .patcher import StagedPatcher, residency_of
from .recipes import Recipe

_WRAPPER_KEY = "stagehand"
_HARMLESS_OBJECT_PATCHES = {"model_sampling", "manual_cast_dtype", "latent_format"}


def stage_diffusion(patcher: StagedPatcher, recipe: Recipe) -> StagedPatcher:
    model = patcher.model
    state = _Sampler(recipe, weakref.ref(patcher.residency), weakref.ref(model), _compute_dtype(patcher))
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER_KEY, state.sample)
    model.memory_required = state.memory_required
    return patcher


def _compute_dtype(patcher: Any) -> Any:
    return patcher.get_model_object("manual_cast_dtype") or patcher.model.get_dtype()


class _Sampler:
    """Announces each sampling run, and has ComfyUI batch it as the plan says."""

    def __init__(
        self, recipe: Recipe, residency: weakref.ref[Any], model: weakref.ref[Any], dtype: Any
    ) -> None:
        self._recipe, self._residency, self._model, self._dtype = recipe, residency, model, dtype
        self._is_plain = False

    def sample(self, executor: Any, noise: Any, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        if residency_of(guider.model_patcher) is not self._residency():  # a node copied the wrapper
            return executor(noise, *args, **kwargs)
        shapes = kwargs.get("latent_shapes") or [noise.shape]
        patcher = guider.model_patcher
        with (
            brought_along(guider),
            announced(patcher.residency, patcher.load_device, lambda: self._describe(guider, shapes)),
        ):
            return executor(noise, *args, **kwargs)

    def memory_required(self, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI asks this to make room before the run, and at each step to choose the batch."""
        residency: Any = self._residency()
        model: Any = self._model()
        current = residency and pass_of(residency)
        if current and not residency.running and current.working.estimate is Estimate.TRACED:
            return current.asked_bytes(residency.device)
        if current and residency.running:
            if current.working.way is Way.SPLIT:
                return MORE_THAN_ANY_DEVICE
            if self._is_plain and current.working.estimate is Estimate.TRACED:
                return 0
        return type(model).memory_required(model, *args, **kwargs)

    def _describe(self, guider: Any, shapes: Any) -> Pass:
        patcher, options = guider.model_patcher, guider.model_options
        conds = dict(guider.conds)
        is_cfg = type(guider).predict_noise is comfy.samplers.CFGGuider.predict_noise
        if is_cfg and math.isclose(guider.cfg, 1.0) and not options.get("disable_cfg1_optimization"):
            conds.pop("negative", None)
        work = Sampling.of(shapes, [cond for each in conds.values() for cond in each], _is_altered(patcher))
        self._is_plain = work.is_plain
        demand = sampling(self._recipe, patcher.load_device, work, _compute_dtype(patcher) == self._dtype)
        return Pass(demand, guests_of(guider))


def _is_altered(patcher: Any) -> bool:
    options = patcher.model_options
    return bool(
        options.keys() & {"model_function_wrapper", "context_handler", "sampler_calc_cond_batch_function"}
        or any(options.get("transformer_options", {}).values())
        or any(key != _WRAPPER_KEY for keyed in patcher.wrappers.values() for key in keyed)
        or patcher.object_patches.keys() - _HARMLESS_OBJECT_PATCHES
        or patcher.injections
    )


def stage_clip(clip: Any, patcher: StagedPatcher, recipe: Recipe) -> Any:
    clip.__class__, clip.patcher, clip.recipe = StagedCLIP, patcher, recipe
    return clip


class StagedCLIP(comfy.sd.CLIP):
    recipe: Recipe

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        clone = super().clone(*args, **kwargs)  # always a plain CLIP
        return stage_clip(clone, clone.patcher, self.recipe)

    def encode_from_tokens(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._encoding(tokens):
            return super().encode_from_tokens(tokens, *args, **kwargs)

    def encode_from_tokens_scheduled(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._encoding(tokens):
            return super().encode_from_tokens_scheduled(tokens, *args, **kwargs)

    def generate(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        patcher = self.patcher
        is_ensemble = isinstance(patcher, EnsemblePatcher)
        with on_device(patcher.load_device), self._encoding(tokens) if is_ensemble else patcher.running():
            return super().generate(tokens, *args, **kwargs)

    @contextmanager
    def _encoding(self, tokens: Any) -> Iterator[None]:
        def describe(unit: int | None, device: torch.device) -> Pass:
            return Pass(encoding(self.recipe, device, tokens, unit))

        patcher, device = self.patcher, self.patcher.load_device
        if isinstance(patcher, EnsemblePatcher):
            with patcher.taking_turns(describe):
                yield
        else:
            with announced(patcher.residency, device, lambda: describe(None, device)), patcher.running():
                yield

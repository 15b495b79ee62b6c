"""The Loader's MODEL, with each sampling run announced before it starts."""

import math
import weakref
from contextlib import closing
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import comfy.samplers
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP

from ...config import Slicing
from ...planning.footprints import Estimate, Way
from ...runtime.python_stack import with_stack_room
from .. import compat
from ..build.builders import compute_dtype_of
from ..build.recipes import Built, Recipe
from ..build.twins import Twin
from ..estimate.passes import describe_pass
from ..estimate.patch_sketches import sketches_of
from ..estimate.sampling import Sampling
from ..estimate.sliced_calls import has_foreign_attention, prefers_sparse_attention
from ..estimate.windows import Window
from ..memory import MORE_THAN_ANY_DEVICE
from ..session.activation import announced
from ..session.managed import AnnouncedPass, residencies_of
from ..session.state import SESSION
from .companions import brought_along, companions_of, control_twins, stock_companions_of, twin_of
from .patcher import StagedPatcher
from .second_card import SecondCard
from .split_model import over_its_cards
from .steps import Steps

SLICING = ContextVar("stagehand_slicing", default=Slicing.AUTO)  # of the sampler that is running

_WRAPPER_KEY = "stagehand"
_HARMLESS_OBJECT_PATCHES = {"model_sampling", "manual_cast_dtype", "latent_format"}


def wrap_diffusion(built: Built, patcher: StagedPatcher, recipe: Recipe) -> StagedPatcher:
    announcer = _Announcer(recipe, patcher, built.compute_dtype)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER_KEY, announcer.sample)
    patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, _WRAPPER_KEY, announcer.step)
    patcher.model.memory_required = announcer.memory_required
    return patcher


class _Announcer:
    """Announces each sampling run, and has ComfyUI batch it as the plan says."""

    def __init__(self, recipe: Recipe, patcher: StagedPatcher, built_dtype: torch.dtype) -> None:
        self._recipe, self._built_dtype = recipe, built_dtype
        self._residency, self._model = weakref.ref(patcher.residency), weakref.ref(patcher.model)
        self._is_plain = False
        self._steps: Steps | None = None
        self._second: SecondCard | None = None

    @with_stack_room
    def sample(self, executor: Any, noise: Any, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        if self._residency() not in residencies_of(guider.model_patcher):  # a node copied the wrapper
            return executor(noise, *args, **kwargs)
        shapes = kwargs.get("latent_shapes") or [noise.shape]
        patcher = guider.model_patcher
        with (
            brought_along(guider),
            announced(
                patcher.residency, patcher.load_device, lambda: self._describe(guider, shapes)
            ) as current,
            over_its_cards(patcher),
            closing(SecondCard(patcher, current)) as second,
        ):
            outer = self._steps, self._second
            self._steps, self._second = Steps(patcher.residency, current) if current else None, second
            try:
                return executor(noise, *args, **kwargs)
            finally:
                self._steps, self._second = outer

    def step(self, executor: Any, model: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
        own: Any = self._model()
        steps = self._steps
        if steps is None or model is not own:
            return executor(model, conds, *args, **kwargs)
        if self._second and (results := self._second.step(executor, conds, *args, **kwargs)):
            return results
        return steps.take(own.diffusion_model, lambda: executor(model, steps.placed(conds), *args, **kwargs))

    def memory_required(self, *args: Any, **kwargs: Any) -> Any:
        """Answers ComfyUI, which asks before the run to make room, and at each step to choose the batch."""
        residency: Any = self._residency()
        model: Any = self._model()
        current = residency and residency.announced
        if current and not residency.running and current.working.estimate is Estimate.TRACED:
            return residency.bytes_to_clear(residency.device)
        if current and residency.running:
            if current.working.way is not Way.WHOLE:
                return MORE_THAN_ANY_DEVICE
            if self._is_plain and current.working.estimate is Estimate.TRACED:
                return 0
        return type(model).memory_required(model, *args, **kwargs)

    def _describe(self, guider: Any, shapes: Any) -> AnnouncedPass:
        patcher, options = guider.model_patcher, guider.model_options
        conds = dict(guider.conds)
        is_cfg = type(guider).predict_noise is comfy.samplers.CFGGuider.predict_noise
        if is_cfg and math.isclose(guider.cfg, 1.0) and not options.get("disable_cfg1_optimization"):
            conds.pop("negative", None)
        work = Sampling.of(shapes, [cond for each in conds.values() for cond in each], _is_altered(patcher))
        companions = companions_of(guider)
        twins = [each.twin(SESSION.caches) for each in companions]
        work = work.accompanied(twins, control_twins(guider), sketches_of(options, twin_of) if twins else ())
        self._is_plain = work.is_plain
        transformer_options = options.get("transformer_options", {})
        work = replace(
            work,
            has_built_dtype=compute_dtype_of(patcher) == self._built_dtype,
            slicing=SLICING.get(),
            window=Window.of(options),
            has_foreign_attention=has_foreign_attention(transformer_options)
            or prefers_sparse_attention(patcher.object_patches.values()),
            prefix_store=compat.prefix_store(transformer_options),
        )
        twin = Twin(self._recipe, SESSION.caches)
        footprint = describe_pass(twin, patcher.load_device, work)
        if cache := work.prefix_cache(twin):  # or the model would choose by what happens to be free
            compat.set_prefix_store(transformer_options, cache.store)
        has_clones = patcher.get_additional_models_with_key("multigpu")  # which have the other cards
        return AnnouncedPass(
            footprint,
            stock_companions_of(guider),
            companions,
            other_cards=None if has_clones else patcher.residency.other_cards,
            is_plain=work.is_plain and not companions,
        )


def _is_altered(patcher: Any) -> bool:
    options = patcher.model_options
    return bool(
        options.keys() & {"model_function_wrapper", "context_handler", "sampler_calc_cond_batch_function"}
        or any(options.get("transformer_options", {}).values())
        or any(key != _WRAPPER_KEY for keyed in patcher.wrappers.values() for key in keyed)
        or patcher.object_patches.keys() - _HARMLESS_OBJECT_PATCHES
        or patcher.injections
    )

"""The Loader's outputs: stock's classes, with each pass announced to the planner before it starts."""

import logging
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.sampler_helpers
import comfy.samplers
import comfy.sd
from comfy.patcher_extension import WrappersMP

from ..planning.footprints import Estimate, Way
from .activation import Pass, announcing, pass_of
from .passes.demand import Demand
from .passes.sampling import Sampling, sampling
from .passes.text import encoding
from .passes.vae import Tile, VaeFootprint, VaePass
from .patcher import StagedPatcher, residency_of
from .recipes import Recipe

log = logging.getLogger(__name__)

_WRAPPER_KEY = "stagehand"
_MORE_THAN_ANY_DEVICE = 1e20
_HARMLESS_OBJECT_PATCHES = {"model_sampling", "manual_cast_dtype", "latent_format"}


@contextmanager
def _announced(patcher: StagedPatcher, describe: Callable[[], Pass]) -> Iterator[Pass | None]:
    """A fault in describing a pass must not stop it: ComfyUI's own estimate then serves."""
    if outer := pass_of(patcher.residency):
        yield outer
        return
    try:
        announced = describe()
        next(iter(announced.demand.ways))
    except management.InterruptProcessingException:
        raise
    except Exception:
        log.warning("Stagehand: could not size a pass of %s.", patcher.residency.title, exc_info=True)
        announced = None
    with announcing(patcher.residency, announced) if announced else nullcontext():
        yield announced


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
        with _announced(guider.model_patcher, lambda: self._describe(guider, shapes)):
            return executor(noise, *args, **kwargs)

    def memory_required(self, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI asks this to make room before the run, and at each step to choose the batch."""
        residency: Any = self._residency()
        model: Any = self._model()
        current = residency and pass_of(residency)
        if current and not residency.running and current.working.estimate is Estimate.TRACED:
            return current.bytes_on(residency.device)
        if current and residency.running:
            if current.working.way is Way.SPLIT:
                return _MORE_THAN_ANY_DEVICE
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
        guests = comfy.sampler_helpers.get_additional_models(guider.conds, patcher.model_dtype())[0]
        return Pass(demand, [each for each in guests if not isinstance(each, StagedPatcher)])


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

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.patcher.running():
            return super().generate(*args, **kwargs)

    @contextmanager
    def _encoding(self, tokens: Any) -> Iterator[None]:
        patcher = self.patcher
        with (
            _announced(patcher, lambda: Pass(encoding(self.recipe, patcher.load_device, tokens))),
            patcher.running(),
        ):
            yield


def stage_vae(vae: Any, patcher: StagedPatcher, recipe: Recipe) -> Any:
    vae.__class__, vae.patcher, vae.recipe = StagedVAE, patcher, recipe
    for name in ("memory_used_decode", "memory_used_encode"):
        setattr(vae, name, partial(_memory_used, weakref.ref(patcher.residency), getattr(vae, name)))
    return vae


def _memory_used(residency_ref: weakref.ref[Any], formula: Callable[..., Any], shape: Any, dtype: Any) -> Any:
    """ComfyUI divides free memory by this to choose how many items to pass at once."""
    residency: Any = residency_ref()
    current = residency and pass_of(residency)
    if current and current.working.way is Way.SPLIT:
        return max(current.bytes_on(residency.device), management.get_free_memory(residency.device) * 0.51)
    if current and current.working.estimate is Estimate.TRACED:
        items = shape[0] if current.working.way is Way.WHOLE else 1
        return max(1, current.working.peak.tensor_bytes // items)
    return formula(shape, dtype)


class StagedVAE(comfy.sd.VAE):
    recipe: Recipe
    may_tile = True

    if hasattr(comfy.sd.VAE, "clone"):  # after 0.33

        def clone(self, *args: Any, **kwargs: Any) -> Any:
            clone = super().clone(*args, **kwargs)
            clone.__class__, clone.recipe = StagedVAE, self.recipe
            return clone

    def decode(self, samples_in: Any, *args: Any, **kwargs: Any) -> Any:
        with self._passing(True, samples_in) as tile:
            if tile:
                return super().decode_tiled(samples_in, *_tile_arguments(tile))
            return super().decode(samples_in, *args, **kwargs)

    def encode(self, pixel_samples: Any, *args: Any, **kwargs: Any) -> Any:
        with self._passing(False, pixel_samples) as tile:
            if tile:
                return super().encode_tiled(pixel_samples, *_tile_arguments(tile))
            return super().encode(pixel_samples, *args, **kwargs)

    def decode_tiled(self, samples: Any, tile_x: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._passing(True, samples, Tile(tile_x or 64, kwargs.get("tile_t"))):
            return super().decode_tiled(samples, tile_x, *args, **kwargs)

    def encode_tiled(self, pixel_samples: Any, tile_x: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._passing(False, pixel_samples, Tile(tile_x or 512, kwargs.get("tile_t"))):
            return super().encode_tiled(pixel_samples, tile_x, *args, **kwargs)

    @contextmanager
    def _passing(self, decoding: bool, x: Any, tile: Tile | None = None) -> Iterator[Any]:
        """Gives the tile that the plan chose, if it chose one."""

        def describe() -> Pass:
            work = VaePass(decoding, tuple(x.shape), tile, self.may_tile)
            demand: Demand = VaeFootprint(self.recipe, self.device, work).demand()
            return Pass(demand)

        with _announced(self.patcher, describe) as current, self.patcher.running():
            if current:
                management.load_models_gpu([self.patcher], memory_required=current.bytes_on(self.device))
            yield current and current.working.piece


def _tile_arguments(tile: Tile) -> tuple[int, int, int, int | None, int | None]:
    return tile.side, tile.side, tile.side // 8, tile.frames, tile.frames and max(1, tile.frames // 8)

"""The Loader's VAE. It takes the way that the plan chose, and the next one down if memory runs out anyway."""

import copy
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch

from ...devices.machine import CPU
from ...errors import StagehandError
from ...planning.footprints import Estimate, Way
from ...runtime.python_stack import with_stack_room
from .. import compat
from ..build.recipes import Built, Recipe
from ..build.twins import Twin
from ..estimate.passes import PassFootprint, Ways, by_formula, describe_pass
from ..estimate.vae_calls import is_as_built
from ..estimate.vae_ways import StockTile, VaePass
from ..memory import survey, unload_others
from ..session.activation import announced
from ..session.managed import AnnouncedPass
from ..session.refusals import despite_refusals, wants_smaller_way
from ..session.state import SESSION
from .patcher import StagedPatcher
from .vae_pieces import PieceByPiece

log = logging.getLogger(__name__)

_AFTER_FAILURE = 0.7  # the most that the next way may need, of what the failed one did


def wrap_vae(built: Built, patcher: StagedPatcher, recipe: Recipe) -> Any:
    vae = built.stock
    vae.__class__, vae.patcher, vae.recipe = StagedVAE, patcher, recipe
    for name in ("memory_used_decode", "memory_used_encode"):
        setattr(vae, name, partial(_memory_used, weakref.ref(patcher.residency), getattr(vae, name)))
    return vae


def _memory_used(residency_ref: weakref.ref[Any], formula: Callable[..., Any], shape: Any, dtype: Any) -> Any:
    """ComfyUI divides free memory by this to choose how many items to pass at once."""
    residency: Any = residency_ref()
    current = residency and residency.announced
    if current and current.working.way is Way.SPLIT:
        return max(current.bytes_on(residency.device), management.get_free_memory(residency.device) * 0.51)
    if current and current.working.estimate is Estimate.TRACED:
        items = shape[0] if current.working.way is Way.WHOLE else 1
        return max(1, current.working.peak.tensor_bytes // items)
    return formula(shape, dtype)


def _note_out_of_memory(turning_to: Way) -> None:
    if SESSION.run and SESSION.run.stage:
        SESSION.run.stage.report.ran_out(turning_to)


def with_fallback_hook(vae: Any, before: Callable[[], None]) -> Any:
    """A copy that calls `before` when ComfyUI, having run out of memory, turns to its own tiles."""

    def fall_back(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before()
        return method(*args, **kwargs)

    hooked = copy.copy(vae)
    for name in dir(vae):
        if "code_tiled_" in name:
            setattr(hooked, name, partial(fall_back, getattr(vae, name)))
    return hooked


class StagedVAE(comfy.sd.VAE):
    recipe: Recipe
    patcher: Any
    may_cut = True

    @property
    def device(self) -> torch.device:
        device: torch.device = self.patcher.load_device
        return device

    @device.setter
    def device(self, device: torch.device) -> None:
        if device != self.device:  # other copies of the VAE share the patcher
            self.patcher = self.patcher.clone()
            self.patcher.load_device = torch.device(device)

    if compat.VAE_HAS_CLONE:

        def clone(self, *args: Any, **kwargs: Any) -> Any:
            clone = super().clone(*args, **kwargs)
            clone.__class__, clone.recipe = StagedVAE, self.recipe
            return clone

    if compat.VAE_HAS_PREPARE_DECODE:

        def prepare_decode(self, sample_shape: Any, memory_required: Any = None, **kwargs: Any) -> Any:
            """A node is about to call the model itself, so only its word or the formula gives a size."""
            if memory_required is None:
                memory_required = self.memory_used_decode(sample_shape, self.vae_dtype)
            residency, working = self.patcher.residency, by_formula(memory_required, Way.WHOLE, 0, 0)
            footprint = PassFootprint("decode", f"Decoding with {residency.title}", [working])
            with announced(residency, self.device, lambda: AnnouncedPass(footprint, is_plain=False)):
                residency.evict_others(self.device)
                management.load_models_gpu([self.patcher], residency.bytes_to_clear(self.device))
                with self.patcher.loaded():
                    return super().prepare_decode(sample_shape, memory_required, **kwargs)

    def decode(self, samples_in: Any, *args: Any, **kwargs: Any) -> Any:
        def stock(vae: Any) -> Any:
            return comfy.sd.VAE.decode(vae, samples_in, *args, **kwargs)

        return self._pass(True, samples_in, stock, is_plain=not any((*args, *kwargs.values())))

    def encode(self, pixel_samples: Any, *args: Any, **kwargs: Any) -> Any:
        def stock(vae: Any) -> Any:
            return comfy.sd.VAE.encode(vae, pixel_samples, *args, **kwargs)

        return self._pass(False, pixel_samples, stock, is_plain=not any((*args, *kwargs.values())))

    def decode_tiled(self, samples: Any, tile_x: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._announced(
            VaePass(True, tuple(samples.shape), StockTile(tile_x or 64, kwargs.get("tile_t")))
        ):
            return super().decode_tiled(samples, tile_x, *args, **kwargs)

    def encode_tiled(self, pixel_samples: Any, tile_x: Any = None, *args: Any, **kwargs: Any) -> Any:
        tile = StockTile(tile_x or 512, kwargs.get("tile_t"))
        with self._announced(VaePass(False, tuple(pixel_samples.shape), tile)):
            return super().encode_tiled(pixel_samples, tile_x, *args, **kwargs)

    @contextmanager
    def _announced(self, work: VaePass) -> Iterator[AnnouncedPass | None]:
        twin = Twin(self.recipe, SESSION.caches)

        def is_unchanged() -> bool:
            return not self.patcher.object_patches and is_as_built(self.first_stage_model, twin.built.module)

        def describe() -> AnnouncedPass:
            return AnnouncedPass(describe_pass(twin, self.device, replace(work, is_as_built=is_unchanged)))

        with announced(self.patcher.residency, self.device, describe) as current, self.patcher.running():
            self.patcher.residency.evict_others(self.device)
            yield current

    @with_stack_room
    def _pass(self, decoding: bool, x: Any, stock: Callable[[Any], Any], is_plain: bool) -> Any:
        """Options for the model make a pass not plain, and it is then left to ComfyUI's code."""
        with self._announced(
            VaePass(decoding, tuple(x.shape), may_cut=self.may_cut, is_own=is_plain)
        ) as current:
            if current is None:
                return stock(self)
            while True:
                try:
                    attempt = partial(self._attempt, decoding, x, stock, current)
                    return despite_refusals([self.patcher.residency], attempt)
                except Exception as error:
                    if not wants_smaller_way(error, self.device):
                        raise
                # Out here, the error no longer holds the failed pass's tensors.
                self._step_down(current)

    def _attempt(self, decoding: bool, x: Any, stock: Callable[[Any], Any], current: AnnouncedPass) -> Any:
        required_bytes = self.patcher.residency.bytes_to_clear(self.device)
        management.load_models_gpu([self.patcher], memory_required=required_bytes)
        if piece := current.working.piece:
            return PieceByPiece(self, decoding, piece).make(x, together=current.working.way is Way.WHOLE)

        def before_stocks_tiles() -> None:
            if not current.footprint.has_last_resort:
                raise torch.cuda.OutOfMemoryError
            _note_out_of_memory(Way.TILED)
            current.is_plain = False

        with self.patcher.loaded():
            return stock(with_fallback_hook(self, before_stocks_tiles))

    def _step_down(self, current: AnnouncedPass) -> None:
        residency, device, failed = self.patcher.residency, self.device, current.working
        title, name = current.footprint.title, survey().name_of(device)
        _note_out_of_memory(Way.WHOLE)
        current.is_plain = False
        residency.unbind()
        SESSION.ledger.backend.return_memory()
        freed_own = SESSION.ledger.evict(device, 1 << 60, keep=residency)
        if (device != CPU and unload_others(self.patcher, device)) or freed_own:
            message = "Stagehand: %s ran out of memory on %s. Trying again with every other model gone."
            log.warning(message, title, name)
            return
        ways, most = current.footprint.ways, failed.peak.padded_bytes * _AFTER_FAILURE
        smaller = Ways(lambda: (each for each in ways if each.peak.padded_bytes < most))
        if next(iter(smaller), None) is None:
            cause = f"{title} ran out of memory on {name}{'' if self.may_cut else ', and tiling is never'}."
            raise StagehandError(f"{cause} {current.footprint.advice}, or free memory there.", "vram")
        log.warning("Stagehand: %s ran out of memory on %s. Going on in smaller pieces.", title, name)
        current.footprint, current.chosen = replace(current.footprint, ways=smaller), None

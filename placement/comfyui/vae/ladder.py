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
from .. import compat
from ..activation import Pass, announced, evict_own_models, pass_of
from ..memory import LEDGER, unload_others
from ..passes.demand import Ways
from ..patcher import StagedPatcher
from ..recipes import Recipe
from ..runs import RUNS
from ..twins import twin_of
from .model import is_as_built
from .pieces import PieceByPiece
from .ways import StockTile, VaeFootprint, VaePass

log = logging.getLogger(__name__)

_AFTER_FAILURE = 0.7  # the most that the next way may need, of what the failed one did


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


def watching_fallback(vae: Any, before: Callable[[], None]) -> Any:
    """A copy that calls `before` when ComfyUI, having run out of memory, turns to its own tiles."""

    def fall_back(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before()
        return method(*args, **kwargs)

    watched = copy.copy(vae)
    for name in dir(vae):
        if "code_tiled_" in name:
            setattr(watched, name, partial(fall_back, getattr(vae, name)))
    return watched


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

    if hasattr(comfy.sd.VAE, "clone"):  # after 0.33

        def clone(self, *args: Any, **kwargs: Any) -> Any:
            clone = super().clone(*args, **kwargs)
            clone.__class__, clone.recipe = StagedVAE, self.recipe
            return clone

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
    def _announced(self, work: VaePass) -> Iterator[Pass | None]:
        def is_unchanged() -> bool:
            twin = twin_of(self.recipe)
            if twin is None or self.patcher.object_patches:
                return False
            return is_as_built(self.first_stage_model, twin.model)

        def describe() -> Pass:
            footprint = VaeFootprint(self.recipe, self.device, replace(work, is_as_built=is_unchanged))
            return Pass(footprint.demand(), has_last_resort=work.may_cut and not footprint.can_cut)

        with announced(self.patcher.residency, self.device, describe) as current, self.patcher.running():
            if current:
                evict_own_models(self.patcher.residency, self.device, current)
            yield current

    def _pass(self, decoding: bool, x: Any, stock: Callable[[Any], Any], is_plain: bool) -> Any:
        """Options for the model make a pass not plain, and it is then left to ComfyUI's code."""
        with self._announced(
            VaePass(decoding, tuple(x.shape), may_cut=self.may_cut, is_own=is_plain)
        ) as current:
            if current is None:
                return stock(self)
            while True:
                try:
                    return self._attempt(decoding, x, stock, current)
                except Exception as error:
                    if not compat.is_out_of_memory(error):
                        raise
                # Out here, the error no longer holds the failed pass's tensors.
                self._step_down(current)

    def _attempt(self, decoding: bool, x: Any, stock: Callable[[Any], Any], current: Pass) -> Any:
        management.load_models_gpu([self.patcher], memory_required=current.asked_bytes(self.device))
        if piece := current.working.piece:
            return PieceByPiece(self, decoding, piece).make(x, together=current.working.way is Way.WHOLE)

        def before_stocks_tiles() -> None:
            if not current.has_last_resort:
                raise MemoryError
            RUNS.current().ran_out(Way.TILED)

        with self.patcher.loaded():
            return stock(watching_fallback(self, before_stocks_tiles))

    def _step_down(self, current: Pass) -> None:
        residency, device, failed = self.patcher.residency, self.device, current.working
        title, name = current.demand.title, RUNS.current().machine.name_of(device)
        RUNS.current().ran_out()
        residency.unbind()
        LEDGER.surroundings.return_memory()
        freed_own = LEDGER.evict(device, 1 << 60, keep=residency)
        if (device != CPU and unload_others(self.patcher, device)) or freed_own:
            log.warning(
                "Stagehand: %s ran out of memory on %s. Trying again with every other model gone.",
                title,
                name,
            )
            return
        ways, most = current.demand.ways, failed.peak.padded_bytes * _AFTER_FAILURE
        smaller = Ways(lambda: (each for each in ways if each.peak.padded_bytes < most))
        if next(iter(smaller), None) is None:
            raise StagehandError(
                f"{title} ran out of memory on {name}{'' if self.may_cut else ', and tiling is never'}. "
                f"{current.demand.advice}, or free memory there.",
                "vram",
            )
        log.warning("Stagehand: %s ran out of memory on %s. Going on in smaller pieces.", title, name)
        current.demand, current.chosen = replace(current.demand, ways=smaller), None

"""Decoding a latent, or encoding pictures or sound."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention

from ...devices.machine import CPU
from ...planning.footprints import Way, Working
from ...tracing.outline import Blank
from ...tracing.tracer import Trace, Tracer
from ...tracing.weightless import Weightless, apart
from ..recipes import Recipe
from ..twins import trace, twin_of
from .demand import ABSURD_BYTES, Demand, Ways, by_formula, float_bytes, picture_text, traced

_SURE_ON_GPU = 0.9
_TILED_COPIES = 4  # of the result, while ComfyUI blends its tiles


@dataclass(frozen=True)
class Tile:
    """In the units of the pass's input."""

    side: int
    frames: int | None = None


@dataclass(frozen=True)
class VaePass:
    decoding: bool
    shape: tuple[int, ...]  # as `VAE.decode` or `VAE.encode` gets it
    tile: Tile | None = None  # if the workflow asks for tiles
    may_tile: bool = True


def stock_tile(vae: Any, decoding: bool, side: int = 512, frames: int = 64) -> Tile:
    """From pixels and frames. The defaults are those of ComfyUI's tiled nodes."""
    if not decoding:
        return Tile(side, frames)
    per_latent_frame = vae.temporal_compression_decode()
    return Tile(
        side // vae.spacial_compression_decode(), per_latent_frame and max(2, frames // per_latent_frame)
    )


class VaeFootprint:
    def __init__(self, recipe: Recipe, device: torch.device, work: VaePass) -> None:
        twin = twin_of(recipe)
        assert twin is not None
        self._recipe, self._device, self._work, self._vae = recipe, device, work, twin.stock
        with apart(), Weightless(100).on() as mode:
            self._shape = tuple(_as_the_model_takes_it(self._vae, work, mode).shape)
        self._expected = self._shape_by_ratios()

    @property
    def result_shape(self) -> tuple[int, ...] | None:
        """With channels second, as the model gives it."""
        found = None if self._work.tile and self._expected else self._trace(self._shape)
        return found.result.shape if found and isinstance(found.result, Blank) else self._expected

    def demand(self) -> Demand:
        work, vae = self._work, self._vae
        pictured = self.result_shape if work.decoding else self._shape
        size = "sound"
        if pictured and len(pictured) > 3:
            size = picture_text(pictured[0] * math.prod(pictured[2:-2]), *pictured[-2:])
        if work.tile:
            ways = [partial(self._working, Way.TILED, work.tile)]
        else:
            ways = [partial(self._working, way) for way in (Way.WHOLE, Way.SPLIT)]
            if work.may_tile and len(self._shape) > 3 and vae.extra_1d_channel is None:
                tiles = (stock_tile(vae, work.decoding, side) for side in (512, 256))
                ways += [partial(self._working, Way.TILED, tile) for tile in tiles]
        return Demand(
            "decode" if work.decoding else "vae_encode",
            f"{'Decoding' if work.decoding else 'Encoding'} {size}",
            Ways(*ways),
            "Choose a smaller size or another device"
            if work.may_tile
            else "Set tiling to auto, or choose another device",
        )

    def _working(self, way: Way, tile: Tile | None = None) -> Working | None:
        work, vae = self._work, self._vae
        shape = self._shape if way is Way.WHOLE else (1, *self._shape[1:])
        if tile and len(shape) > 3:
            frames = [min(size, tile.frames or size) for size in shape[2:-2]]
            shape = (*shape[:2], *frames, *(min(size, tile.side) for size in shape[-2:]))
        if way is not Way.WHOLE and shape == self._shape and not work.tile:
            return None
        result = float_bytes(self.result_shape or (0,))
        if not work.decoding:
            host = result + 2 * float_bytes(shape)
        elif way is Way.TILED:
            host = _TILED_COPIES * result
        else:
            probe = torch.zeros(1)
            copies = 2 if vae.process_output(probe) is probe else 3
            host = copies * result if way is Way.WHOLE else result + copies * result // self._shape[0]
        if (found := self._trace(shape)) is None:
            formula = vae.memory_used_decode if work.decoding else vae.memory_used_encode
            working = by_formula(formula(shape, vae.vae_dtype) * shape[0], way, result, host)
        else:
            # After running out of memory on a GPU, ComfyUI tries tiles of its own.
            sure = 1 if self._device == CPU else 0 if work.may_tile and not work.tile else _SURE_ON_GPU
            working = traced(found, way, sure, result, host)
        return replace(working, piece=tile)

    def _trace(self, shape: tuple[int, ...]) -> Trace | None:
        if float_bytes(self._expected or shape) > ABSURD_BYTES:
            return None
        decoding = self._work.decoding
        return trace(self._recipe, self._device, (decoding, shape), partial(_one_pass, decoding, shape))

    def _shape_by_ratios(self) -> tuple[int, ...] | None:
        vae, (batch, _, *sizes) = self._vae, self._shape
        if vae.extra_1d_channel is not None:
            return None
        ratios = vae.upscale_ratio if self._work.decoding else vae.downscale_ratio
        ratios = ratios if isinstance(ratios, tuple | list) else [ratios] * len(sizes)
        scaled = (
            ratio(size) if callable(ratio) else size * ratio if self._work.decoding else size / ratio
            for ratio, size in zip(ratios, sizes, strict=False)
        )
        return (batch, vae.output_channels if self._work.decoding else vae.latent_channels, *map(int, scaled))


def _as_the_model_takes_it(vae: Any, work: VaePass, mode: Weightless) -> torch.Tensor:
    """The reshaping that `VAE.decode` and `VAE.encode` begin with."""
    x = mode.uncounted(work.shape, torch.float32)
    if work.decoding:
        return x[:, :, 0] if vae.latent_dim == 2 and x.ndim == 5 else x
    x = vae.vae_encode_crop_pixels(x).movedim(-1, 1)
    if vae.latent_dim == 3 and x.ndim < 5:
        return x.unsqueeze(2) if vae.not_video else x.movedim(1, 0).unsqueeze(0)
    return x


def _one_pass(decoding: bool, shape: tuple[int, ...], vae: Any, tracer: Tracer) -> Any:
    model = vae.first_stage_model
    x = torch.zeros(shape, dtype=vae.vae_dtype)
    if not decoding and len(shape) > 3:
        x = torch.zeros((shape[0], *shape[2:], shape[1]), dtype=vae.vae_dtype).movedim(-1, 1)
    chunked = getattr(model, "comfy_has_chunked_io", False)
    with _tracing_attention(model, tracer):
        if not decoding:
            return model.encode(x, device=CPU) if chunked else model.encode(x)
        if not chunked:
            return model.decode(x)
        frames = tracer.mode.uncounted(model.decode_output_shape(shape), torch.float32)  # in RAM
        model.decode(x, output_buffer=frames)
        return frames


@contextmanager
def _tracing_attention(model: torch.nn.Module, tracer: Tracer) -> Iterator[None]:
    """A VAE's attention blocks each hold the function that ComfyUI chose for its main device."""
    blocks: dict[Any, Any] = {
        module: live for module in model.modules() if (live := vars(module).get("optimized_attention"))
    }
    try:
        for module, live in blocks.items():
            module.optimized_attention = partial(tracer.attention, live, pytorch_attention)
        yield
    finally:
        for module, live in blocks.items():
            module.optimized_attention = live

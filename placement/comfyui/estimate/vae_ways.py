"""The ways to decode a latent or encode pictures or sound, best first, with the memory that each takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

import torch
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention

from ...bands import sizing, tiles
from ...bands.player import Bands
from ...bands.schedule import Schedule, schedule
from ...bands.tape import record
from ...caches import CacheId
from ...devices.machine import CPU
from ...errors import StagehandError
from ...measures import Call, Peak
from ...planning.footprints import Estimate, Way, WorkingMemory
from ...planning.visits import MAX_OPEN_VISITS
from ...planning.wording import picture_text
from ...tracing.kernels import Kernels
from ...tracing.outline import Blank
from ...tracing.tracer import Trace
from ...tracing.weightless import Weightless, apart
from .. import compat
from ..build.recipes import Built
from ..build.twins import Twin
from . import vae_calls
from .passes import ABSURD_BYTES, PassFootprint, Ways, by_formula, float_bytes, idle_layers, repeated, traced
from .traces import kernels_of, study, trace

_WHEN_UNCUT = "Set tiling to auto, choose another device"
_STOCK_TILED_COPIES = 4  # of the result, while ComfyUI blends its tiles
_FRAME_COPIES = 3  # of one frame, on its way to the output
_STRIP_COPIES = 4  # upsampled, padded, convolved, and the kernel's workspace
_BAND_COUNTS = sorted(factor << shift for factor in (2, 3) for shift in range(12))
_LEAST_ROWS = 16  # below this the halos cost more than the bands save
_LEAST_ROWS_IN_RAM = 8
_SHORT = 3  # latent frames, by which a causal model's caches are full
_PROBE = 5  # latent frames, from which a long video's memory is worked out
_LATENT_COPIES = 4  # that such a model keeps of all frames: means and variances, and those joined


@dataclass(frozen=True)
class StockTile:
    """A tile of ComfyUI's, in the units of the pass's input."""

    side: int
    frames: int | None = None


@dataclass(frozen=True)
class VaePass:
    decoding: bool
    shape: tuple[int, ...]  # as `VAE.decode` or `VAE.encode` gets it
    tile: StockTile | None = None  # if the workflow asks for ComfyUI's tiles
    may_cut: bool = True  # False for `tiling=never`
    is_own: bool = True  # from a Stagehand Loader
    is_as_built: Callable[[], bool] = lambda: True  # asked only when bands are wanted, since it is slow
    will_run: bool = True  # or its ways are only for a plan, and need not be ones that can be followed


@dataclass(frozen=True)
class Piece:
    """How the pack makes a pass itself. With neither bands nor a grid, the model runs whole."""

    result_shape: tuple[int, ...]
    schedule: Schedule | None = None
    bands: Bands | None = None
    grid: tiles.Grid | None = None


@dataclass(frozen=True)
class _Banding:
    schedule: Schedule
    needs: dict[tuple[int, Kernels, float], sizing.BandMemory] = field(default_factory=dict)

    def need(self, rows: int, kernels: Kernels, stretch: float) -> sizing.BandMemory:
        if (key := (rows, kernels, stretch)) not in self.needs:
            self.needs[key] = sizing.need(self.schedule, *key)
        return self.needs[key]

    def calls(self, rows: int) -> list[Call]:
        """The order of the layers: for two bands of a long phase, and for all of a short one."""
        calls: list[Call] = []
        for phase, of_band in zip(self.schedule.phases, self._calls_of_bands, strict=True):
            count = phase.band_count(rows)
            calls += of_band * (count if len(set(of_band)) <= MAX_OPEN_VISITS else min(count, 2))
        return calls

    @cached_property
    def _calls_of_bands(self) -> list[list[Call]]:
        return [
            [Call(name) for step in phase.steps for name in vae_calls.layers_called(step)]
            for phase in self.schedule.phases
        ]


_BANDINGS = CacheId[_Banding | None](6, is_large=True)  # a long video's has 20,000 steps


def describe_vae_pass(twin: Twin, device: torch.device, work: VaePass) -> PassFootprint:
    return _VaeEstimator(twin, device, work).footprint()


class _VaeEstimator:
    def __init__(self, twin: Twin, device: torch.device, work: VaePass) -> None:
        self._twin, self._device, self._work, self._vae = twin, device, work, twin.built.stock
        with apart(), Weightless(100).on() as mode:
            x = mode.uncounted(work.shape, torch.float32)
            self._shape = tuple(vae_calls.as_the_model_takes_it(self._vae, work.decoding, x).shape)
        self._item = (1, *self._shape[1:])
        if work.decoding:
            self._refuse_a_foreign_latent()
        # Sound and VAEs that tile by themselves are left to ComfyUI's own fallback.
        vae = self._vae
        tiles_itself = getattr(vae, "handles_tiling", False)
        self._is_plain = len(self._shape) > 3 and vae.extra_1d_channel is None and not tiles_itself
        self._expected = vae_calls.shape_by_ratios(vae, work.decoding, self._shape)

    def _probe(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape to study for this one: its first frames, where the later ones repeat their work."""
        work = self._work
        if work.will_run or len(shape) < 5 or not vae_calls.works_frame_by_frame(self._twin.built.module):
            return shape
        frames = _PROBE if work.decoding else len(vae_calls.pixel_span(self._vae, -3, range(_PROBE)))
        return (*shape[:2], min(frames, shape[2]), *shape[3:])

    @cached_property
    def result_shape(self) -> tuple[int, ...] | None:
        """The result's shape with channels second, as the model gives it."""
        is_whole = not self._work.tile and self._probe(self._shape) == self._shape
        found = self._trace(self._shape) if is_whole or not self._expected else None
        return found.result.shape if found and isinstance(found.result, Blank) else self._expected

    @property
    def can_cut(self) -> bool:
        return self._is_plain and self._work.is_own and self._work.may_cut and not self._work.tile

    def footprint(self) -> PassFootprint:
        work = self._work
        pictured = self.result_shape if work.decoding else self._shape
        size = "sound"
        if pictured and len(pictured) > 3:
            size = picture_text(pictured[0] * math.prod(pictured[2:-2]), *pictured[-2:])
        return PassFootprint(
            "decode" if work.decoding else "vae_encode",
            f"{'Decoding' if work.decoding else 'Encoding'} {size}",
            Ways(self._ways),
            "Choose a smaller size or another device" if work.may_cut else _WHEN_UNCUT,
            self.result_shape,
            has_last_resort=work.may_cut and not self.can_cut,
            idle_layers=idle_layers(self._twin, next(self._ways())),
        )

    def _ways(self) -> Iterator[WorkingMemory]:
        if tile := self._work.tile:
            frames = [min(size, tile.frames or size) for size in self._shape[2:-2]]
            sides = [min(size, tile.side) for size in self._shape[-2:]]
            shape = (*self._item[:2], *frames, *sides) if len(self._shape) > 3 else self._item
            yield repeated(
                self._in_one_call(Way.TILED, shape), math.prod(self._shape) / max(1, math.prod(shape))
            )
            return
        one = self._in_one_call(Way.WHOLE, self._shape)
        yield self._with_own_strips(one, self._shape)
        if self._item != self._shape:
            one = repeated(self._in_one_call(Way.SPLIT, self._item), self._shape[0])
            yield self._with_own_strips(one, self._item)
        if self.can_cut and (result := self.result_shape) and float_bytes(result) < ABSURD_BYTES:
            for way in chain(self._in_bands(result), self._in_tiles(result, one)):
                yield replace(way, operations=one.operations, passes=self._shape[0])

    def _in_one_call(self, way: Way, shape: tuple[int, ...]) -> WorkingMemory:
        work, vae = self._work, self._vae
        result = float_bytes(self.result_shape or (0,))
        if (found := self._trace(shape)) is None:
            working = by_formula(self._formula(shape), way, result, 0)
        else:
            # After running out of memory on a GPU, ComfyUI tries tiles of its own.
            is_sure = self._device == CPU or not work.may_cut or bool(work.tile)
            working = traced(found, way, found.held_bytes * is_sure, result, 0)

        is_chunked = compat.has_chunked_io(vae.first_stage_model)
        is_video = work.decoding and len(shape) == 5 and self._is_plain and not is_chunked
        if is_video and work.is_own and found and self.result_shape and not work.tile:
            return self._filling(working, Piece(self.result_shape))
        if not work.decoding:
            host = result + 2 * float_bytes(shape)
        elif way is Way.TILED:
            host = _STOCK_TILED_COPIES * result
        else:
            probe = torch.zeros(1)
            copies = 2 if vae.process_output(probe) is probe else 3
            host = copies * result if way is Way.WHOLE else result + copies * result // self._shape[0]
        return replace(working, host_bytes=host, filling_bytes=0 if way is Way.WHOLE else result)

    def _with_own_strips(self, working: WorkingMemory, shape: tuple[int, ...]) -> WorkingMemory:
        """A trace claims to be on the CPU, so it misses the strips in which a decoder runs on a card."""
        if not self._work.decoding or kernels_of(self._twin, self._device) is not Kernels.GPU:
            return working
        strip_bytes = compat.decoder_strip_bytes(self._vae, self._device)
        size_bytes = strip_bytes and int(self._formula(shape)) + _STRIP_COPIES * strip_bytes
        if not 0 < size_bytes < working.peak.padded_bytes:
            return working
        peak = Peak(size_bytes, size_bytes)
        layers = working.layers and dict.fromkeys(working.layers, peak)
        return replace(working, estimate=Estimate.FORMULA, peak=peak, layers=layers, least_bytes=0)

    def _in_bands(self, result: tuple[int, ...]) -> Iterator[WorkingMemory]:
        probe, on_cpu = self._probe(self._item), self._device == CPU
        if not self._work.is_as_built():
            return
        banding = study(self._twin, _BANDINGS, (self._work.decoding, probe), partial(self._record, probe))
        if banding is None:
            return
        stretch = 1 if probe == self._item else (self._item[2] - 1) / (probe[2] - 1)
        height = banding.schedule.height
        heights = list(dict.fromkeys(-(-height // count) for count in _BAND_COUNTS))
        choices = [Bands(rows) for rows in heights if rows >= _LEAST_ROWS]
        if choices and not on_cpu:
            # No larger than before, so that a larger budget never means smaller bands.
            lower = (rows for rows in heights if _LEAST_ROWS_IN_RAM <= rows <= choices[-1].rows)
            choices += [Bands(rows, in_ram=True) for rows in lower]
        pictured = result if self._work.decoding else self._shape
        for bands in choices:
            kernels = kernels_of(self._twin, self._device)
            need = banding.need(bands.rows, kernels, stretch)
            working = WorkingMemory(
                Estimate.TRACED,
                Way.BANDED,
                need.band if bands.in_ram or on_cpu else need.together,
                calls=banding.calls(bands.rows),
                piece_size=(math.prod(pictured[2:-2]), -(-bands.rows * pictured[-2] // height), pictured[-1]),
            )
            beyond_band = need.together.padded_bytes - need.band.padded_bytes
            waiting = beyond_band if on_cpu else need.waiting_bytes * bands.in_ram
            yield self._filling(working, Piece(result, banding.schedule, bands), waiting)

    def _in_tiles(self, result: tuple[int, ...], whole: WorkingMemory) -> Iterator[WorkingMemory]:
        """Memory is taken to follow a tile's area, and to be linear in its frames."""
        vae, decoding = self._vae, self._work.decoding
        latent, pixels = (self._item[2:], result[2:]) if decoding else (result[2:], self._item[2:])

        def in_pixels(sides: Sequence[int]) -> tuple[int, ...]:
            axes = enumerate(sides, -len(sides))
            return tuple(len(vae_calls.pixel_span(vae, axis, range(side))) for axis, side in axes)

        if in_pixels(latent) != pixels and (decoding or any(map(int.__gt__, in_pixels(latent), pixels))):
            return
        short_share = 1.0
        if len(latent) == 3 and latent[0] > _SHORT:
            short = (_SHORT, *latent[1:])
            shape = (*self._item[:2], *(short if decoding else in_pixels(short)))
            short_bytes = self._in_one_call(Way.SPLIT, shape).peak.padded_bytes
            short_share = min(1, short_bytes / max(1, whole.peak.padded_bytes))

        def share(sides: Sequence[int]) -> float:
            in_time = (sides[0] - _SHORT) / (latent[0] - _SHORT) if short_share < 1 else 1
            in_area = math.prod(sides[-2:]) / math.prod(latent[-2:])
            return in_area * (short_share + (1 - short_share) * in_time)

        for grid in tiles.grids(latent, share):
            sides = [axis.side for axis in grid]
            peak = whole.peak.times(share(sides))
            working = WorkingMemory(whole.estimate, Way.TILED, peak, piece_size=(1, *in_pixels(sides))[-3:])
            # The input of an encode is scaled in RAM first.
            scaled_bytes = 0 if decoding else 2 * float_bytes((self._item[1], *in_pixels(sides)))
            yield self._filling(working, Piece(result, grid=grid), scaled_bytes)

    def _filling(self, working: WorkingMemory, piece: Piece, waiting_bytes: int = 0) -> WorkingMemory:
        """For a way that writes into the result as it goes."""
        result = float_bytes(piece.result_shape)
        frame_bytes = float_bytes((piece.result_shape[1], *piece.result_shape[-2:]))
        host = result + _FRAME_COPIES * frame_bytes + waiting_bytes
        return replace(working, piece=piece, result_bytes=result, host_bytes=host, filling_bytes=host)

    def _record(self, shape: tuple[int, ...], built: Built) -> _Banding:
        one_pass = partial(vae_calls.run_for_tape, built.module, self._work.decoding)
        with vae_calls.attention_replaced(built.module, lambda live: pytorch_attention):
            return _Banding(schedule(record(built.module, shape, built.compute_dtype, one_pass)))

    def _formula(self, shape: tuple[int, ...]) -> float:
        vae = self._vae
        formula = vae.memory_used_decode if self._work.decoding else vae.memory_used_encode
        return float(formula(shape, vae.vae_dtype) * shape[0])

    def _trace(self, shape: tuple[int, ...]) -> Trace | None:
        if float_bytes(self._expected or shape) > ABSURD_BYTES:
            return None
        probe = self._probe(shape)
        found = self._trace_of_any_size(probe)
        if found is None or probe == shape:
            return found
        longer = found.plus(self._all_frames_bytes(shape) - self._all_frames_bytes(probe))
        return replace(longer, passes=shape[2] / probe[2])

    def _all_frames_bytes(self, shape: tuple[int, ...]) -> int:
        """What a model that works frame by frame holds of the whole video."""
        work, vae = self._work, self._vae
        given, made = math.prod(shape), math.prod(vae_calls.shape_by_ratios(vae, work.decoding, shape) or ())
        values = 2 * given + (0 if work.is_own else made) if work.decoding else given + _LATENT_COPIES * made
        return int(values * vae.vae_dtype.itemsize)

    def _trace_of_any_size(self, shape: tuple[int, ...]) -> Trace | None:
        key = self._work.decoding, self._work.is_own, shape
        return trace(self._twin, self._device, key, partial(vae_calls.traced_pass, *key))

    def _refuse_a_foreign_latent(self) -> None:
        """Some VAEs take other latents than they declare, so the model has the last word."""
        vae, (_, channels, *sizes) = self._vae, self._shape
        if (channels, len(sizes)) == (vae.latent_channels, vae.latent_dim):
            return
        given, own = (1, channels, *[4] * len(sizes)), (1, vae.latent_channels, *[4] * vae.latent_dim)
        if self._trace_of_any_size(given) is None and self._trace_of_any_size(own) is not None:
            kinds = {1: "sound", 2: "picture", 3: "video"}
            raise StagehandError(
                f"The latent is a {kinds.get(len(sizes), 'strange')} latent with {channels} channels, but "
                f"{self._twin.recipe.files[0].title} decodes {kinds[vae.latent_dim]} latents with "
                f"{vae.latent_channels}. Use the VAE that belongs to the diffusion model.",
                "wrong_vae",
            )

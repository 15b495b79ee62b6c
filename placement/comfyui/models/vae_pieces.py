"""Making a pass piece by piece, straight into its result."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch

from ...bands import tiles
from ...bands.player import Ends, Player
from ...bands.tape import Step
from ...devices import host
from ...devices.machine import CPU
from ...weights.placeholder import Placeholder
from .. import compat
from ..estimate import vae_calls
from ..estimate.vae_ways import Piece

_PROGRESS_STEPS = 100


class PieceByPiece:
    def __init__(self, vae: Any, decoding: bool, piece: Piece) -> None:
        self._vae, self._decoding, self._piece = vae, decoding, piece
        shape, dtype = piece.result_shape, compat.vae_output_dtype(vae)
        self._result = torch.empty(shape, dtype=dtype)
        if decoding and len(shape) == 5 and min(shape[0], shape[2]) > 1:
            # The node joins a batch of videos into one list of frames, which must not need a copy.
            self._result = self._result.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)

    def make(self, x: torch.Tensor, together: bool) -> torch.Tensor:
        """Takes and gives what `VAE.decode` or `VAE.encode` does."""
        vae, piece = self._vae, self._piece
        x = vae_calls.as_the_model_takes_it(vae, self._decoding, x)
        bar = comfy.utils.ProgressBar(_PROGRESS_STEPS)
        way = self._in_bands if piece.bands else self._in_tiles if piece.grid else self._whole

        def progress(index: int, share: float) -> None:
            bar.update_absolute(int(_PROGRESS_STEPS * (index + share) / len(x)))

        batches = [slice(None)] if together else [slice(index, index + 1) for index in range(len(x))]
        for index, items in enumerate(batches):
            way(x[items], self._result[items], partial(progress, index))
        result = self._result.to(vae.output_device)
        return result.movedim(1, -1) if self._decoding else compat.formatted_latent(vae, result)

    def _whole(self, x: torch.Tensor, result: torch.Tensor, progress: Callable[[float], None]) -> None:
        self._call(x, result, None)

    def _in_bands(self, x: torch.Tensor, result: torch.Tensor, progress: Callable[[float], None]) -> None:
        vae, schedule, bands = self._vae, self._piece.schedule, self._piece.bands
        assert schedule and bands
        starts = [0, *itertools.accumulate(value.shape[2] for value in schedule.tape.outputs)]

        def source(axis: int | None, rows: range) -> torch.Tensor:
            return self._input(x if axis is None else x.narrow(axis, rows.start, len(rows)))

        def weight(name: str) -> torch.Tensor:
            found = comfy.utils.get_attr(vae.first_stage_model, name)
            return found.read(vae.device) if isinstance(found, Placeholder) else found.to(vae.device)

        def emit(number: int, row: int, rows: torch.Tensor) -> None:
            self._write(rows, result.narrow(-2, row, rows.shape[-2]), starts[number], None)

        residency, calls = vae.patcher.residency, ExitStack()
        borrowers = {layer.name: layer for layer in residency.layers if layer.borrows}

        def begin_step(step: Step) -> None:
            calls.close()
            management.throw_exception_if_processing_interrupted()
            for name in filter(borrowers.__contains__, vae_calls.layers_called(step)):
                calls.enter_context(residency.called(borrowers[name]))

        with calls:
            Player(schedule, bands, vae.device, Ends(source, weight, emit, begin_step, progress)).play()

    def _in_tiles(self, x: torch.Tensor, result: torch.Tensor, progress: Callable[[float], None]) -> None:
        grid, axes = self._piece.grid or (), []
        for place, axis in enumerate(grid, -len(grid)):
            latents = axis.spans()
            pixels = [vae_calls.pixel_span(self._vae, place, span) for span in latents]
            given, made = (latents, pixels) if self._decoding else (pixels, latents)
            blends = tiles.blend_weights(made)
            axes.append(list(zip(map(_slice, given), map(_slice, made), blends, strict=True)))
        result.zero_()
        for number, tile in enumerate(itertools.product(*axes), 1):
            given_slices, made_slices, weights = zip(*tile, strict=True)
            self._call(x[(..., *given_slices)], result[(..., *made_slices)], weights)
            progress(number / math.prod(map(len, axes)))

    def _call(self, x: torch.Tensor, result: torch.Tensor, weights: Sequence[torch.Tensor] | None) -> None:
        start = 0

        def emit(frames: torch.Tensor) -> None:
            nonlocal start
            self._write(frames, result, start, weights)
            start += frames.shape[2]
            host.trim()

        vae_calls.run(self._vae.first_stage_model, self._decoding, self._input(x), emit)

    def _input(self, x: torch.Tensor) -> torch.Tensor:
        vae = self._vae
        return (x if self._decoding else vae.process_input(x)).to(vae.vae_dtype).to(vae.device)

    def _write(
        self, made: torch.Tensor, result: torch.Tensor, start: int, weights: Sequence[torch.Tensor] | None
    ) -> None:
        """One frame at a time, from frame `start` on. With weights along each axis, it is blended in."""
        is_video = made.ndim == 5
        for item, frame in itertools.product(range(len(made)), range(made.shape[2] if is_video else 1)):
            picture = made[item, :, frame] if is_video else made[item]
            target = result[item, :, start + frame] if is_video else result[item]
            picture = picture.to(CPU, result.dtype, copy=True)
            picture = self._vae.process_output(picture) if self._decoding else picture
            if weights is None:
                target.copy_(picture)
            else:
                in_time = weights[0][start + frame] if is_video else 1
                target.addcmul_(picture, weights[-2][:, None] * weights[-1] * in_time)


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)

"""A module's pass in bands, with no graph around it."""

import torch

from comfyui_stagehand.placement.bands.player import Bands, Ends, Player
from comfyui_stagehand.placement.bands.schedule import schedule
from comfyui_stagehand.placement.bands.tape import record
from comfyui_stagehand.placement.devices.machine import CPU


def in_bands(model, x, rows, one_pass=None):
    """The result, and its schedule."""
    planned = schedule(record(model, tuple(x.shape), x.dtype, one_pass or (lambda x, emit: emit(model(x)))))
    made = [torch.full(value.shape, torch.nan) for value in planned.tape.outputs]

    def emit(number, row, band):
        made[number].narrow(-2, row, band.shape[-2]).copy_(band)

    def source(axis, span):
        return x if axis is None else x.narrow(axis, span.start, len(span))

    with torch.inference_mode():
        Player(planned, Bands(rows), CPU, Ends(source, model.state_dict().get, emit, id, int)).play()
    return torch.cat(made, 2), planned

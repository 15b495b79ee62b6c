"""The twins of ControlNets, in a traced step."""

from collections.abc import Sequence
from typing import Any

import torch

from ..build.twins import Twin
from ..redirecting import without_loading


def control_chain(twins: Sequence[Twin], model: Any, x: torch.Tensor) -> Any:
    """The last ControlNet, which calls those before it. Each has its hint as after the first step."""
    last = None
    for twin in twins:
        control = twin.built.stock.copy()
        channels = (x.shape[1] if control.latent_format else 3) + control.concat_mask
        sizes = [size * control.compression_ratio for size in x.shape[2:]]
        control.cond_hint = torch.zeros(x.shape[0], channels, *sizes, dtype=twin.built.compute_dtype)
        control.cond_hints = {tuple(x.shape[2:4]): control.cond_hint}  # where versions after 0.33 look
        control.pre_run(model, float)
        control.timestep_range = None
        control.get_control = without_loading(control.get_control)
        last = control.set_previous_controlnet(last)
    return last

"""Stock models that work inside a sampling run, such as ControlNets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.sampler_helpers
import torch
from comfy.controlnet import T2IAdapter

from ...devices.machine import CPU
from ...errors import StagehandError
from .. import compat
from ..memory import unload_only
from ..session.state import SESSION
from .patcher import StagedPatcher


def auxiliaries_of(guider: Any) -> list[Any]:
    """The patchers of the stock models that the guider will use."""
    patcher = guider.model_patcher
    found = comfy.sampler_helpers.get_additional_models(guider.conds, patcher.model_dtype())[0]
    every = dict.fromkeys((*found, *patcher.model_patches_models()))
    return [each for each in every if not isinstance(each, StagedPatcher)]


@contextmanager
def brought_along(guider: Any) -> Iterator[None]:
    """Takes those models from the main device to the diffusion model's, for one sampling run."""
    patcher, main = guider.model_patcher, SESSION.begin_run().machine.main
    device: torch.device = patcher.load_device
    # ComfyUI's own multi-GPU sampling makes a copy of each for each card.
    if device == main or patcher.get_additional_models_with_key("multigpu"):
        yield
        return
    auxiliaries = [each for each in auxiliaries_of(guider) if each.load_device == main]
    if device == CPU and not all(map(compat.runs_on_cpu, auxiliaries)):
        raise StagehandError(
            f"{patcher.residency.title} computes on the CPU, where ComfyUI's dynamic VRAM cannot run its "
            "ControlNet or model patch. Put it on a GPU, or start ComfyUI with --disable-dynamic-vram.",
            "conflict",
        )
    # A T2I adapter has no patcher, and moves itself for each use.
    adapters = [each for each in _controls(guider) if isinstance(each, T2IAdapter) and each.device == main]

    def move(old: torch.device, new: torch.device) -> None:
        for auxiliary in auxiliaries:
            unload_only(auxiliary, old)
            compat.set_load_device(auxiliary, new)
        for adapter in adapters:
            adapter.device = new

    move(main, device)
    try:
        yield
    finally:
        move(device, main)


def _controls(guider: Any) -> Iterator[Any]:
    for cond in (cond for conds in guider.conds.values() for cond in conds):
        control = cond.get("control")
        while control is not None:
            yield control
            control = getattr(control, "previous_controlnet", None)

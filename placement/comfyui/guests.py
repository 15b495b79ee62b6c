"""Stock models that work inside a sampling run, such as ControlNets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.sampler_helpers
import torch

from .memory import unload_only
from .patcher import StagedPatcher


def guests_of(guider: Any) -> list[Any]:
    """Their patchers."""
    patcher = guider.model_patcher
    found = comfy.sampler_helpers.get_additional_models(guider.conds, patcher.model_dtype())[0]
    every = dict.fromkeys((*found, *patcher.model_patches_models()))
    return [each for each in every if not isinstance(each, StagedPatcher)]


@contextmanager
def brought_along(guider: Any) -> Iterator[None]:
    """Stock loaders put them on the main device. For the run, they go where the diffusion model is."""
    device: torch.device = guider.model_patcher.load_device
    away = {each: each.load_device for each in guests_of(guider) if each.load_device != device}
    adapters = {each: each.device for each in _controls(guider) if getattr(each, "device", device) != device}
    for patcher, home in away.items():
        unload_only(patcher, home)
        patcher.load_device = device
    for adapter in adapters:  # a T2I adapter has no patcher, and moves itself for each use
        adapter.device = device
    try:
        yield
    finally:
        for patcher, home in away.items():
            unload_only(patcher, device)
            patcher.load_device = home
        for adapter, home in adapters.items():
            adapter.device = home


def _controls(guider: Any) -> Iterator[Any]:
    for cond in (cond for conds in guider.conds.values() for cond in conds):
        control = cond.get("control")
        while control is not None:
            yield control
            control = control.previous_controlnet

"""Decoding and encoding, with the `tiling` and `device` inputs of the staged VAE nodes."""

import copy
import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ..config import parse_device
from ..devices.machine import Machine
from ..devices.names import find_device
from ..errors import Finding, StagehandError
from .compat import call_stock
from .memory import survey, unload_only
from .patcher import residency_of
from .stages import on_cpu, stage

log = logging.getLogger(__name__)

TILINGS = ("auto", "never", "always")

STOCK_TILES = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}


def run_pass(
    stock_node: str, title: str, vae: Any, tiling: str, device: str, **inputs: Any
) -> tuple[Any, ...]:
    """`stock_node` is VAEDecode or VAEEncode, and `title` names the staged node in errors."""
    check_tiling(tiling, title)
    home, vae = getattr(vae, "patcher", None), _on_device(vae, device, title)
    patcher = getattr(vae, "patcher", None)
    if tiling == "never":
        vae = _untiled(vae, title)
    elif tiling == "always":
        stock_node, inputs = f"{stock_node}Tiled", {**inputs, **STOCK_TILES}
    try:
        with stage("decode" if "Decode" in stock_node else "vae_encode", patcher):
            result: tuple[Any, ...] = on_cpu(call_stock(stock_node, vae=vae, **inputs))
    finally:
        if patcher is not home:  # ComfyUI would go on listing the VAE under the borrowed device
            unload_only(patcher, vae.device)
    return result


def check_tiling(tiling: str, title: str) -> str:
    if tiling not in TILINGS:
        raise StagehandError(f"{title}: tiling is {tiling!r}. Use one of {', '.join(TILINGS)}.")
    return tiling


def pass_device(
    setting: str, title: str, machine: Machine, warn: Callable[[Finding], None]
) -> torch.device | None:
    """What a staged node's `device` input names. None is the VAE's own."""
    name = parse_device(setting, f"{title}: device")
    if name == "disk":
        raise StagehandError(f"{title}: device is disk, but a pass cannot run there. Use auto, cuda or cpu.")
    return None if name == "auto" else find_device(name, machine, f"{title}: device", warn)


def _on_device(vae: Any, setting: str, title: str) -> Any:
    device = pass_device(setting, title, survey(), lambda note: log.warning("Stagehand: %s.", note.message))
    if device is None or device == vae.device:
        return vae
    if residency_of(vae.patcher) is None:
        raise StagehandError(
            f"{title}: device moves only a VAE from a Stagehand Loader. Use one, or set it to auto."
        )
    moved = copy.copy(vae)
    moved.patcher = vae.patcher.clone()
    moved.device = moved.patcher.load_device = device
    return moved


def _untiled(vae: Any, title: str) -> Any:
    """A copy whose fallbacks after an out-of-memory error refuse instead of tiling."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise StagehandError(
            f"{title}: the pass does not fit on {vae.device} in one piece, and tiling is never. "
            "Set tiling to auto, or device to cpu."
        )

    strict = copy.copy(vae)
    strict.may_tile = False
    for name in dir(vae):
        if "code_tiled_" in name:
            setattr(strict, name, refuse)
    return strict

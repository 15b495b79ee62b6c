"""The inputs that the staged VAE nodes add to the stock ones."""

import copy
import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...config import parse_device
from ...errors import Finding, StagehandError
from ...planning.resolved_policy import ResolvedPolicy
from ..compat import call_stock
from ..memory import unload_only
from ..session.managed import residencies_of
from ..session.stages import on_cpu, stage
from ..session.state import SESSION
from .vae import with_fallback_hook

log = logging.getLogger(__name__)

TILINGS = ("auto", "never", "always")
TILE_DEFAULTS = {"tile_size": 0, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
_STOCK_TILE_SIZE, _LEAST_TILE_SIZE = 512, 64


def run_pass(stock_node: str, vae: Any, device: str = "auto", **inputs: Any) -> tuple[Any, ...]:
    """Runs the stock VAEDecode or VAEEncode as a stage, with the device and tiling that were asked for."""
    title = title_of(stock_node)
    stock_node, may_cut = follow_tiling(stock_node, inputs)
    own, vae = getattr(vae, "patcher", None), _on_device(vae, device, title)
    patcher = getattr(vae, "patcher", None)
    vae = vae if may_cut else _in_one_piece(vae, title)
    try:
        with stage("decode" if "Decode" in stock_node else "vae_encode", patcher):
            result: tuple[Any, ...] = on_cpu(call_stock(stock_node, vae=vae, **inputs))
    finally:
        if patcher is not own:  # ComfyUI would go on listing the VAE under the borrowed device
            unload_only(patcher, vae.device)
    return result


def title_of(stock_node: str) -> str:
    return f"Stagehand VAE {stock_node.removeprefix('VAE')}"


def follow_tiling(stock_node: str, inputs: dict[str, Any]) -> tuple[str, bool]:
    """Makes `inputs` those of the stock node to call. Returns that, and whether the picture may be cut."""
    title, tiling = title_of(stock_node), inputs.pop("tiling", "auto")
    sizes = {name: inputs.pop(name, default) for name, default in TILE_DEFAULTS.items()}
    changed = [name for name, default in TILE_DEFAULTS.items() if sizes[name] != default]
    if tiling not in TILINGS:
        raise StagehandError(f"{title}: tiling is {tiling!r}. Use one of {', '.join(TILINGS)}.")
    if changed and tiling == "never":
        cause = f"{title}: tiling is never, but {changed[0]} asks for tiles."
        way_out = f"Set it back to {TILE_DEFAULTS[changed[0]]}, or tiling to always."
        raise StagehandError(f"{cause} {way_out}", "conflict")
    if 0 < sizes["tile_size"] < _LEAST_TILE_SIZE:
        cause = f"{title}: tile_size is {sizes['tile_size']}."
        raise StagehandError(f"{cause} Use 0, or at least {_LEAST_TILE_SIZE}.")
    if not changed and tiling != "always":
        return stock_node, tiling != "never"
    inputs.update(sizes, tile_size=sizes["tile_size"] or _STOCK_TILE_SIZE)
    return f"{stock_node}Tiled", True


def pass_device(
    setting: str, title: str, resolved: ResolvedPolicy, warn: Callable[[Finding], None]
) -> torch.device | None:
    """What a staged node's `device` input names. None is the VAE's own."""
    name = parse_device(setting, f"{title}: device")
    if name == "disk":
        raise StagehandError(f"{title}: device is disk, but a pass cannot run there. Use auto, cuda or cpu.")
    if name == "auto":
        return None
    device = resolved.find(name, f"{title}: device", warn, resolved.primary)
    resolved.check_compute(device, f"{title}: device")
    return device


def _on_device(vae: Any, setting: str, title: str) -> Any:
    if setting == "auto":
        return vae
    run = SESSION.begin_run()
    resolved = ResolvedPolicy.of(run.machine, run.plan.policy)
    device = pass_device(setting, title, resolved, lambda note: log.warning("Stagehand: %s.", note.message))
    if device is None or device == vae.device:
        return vae
    if not residencies_of(vae.patcher):
        cause = f"{title}: device moves only a VAE from a Stagehand Loader."
        raise StagehandError(f"{cause} Use one, or set it to auto.")
    moved = copy.copy(vae)
    moved.device = device
    return moved


def _in_one_piece(vae: Any, title: str) -> Any:
    def refuse() -> NoReturn:
        cause = f"{title}: the pass does not fit on {vae.device} in one piece, and tiling is never."
        raise StagehandError(f"{cause} Set tiling to auto, or device to cpu.")

    strict = with_fallback_hook(vae, refuse)
    strict.may_cut = False
    return strict

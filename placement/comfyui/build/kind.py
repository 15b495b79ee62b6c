"""The columns of the table of model kinds. Its rows are in models/kinds.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...config import Part, Role
from ...stock_loaders import StockLoader


@dataclass(frozen=True, eq=False)
class ModelKind:
    role: Role
    noun: str
    socket: str  # the type of the Loader's output
    parts: tuple[Part, ...]  # that ask a checkpoint for it
    build: Callable[[Any, bool], Any]  # (recipe, to_run) -> Built without layers, or None
    describe: Callable[[Any, torch.device, Any], Any]  # (twin, device, work) -> PassFootprint
    wrap: Callable[[Any, Any, Any], Any]  # (built, patcher, recipe) -> the Loader's output
    lora_keys: Callable[[Any, dict[str, Any]], dict[str, Any]] | None = None  # ComfyUI's names for weights
    clip_type_for: Callable[[str, Any, Any], Any] | None = None  # for a kind that takes several files
    has_fp8: bool = True
    computes_in_float32: bool = False  # whatever its weights are
    follows_cpu_vae: bool = False
    patcher_class: Any = None  # unless it is the usual one
    # For a kind with a loader node of its own:
    stock_loader: StockLoader | None = None
    takes_compute_dtype: bool = True
    stays_on_cpu: bool = False  # in stock, and so unless a setting names a card

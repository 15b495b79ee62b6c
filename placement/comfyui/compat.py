"""Everything that differs between ComfyUI's versions."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.utils
import nodes
import torch

from ..weights.deferring import placeholders
from ..weights.file import WeightFile


def without_dynamic_vram(loader: Callable[..., Any]) -> dict[str, bool]:
    """Arguments that make a loader copy its weights into the model, which gives them the model's dtype."""
    return {"disable_dynamic": True} if "disable_dynamic" in inspect.signature(loader).parameters else {}


def intended_dtype(module: torch.nn.Module, name: str) -> torch.dtype | None:
    """Under dynamic VRAM some layers keep the file's dtype regardless, and only note the one they want."""
    if not getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False):
        return None
    if not hasattr(module, attribute := f"{name}_comfy_model_dtype"):
        return None
    noted: torch.dtype | None = getattr(module, attribute)
    return noted or torch.get_default_dtype()


def pause_allocation_graph() -> AbstractContextManager[object]:
    """After 0.33, some models record one block's allocations and replay them. Ours follow no such pattern."""
    pause = getattr(getattr(comfy, "model_prefetch", None), "pause_malloc_graph", nullcontext)
    return pause()


def metadata(file: WeightFile) -> dict[str, str] | None:
    return dict(file.header.metadata) if file.header.metadata else None


def text_encoder_state_dict(file: WeightFile) -> dict[str, Any]:
    """What ComfyUI's `load_clip` hands on for one file."""
    state_dict: dict[str, Any] = placeholders(file)
    if hasattr(comfy.utils, "convert_old_quants"):
        state_dict, _ = comfy.utils.convert_old_quants(state_dict, model_prefix="", metadata=metadata(file))
    elif layers := (metadata(file) or {}).get("_quantization_metadata"):
        state_dict["_quantization_metadata"] = layers
    return state_dict


def call_stock(node_id: str, **inputs: Any) -> tuple[Any, ...]:
    """Run a stock node, whichever schema this version writes it in."""
    node = nodes.NODE_CLASS_MAPPINGS[node_id]
    if hasattr(node, "define_schema"):
        return tuple(node.execute(**inputs).args)
    return tuple(getattr(node(), node.FUNCTION)(**inputs))

"""Building ControlNets, upscalers and the like, by running ComfyUI's own loader node on placeholders."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.clip_vision
import comfy.controlnet
import comfy.model_detection
import comfy.model_management as management
import nodes
import torch
from comfy.model_patcher import ModelPatcher

from ...devices.machine import CPU
from ...errors import StagehandError
from ...planning.rounding import FP8_DTYPES
from ...weights.deferring import placeholders
from .. import compat
from ..redirecting import redirected
from .adoption import settle_dtypes
from .kind import ModelKind
from .recipes import Built, Recipe
from .settings import ConfiguredFile

_CONTROL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class LeftToComfyUI(StagehandError):
    """The file is sound, but ComfyUI moves or makes its weights in a way of its own."""


def build_auxiliary(recipe: Recipe, to_run: bool) -> Built:
    kind, file = recipe.kind, recipe.files[0]
    assert kind.stock_loader is not None
    node, name = nodes.NODE_CLASS_MAPPINGS.get(kind.stock_loader.node), kind.stock_loader.input
    if node is None:
        raise StagehandError(f"this ComfyUI cannot load {kind.noun}s. Update it.", "bad_file")
    inputs = {name: file.config.name}
    stock = _loaded(kind, file, lambda on_file: compat.run_node(node, inputs, None, on_file)[0])
    return _built(kind, file, stock)


def build_clip_vision(recipe: Recipe, to_run: bool) -> Built:
    file = recipe.files[0]
    if file.config.folder != "checkpoints":
        return build_auxiliary(recipe, to_run)

    def from_checkpoint(on_file: Any) -> Any:
        weights = placeholders(file.weights)
        prefix = comfy.model_detection.unet_prefix_from_state_dict(weights)
        model_config = comfy.model_detection.model_config_from_unet(weights, prefix)
        return comfy.clip_vision.load_clipvision_from_sd(weights, model_config.clip_vision_prefix, True)

    return _built(recipe.kind, file, _loaded(recipe.kind, file, from_checkpoint))


def build_controlnet(recipe: Recipe, to_run: bool) -> Built:
    file = recipe.files[0].for_model(_CONTROL_DTYPES, "a ControlNet cannot compute in")
    options = {"dtype": file.model_dtype} if file.model_dtype else {}
    load = comfy.controlnet.load_controlnet
    control = _loaded(recipe.kind, file, lambda on_file: on_file(load)(file.config.path, None, options))
    if not hasattr(control, "control_model_wrapped"):
        what = "a Control-LoRA" if isinstance(control, comfy.controlnet.ControlLora) else "a T2I adapter"
        raise LeftToComfyUI(f"{file.title} is {what}, whose weights ComfyUI moves by itself", "adjusted")
    built = _built(recipe.kind, file, control, control.control_model_wrapped)
    weight_dtype = control.control_model.dtype
    if file.run_dtype and file.run_dtype not in FP8_DTYPES:  # ComfyUI has chosen for its main device
        control.manual_cast_dtype = None if file.run_dtype == weight_dtype else file.run_dtype
    return replace(built, weight_dtype=weight_dtype, compute_dtype=control.manual_cast_dtype or weight_dtype)


def _loaded(kind: ModelKind, file: ConfiguredFile, load: Callable[[Callable[[Any], Any]], Any]) -> Any:
    """`load` is given the function that makes one of ComfyUI's read this file, as placeholders."""

    def load_torch_file(*args: Any, return_metadata: bool = False, **kwargs: Any) -> Any:
        weights = placeholders(file.weights)
        return (weights, compat.metadata(file.weights)) if return_metadata else weights

    def path(*args: Any) -> str:
        return file.config.path

    replacements = {"load_torch_file": load_torch_file, "get_full_path_or_raise": path, "get_full_path": path}
    cause = ""
    try:
        if (stock := load(lambda function: redirected(replacements, function))) is not None:
            return stock
    except (StagehandError, management.InterruptProcessingException):
        raise
    except Exception as error:  # the loaders have no error of their own for a file that they do not know
        cause = f" ({type(error).__name__}: {' '.join(str(error).split()):.200})"
    assert kind.stock_loader is not None
    way_out = "Choose another file, or update ComfyUI if the model is newer than it."
    if file.config.folder != (folder := kind.stock_loader.folder):
        way_out = (
            f"It is in the {file.config.folder} folder. Choose one from {folder}, or set folder to that."
        )
    raise StagehandError(f"{file.title} is no {kind.noun} that ComfyUI knows{cause}. {way_out}", "bad_file")


def _built(kind: ModelKind, file: ConfiguredFile, stock: Any, patcher: Any = None) -> Built:
    """`stock` is a patcher, a bare module, or holds either."""
    patcher = patcher or (stock if isinstance(stock, ModelPatcher) else getattr(stock, "patcher", None))
    if patcher is None:
        patcher = ModelPatcher(stock if isinstance(stock, torch.nn.Module) else stock.model, CPU, CPU)
    module = patcher.model
    settle_dtypes(module)
    # Under dynamic VRAM weights keep their file's dtype, and ComfyUI casts them for each call.
    patcher.force_cast_weights |= not compat.runs_on_cpu(patcher)
    dtype = max(module.parameters(), key=torch.Tensor.numel).dtype
    computes_in = torch.float32 if kind.computes_in_float32 else dtype
    return Built(stock, module, (file,), dtype, computes_in, own_patcher=patcher)

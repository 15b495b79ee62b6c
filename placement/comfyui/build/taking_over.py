"""A model that another loader has built, copied around placeholders. The original stays as it is."""

import copy
import inspect
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher

from ...config import Keyword, ModelConfig, Role, VramConfig
from ...errors import StagehandError
from ...runtime.forms import form_of, leaves
from ...weights.deferring import placeholders
from ...weights.lent import LENT_PATH, LentWeights, Loan
from .. import compat
from ..memory import free_memory
from .adoption import settle_dtypes
from .builders import computing_as_configured
from .detection import ModelFile
from .recipes import Built, Recipe

# What ComfyUI notes on a model while it has it loaded, much of it handles that cannot be copied.
_LOADING_STATE = re.compile(r"_v(_.*)?|_pins?(_.*)?|_prefetch|dynamic_.*|.*_lowvram_function")
_PATCHES = (
    "patches",
    "weight_wrapper_patches",
    "hook_patches",
    "callbacks",
    "injections",
    "additional_models",
)
# What a patcher's clone has of it, besides the model.
PATCHER_STATE = (
    *_PATCHES,
    *("patches_uuid", "object_patches", "model_options", "force_cast_weights", "attachments", "wrappers"),
    *("forced_hooks", "hook_mode", "is_clip"),
)


class ModelLoan(Loan):
    template: Any  # a patcher of the copy, from which the model and its twin are copied in turn


def lent_file(patcher: Any, vram_config: VramConfig) -> tuple[ModelFile, ModelLoan]:
    """Raises for a model that cannot be taken over."""
    model, title = patcher.model, _title(patcher)
    if type(patcher).__module__ != ModelPatcher.__module__:
        _refuse(title, f"its loader moves its weights itself, with a {type(patcher).__name__}")
    # So that it has no patches merged, and no weights on a card.
    free_memory(patcher.load_device, 1e30, keep=lambda other: getattr(other, "model", None) is not model)
    _check(title, patcher)
    loan = ModelLoan({name: leaf for _, named in _parameters(model) for name, leaf in named.items()})
    architecture: Any = (
        type(model),
        repr(model.model_config.unet_config),
        patcher.get_model_object("manual_cast_dtype"),
    )
    weights = LentWeights(title, loan, architecture)
    try:
        loan.template = _copied(patcher, weights)
    except (TypeError, RuntimeError, copy.Error) as error:
        _refuse(title, f"it holds something that cannot be copied ({error!s:.120})")
    loan.template.force_cast_weights |= not compat.runs_on_cpu(patcher)  # as dynamic VRAM does
    config = ModelConfig(title, "", LENT_PATH, for_lent_weights(vram_config))
    return ModelFile(
        config, weights, Role.DIFFUSION, None, model.model_config.supported_inference_dtypes
    ), loan


def for_lent_weights(config: VramConfig) -> VramConfig:
    """They are in RAM already, so `auto` makes no second copy there."""
    is_automatic = config.onload.device == Keyword.AUTO.value
    return (
        replace(config, onload=replace(config.onload, device=Keyword.DISK.value)) if is_automatic else config
    )


def build_lent(recipe: Recipe, to_run: bool) -> Built:
    file = recipe.files[0].for_model(recipe.files[0].supported_dtypes, "this model cannot compute in")
    assert isinstance(file.weights, LentWeights)
    loan: Any = file.weights.loan()
    patcher = _copied(loan.template, file.weights)
    if to_run:
        patcher.model.stagehand_loan = loan
    else:  # a trace runs no code of other packs
        kept = patcher.object_patches.keys() & {"manual_cast_dtype"}
        patcher.object_patches = {name: patcher.object_patches[name] for name in kept}
        patcher.model_options = {"transformer_options": {}}
        for name in _PATCHES:
            setattr(patcher, name, {})
    settle_dtypes(patcher.model)
    return computing_as_configured(patcher, file)


def _parameters(model: torch.nn.Module) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
    """Each with its plain tensors by name."""
    for name, parameter in model.named_parameters():
        yield parameter, {f"{name}#{index}": leaf for index, leaf in enumerate(leaves(parameter))}


def _copied(patcher: Any, weights: LentWeights) -> Any:
    fresh, model = placeholders(weights), patcher.model
    # A newer one answers every attribute's name, and so cannot be copied.
    memo: dict[int, Any] = {id(model.model_config): model.model_config}
    for parameter, named in _parameters(model):
        memo[id(parameter)] = form_of(parameter, True, False)([fresh[name] for name in named])
    states = [
        (module, name)
        for module in model.modules()
        for name in vars(module)
        if _LOADING_STATE.fullmatch(name)
    ]
    for module, name in states:
        memo.setdefault(id(value := vars(module)[name]), value)
    with torch._C.DisableTorchFunction():  # so that its buffers stay real
        own = ModelPatcher(copy.deepcopy(model, memo), patcher.load_device, patcher.offload_device)
        for module, name in states:
            delattr(memo[id(module)], name)
        clone = patcher.clone()
        for name in PATCHER_STATE:
            setattr(own, name, getattr(clone, name))
        # A patch that is a method of one of the model's layers must be one of the copy's.
        methods = {name: each for name, each in own.object_patches.items() if inspect.ismethod(each)}
        own.object_patches |= copy.deepcopy(methods, memo)
    return own


def _check(title: str, patcher: Any) -> None:
    model = patcher.model
    if not any(True for _ in model.diffusion_model.parameters()):
        _refuse(title, "its weights are not torch's")
    for name, parameter in model.named_parameters():
        is_comfyuis = type(parameter).__module__.startswith("comfy") and len(leaves(parameter)) >= 1
        is_plain = all(type(leaf) in (torch.Tensor, torch.nn.Parameter) for leaf in leaves(parameter))
        if not is_plain or not (type(parameter) is torch.nn.Parameter or is_comfyuis):
            _refuse(title, f"{name} is a {type(parameter).__name__}, which only its loader's pack can read")
        if not parameter.is_cpu:
            _refuse(title, f"its weights rest on {parameter.device} and not in RAM, as under --highvram")
    own = set(model.modules())
    replaced = (vars(module).get("forward") for module in own)
    for patch in (*patcher.object_patches.values(), *replaced):
        if isinstance(patch, torch.nn.Module):
            held = set(patch.modules())
        else:
            cells = inspect.getclosurevars(patch).nonlocals.values() if inspect.isfunction(patch) else ()
            held = {
                each for cell in cells if isinstance(each := getattr(cell, "__self__", cell), torch.nn.Module)
            }
        if held & own:
            _refuse(title, "a node has patched it with code that is tied to the original's layers")


def _title(patcher: Any) -> str:
    """Newer loaders note their file."""
    arguments = (getattr(patcher, "cached_patcher_init", None) or (None, ()))[1]
    path = next((each for each in arguments if isinstance(each, str)), None)
    return os.path.basename(path) if path else f"the {type(patcher.model).__name__} model"


def _refuse(title: str, cause: str) -> NoReturn:
    raise StagehandError(
        f"Stagehand Manage cannot take over {title}: {cause}. Remove this node, and the model runs as "
        "before. Or load its file with a ModelConfig and a Stagehand Loader.",
        "bad_file",
    )

"""What differs between ComfyUI's versions."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import comfy.latent_formats
import comfy.ldm.modules.diffusionmodules.model as autoencoder_layers
import comfy.model_management as management
import comfy.sample
import comfy.sd
import comfy.utils
import execution
import nodes
import torch
from comfy.cli_args import args
from comfy_api.latest import _io

from ..errors import StagehandError
from ..runtime.host_memory import is_refusal
from ..units import GIB
from ..weights.deferring import placeholders
from ..weights.file import WeightFile
from ..weights.gguf_names import restored

VAE_HAS_CLONE = hasattr(comfy.sd.VAE, "clone")  # after 0.33
VAE_HAS_PREPARE_DECODE = hasattr(comfy.sd.VAE, "prepare_decode")

_PREFIX_OPTIONS = "qwen_image21_cache"
_OUT_OF_MEMORY = re.compile("out of (device )?memory|not enough memory", re.IGNORECASE)
# Frames and pixels for each latent one, which latent formats did not say at first.
_LATENT_RATIOS = {
    "SC_Prior": (1, 42),
    "SC_B": (1, 4),
    "Flux2": (1, 16),
    "Mochi": (6, 8),
    "LTXV": (8, 32),
    "HunyuanVideo": (4, 8),
    "Cosmos1CV8x8x8": (8, 8),
    "Wan21": (4, 8),
    "Wan22": (4, 16),
    "HunyuanImage21": (1, 32),
    "HunyuanVideo15": (4, 16),
    "ChromaRadiance": (1, 1),
}


def _has_dynamic_vram() -> bool:
    return bool(getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False))


def without_dynamic_vram(loader: Callable[..., Any]) -> dict[str, bool]:
    """Arguments that make a loader copy its weights into the model, which gives them the model's dtype."""
    return {"disable_dynamic": True} if "disable_dynamic" in inspect.signature(loader).parameters else {}


def intended_dtype(module: torch.nn.Module, name: str) -> torch.dtype | None:
    """The dtype that a layer wants for a weight, where dynamic VRAM has made it keep the file's."""
    if not _has_dynamic_vram():
        return None
    if not hasattr(module, attribute := f"{name}_comfy_model_dtype"):
        return None
    noted: torch.dtype | None = getattr(module, attribute)
    return noted or torch.get_default_dtype()


def bytes_outside_torch(device: torch.device | None) -> int:
    """The weights that dynamic VRAM holds on a card."""
    patchers = (loaded.model for loaded in list(management.current_loaded_models) if loaded.device == device)
    return sum(each.loaded_size() for each in patchers if getattr(each, "is_dynamic", bool)())


def headroom_bytes() -> int:
    """What --vram-headroom adds to ComfyUI's own reserve."""
    return int(getattr(args, "vram_headroom", 0) * GIB)


def make_room_for_pins(size_bytes: int) -> None:
    """Has dynamic VRAM's idle models unlock pages until that much more can be locked."""
    if hasattr(management, "ensure_pin_registerable"):
        management.ensure_pin_registerable(size_bytes, evict_active=False)


def drop_cast_buffers() -> None:
    """Frees what stock models have left on a card. Only under dynamic VRAM does ComfyUI do that itself."""
    if getattr(management, "STREAM_CAST_BUFFERS", None) and not _has_dynamic_vram():
        management.reset_cast_buffers()


def merging_dtype(device: torch.device) -> torch.dtype:
    """What a weight and its LoRAs are added up in."""
    return (
        management.lora_compute_dtype(device) if hasattr(management, "lora_compute_dtype") else torch.float32
    )


def latent_ratios(latent_format: Any) -> tuple[int, int]:
    in_time, in_space = _LATENT_RATIOS.get(type(latent_format).__name__, (1, 8))
    in_time = getattr(latent_format, "temporal_downscale_ratio", in_time)
    return in_time, getattr(latent_format, "spacial_downscale_ratio", in_space)


def cached_outputs(node_id: str) -> Any:
    """What a node of the executing prompt has given, as a list for each output, or None.

    ComfyUI shows a node pack its cache nowhere but on the stack of the call that runs a node.
    """
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(execution) and "caches" in frame.f_locals):
        frame = frame.f_back
    cache = getattr(frame and frame.f_locals["caches"], "outputs", None)
    entry = cache and (cache.get_local if hasattr(cache, "get_local") else cache.get)(node_id)
    return getattr(entry, "outputs", entry)


def runs_on_cpu(patcher: Any) -> bool:
    return not getattr(patcher, "is_dynamic", bool)()


def set_load_device(patcher: Any, device: torch.device) -> None:
    old, patcher.load_device = patcher.load_device, device
    if not hasattr(patcher, "register_load_device"):
        return
    # Dynamic VRAM keeps accounts by device, but gives a layer its range of addresses once, on the first.
    patcher.register_load_device(device)
    for module in patcher.model.modules():
        own = vars(module)
        ranges = own.setdefault("stagehand_ranges", {})
        ranges[old] = own.pop("_v", None)
        for name in ("_v_signature", "_v_weight", "_v_bias"):
            own.pop(name, None)
        if ranges.get(device) is not None:
            own["_v"] = ranges[device]


def pause_allocation_graph() -> AbstractContextManager[object]:
    """Keeps the pack's allocations out of those that some models after 0.33 record and replay."""
    pause = getattr(getattr(comfy, "model_prefetch", None), "pause_malloc_graph", nullcontext)
    return pause()


def drop_allocation_graph() -> None:
    """ComfyUI keeps one for each thread, and drops only its own thread's."""
    getattr(getattr(comfy, "model_prefetch", None), "cleanup_malloc_graph", int)()


def has_allocation_graph() -> bool:
    return hasattr(getattr(comfy, "model_prefetch", None), "cleanup_malloc_graph")


def prefix_cache_shape(model: Any) -> tuple[int, int]:
    """The blocks and width of a diffusion model that keeps its prefix's keys and values. Others have none."""
    if not hasattr(model, "reset_prefix_cache"):
        return 0, 0
    return len(getattr(model, "transformer_blocks", ())), getattr(model, "inner_dim", 0)


def prefix_store(transformer_options: dict[str, Any]) -> str:
    return str(transformer_options.get(_PREFIX_OPTIONS, {}).get("device", "auto"))


def set_prefix_store(transformer_options: dict[str, Any], store: str) -> None:
    transformer_options[_PREFIX_OPTIONS] = {**transformer_options.get(_PREFIX_OPTIONS, {}), "device": store}


def stop_prefix_cache(model: Any) -> None:
    """Frees it, and has the model compute its prefix at each step until the sampler ends."""
    if hasattr(model, "reset_prefix_cache"):
        model.reset_prefix_cache(False)


def preferred_attention(dispatcher: FrameType | None) -> Any:
    """The function that a file or a LoRA has chosen for the attention call under way, after 0.33.

    ComfyUI passes it over for an override, and shows it nowhere but in the frame that calls that.
    """
    preferred = dispatcher.f_locals.get("preferred_attention") if dispatcher else None
    return getattr(preferred, "function", None)


def preferred_attentions(modules: Iterable[Any]) -> list[Any]:
    """All such functions among a model's modules, or among a patcher's object patches."""
    configured = (getattr(each, "function", None) for each in modules if hasattr(type(each), "with_config"))
    return list(filter(None, configured))


def metadata(file: WeightFile) -> dict[str, str] | None:
    return dict(file.header.metadata) if file.header.metadata else None


def text_encoder_state_dict(file: WeightFile) -> dict[str, Any]:
    """What ComfyUI's `load_clip` hands on for one file."""
    state_dict: dict[str, Any] = restored(placeholders(file), file.header.architecture)
    if hasattr(comfy.utils, "convert_old_quants"):
        state_dict, _ = comfy.utils.convert_old_quants(state_dict, model_prefix="", metadata=metadata(file))
    elif layers := (metadata(file) or {}).get("_quantization_metadata"):
        state_dict["_quantization_metadata"] = layers
    return state_dict


def call_stock(node_id: str, **inputs: Any) -> tuple[Any, ...]:
    """Runs a stock node, whichever schema this version writes it in."""
    node = nodes.NODE_CLASS_MAPPINGS[node_id]
    if hasattr(node, "define_schema"):
        return tuple(node.execute(**inputs).args)
    return tuple(getattr(node(), node.FUNCTION)(**inputs))


def input_specs(node: Any, declared: dict[str, Any], inputs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """A node's input types with growing inputs spelt out, and what `call_method` needs to nest them again."""
    if hasattr(node, "define_schema") and hasattr(_io, "get_finalized_class_inputs"):
        declared, _, nesting = _io.get_finalized_class_inputs(declared, inputs)
        return declared, nesting
    return declared, None


def _main_method(node: Any) -> str:
    return "execute" if hasattr(node, "define_schema") else str(node.FUNCTION)


def validates_itself(node: Any) -> bool:
    """Whether ComfyUI leaves the ranges of the node's inputs to the node."""
    return hasattr(node, "VALIDATE_INPUTS") and not hasattr(node, "define_schema")


def run_node(
    node: Any, inputs: dict[str, Any], nesting: Any, through: Callable[[Any], Any] | None = None
) -> tuple[Any, ...]:
    """Gives a node's outputs. `through` is given its function, and returns the one to call."""
    result = call_method(node, _main_method(node), inputs, nesting, through)
    return tuple(result["result"] if isinstance(result, dict) else getattr(result, "args", result))


def call_method(
    node: Any, name: str, inputs: dict[str, Any], nesting: Any, through: Callable[[Any], Any] | None = None
) -> Any:
    """Calls a node's method outside any prompt, so that its hidden inputs are all None."""
    method = getattr(node.PREPARE_CLASS_CLONE(None) if hasattr(node, "define_schema") else node(), name)
    nested = _io.build_nested_inputs(inputs, nesting) if nesting else inputs
    return (through(method) if through else method)(**nested)


def least_working_bytes() -> int:
    """What ComfyUI leaves for a pass that it knows nothing of."""
    return int(management.minimum_inference_memory() - management.extra_reserved_memory())


def has_chunked_io(vae_model: Any) -> bool:
    """Whether the model moves its input and result between RAM and its device piece by piece."""
    return bool(getattr(vae_model, "comfy_has_chunked_io", False))


def decoder_strip_bytes(vae: Any, device: torch.device) -> int:
    """The size of the strips in which Flux 2's decoder runs on that device after 0.33. Otherwise 0."""
    is_fused = getattr(getattr(vae.first_stage_model, "decoder", None), "fused_norm", False)
    is_served = getattr(autoencoder_layers, "fused_norm_served", None)
    if not (is_fused and is_served and is_served(device, vae.vae_dtype)):
        return 0
    return int(getattr(autoencoder_layers, "STRIP_ELEMS", 0) * vae.vae_dtype.itemsize)


def tiny_vae_scales(name: str | None) -> dict[str, torch.Tensor]:
    """The scale and shift of a tiny VAE that takes them from its latent format, one for each channel."""
    if name != "taeqi2_1":
        return {}
    with torch._C.DisableTorchFunction():  # so that they are real while a model is built
        latents = comfy.latent_formats.QwenImage21()
        return {"vae_scale": 1 / latents.latents_std[0], "vae_shift": latents.latents_mean[0]}


def vae_output_dtype(vae: Any) -> torch.dtype:
    dtype: torch.dtype = vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32
    return dtype


def formatted_latent(vae: Any, latent: torch.Tensor) -> Any:
    """Does the last step of `VAE.encode`."""
    return vae.format_encoded(latent) if getattr(vae, "format_encoded", None) else latent


def is_out_of_memory(error: Exception) -> bool:
    """Whether the error says so, by its class or, on devices other than CUDA, by its text."""
    is_foreign = isinstance(error, RuntimeError) and not isinstance(error, StagehandError)
    said = is_foreign and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, torch.cuda.OutOfMemoryError) or bool(said) or is_refusal(error)


def latent_for(patcher: Any, latent: dict[str, Any]) -> Any:
    """An empty latent, reshaped for the model as the stock samplers do it."""
    fix = comfy.sample.fix_empty_latent_channels
    hints = {name: latent.get(name) for name in inspect.signature(fix).parameters if "ratio" in name}
    return fix(patcher, latent["samples"], **hints)

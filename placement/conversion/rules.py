"""What each stock node becomes. A rule sees one node and no graph format, so both formats share it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..config import Tier
from ..stock_loaders import STOCK_LOADERS
from ..weights.members import TINY_VAES
from .shapes import Install

ORIGIN = "converted_from"  # in a node's properties, or in `_meta` in API format


class Stays(Exception):
    """The node is left as it is. The message is the reason."""


@dataclass(frozen=True)
class Skipped:
    node_id: str
    reason: str


@dataclass(frozen=True)
class OldNode:
    class_type: str
    values: Mapping[str, Any]
    open_inputs: Set[str]  # linked, or shown on a subgraph's node: their value can change later
    used_outputs: Set[int]
    settings_read: set[str] = field(default_factory=set)

    def setting(self, name: str, default: str) -> Any:
        """Reads an input that decides which nodes to make."""
        if name in self.open_inputs:
            raise Stays(f"Its {name} is set from elsewhere. Set it on the node itself, and convert again.")
        self.settings_read.add(name)
        return self.values.get(name, default)


@dataclass(frozen=True)
class Moved:
    """An input of an old node, whether a value or a link."""

    name: str
    node_id: str | None = None  # unless it is the one that is being replaced


@dataclass(frozen=True, eq=False)
class NewNode:
    class_type: str
    inputs: Mapping[str, Any]  # each a value, a Moved, or a NewNode for its first output

    def with_sources(self) -> Iterator[NewNode]:
        for value in self.inputs.values():
            if isinstance(value, NewNode):
                yield from value.with_sources()
        yield self


@dataclass(frozen=True)
class Replacement:
    outputs: Mapping[int, tuple[NewNode, int]]  # by the old node's output

    @property
    def heir(self) -> NewNode:
        """The one that takes the old node's id."""
        return next(iter(self.outputs.values()))[0]

    @property
    def nodes(self) -> list[NewNode]:
        """The new nodes, each after its sources."""
        return list(dict.fromkeys(each for last, _ in self.outputs.values() for each in last.with_sources()))

    def moves(self, name: str) -> bool:
        return any(Moved(name) in node.inputs.values() for node in self.nodes)

    def origin(self, old: OldNode) -> dict[str, Any] | None:
        """What the way back cannot read from a loader's new nodes. The heir keeps it."""
        if not self.heir.class_type.endswith("Loader"):
            return None
        settings = {name: value for name, value in old.values.items() if not self.moves(name)}
        return {"class_type": old.class_type, "settings": settings}


def replacement_for(node: OldNode, install: Install, in_graph: Set[str]) -> Replacement | None:
    """The nodes that replace this one, if any. `in_graph` is every class in the workflow."""
    shape, rule = install.shape_of(node.class_type), _RULES.get(node.class_type)
    if rule is None:
        for pattern, reason in _NO_RULE.items():
            if re.search(pattern, node.class_type) and not node.class_type.startswith("Stagehand"):
                raise Stays(reason)
        return None
    if shape is None:
        raise Stays("This ComfyUI does not have that node. Update it, and convert again.")
    replacement = rule(node, install)
    if replacement.heir.class_type == "StagehandLoader" and "TrainLoraNode" in in_graph:
        raise Stays("The workflow trains a model, which needs a stock loader.")
    # A newer ComfyUI may have given the node an input that the rule does not know.
    for name in sorted(shape.types.keys() - node.settings_read):
        is_set = name in node.values and node.values[name] != shape.widgets.get(name)
        if (is_set or name in node.open_inputs) and not replacement.moves(name):
            raise Stays(f"Stagehand's node has no input for its {name}.")
    for new in replacement.nodes:
        named = node.values.get(file.name) if isinstance(file := new.inputs.get("file"), Moved) else None
        if isinstance(named, str) and (fault := install.fault_of(named, new.inputs["folder"])):
            raise Stays(fault)
    return replacement


def is_of_interest(class_type: str) -> bool:
    return class_type in _RULES or any(re.search(pattern, class_type) for pattern in _NO_RULE)


def _staged(class_type: str, node: OldNode, install: Install, **changes: Any) -> Replacement:
    shape, old = install.shape(class_type), install.shape(node.class_type)
    kept = [name for name in (*shape.types, *shape.widgets) if name in old.types or name in old.widgets]
    new = NewNode(class_type, {**{name: Moved(name) for name in kept}, **changes})
    return Replacement({index: (new, index) for index in range(len(old.outputs))})


def _config(file: str, folder: str, part: str = "all", **settings: str) -> NewNode:
    inputs: dict[str, Any] = {"file": Moved(file), "folder": folder, "part": part}
    if settings:
        automatic = {f"{tier.value}_{key}": "auto" for tier in Tier for key in ("device", "dtype")}
        inputs["vram_config"] = NewNode("StagehandVRAMConfig", automatic | settings)
    return NewNode("StagehandModelConfig", inputs)


def _loader(*configs: NewNode, clip_type: str | Moved = "auto") -> NewNode:
    numbered = {f"model_config_{number}": config for number, config in enumerate(configs, 1)}
    source = configs[0] if len(configs) == 1 else NewNode("StagehandMergeModelConfigs", numbered)
    return NewNode("StagehandLoader", {"model_configs": source, "clip_type": clip_type})


def _auxiliary(loader: str, node: OldNode, install: Install) -> Replacement:
    stock = STOCK_LOADERS[loader]
    return Replacement({0: (NewNode(loader, {"model_config": _config(stock.input, stock.folder)}), 0)})


def _diffusion_model(node: OldNode, install: Install) -> Replacement:
    return _diffusion_loader("unet_name", _weight_settings(node, install))


def _gguf_diffusion_model(node: OldNode, install: Install) -> Replacement:
    node.settings_read.add("patch_on_device")  # patches are always merged where the layer computes
    return _diffusion_loader("unet_name", {})


def _kj_diffusion_model(node: OldNode, install: Install) -> Replacement:
    if node.setting("sage_attention", "disabled") not in ("disabled", False):
        raise Stays("It sets the attention too. Put a Stagehand Manage node after it.")
    settings, dtype = _weight_settings(node, install), node.setting("compute_dtype", "default")
    if dtype != "default":
        settings["computation_dtype"] = _wide_dtype("compute_dtype", dtype)
    return _diffusion_loader("model_name", settings)


def _diffusion_loader(file: str, settings: dict[str, str]) -> Replacement:
    return Replacement({0: (_loader(_config(file, "diffusion_models", "diffusion", **settings)), 0)})


def _wide_dtype(setting: str, name: Any) -> str:
    if not isinstance(name, str) or name not in _WIDE_DTYPES:
        raise Stays(f"A VRAM Config has nothing like its {setting}, {name!s:.40}.")
    return _WIDE_DTYPES[name]


def _weight_settings(node: OldNode, install: Install) -> dict[str, str]:
    dtype, settings = node.setting("weight_dtype", "default"), {}
    if fp8 := re.fullmatch(r"fp8_(e4m3fn|e5m2)(_fast)?", str(dtype)):
        # Stock ignores "fast" on a card without fp8 products. In a VRAM Config that would be a blocker.
        tiers = list(Tier)[: 4 if fp8[2] and install.multiplies_fp8 else 3]
        settings = {f"{tier.value}_dtype": f"float8_{fp8[1]}" for tier in tiers}
    elif dtype != "default":
        settings = {f"{tier.value}_dtype": _wide_dtype("weight_dtype", dtype) for tier in Tier}
    return settings


def _text_device(node: OldNode) -> dict[str, str]:
    device = node.setting("device", "default")
    return {} if device == "default" else {"computation_device": device}


def _text_encoders(files: tuple[str, ...], node: OldNode, install: Install) -> Replacement:
    # Stock reads a type that it offers but does not define, such as sdxl, as stable_diffusion.
    offered = install.shape(node.class_type).choices.get("type", ())
    aliases = [each for each in offered if each not in install.shape("StagehandLoader").choices["clip_type"]]
    is_default = not offered or (aliases and node.setting("type", offered[0]) in aliases)
    clip_type: str | Moved = "stable_diffusion" if is_default else Moved("type")
    configs = (_config(file, "text_encoders", **_text_device(node)) for file in files)
    return Replacement({0: (_loader(*configs, clip_type=clip_type), 1)})


def _ltx_text_encoder(node: OldNode, install: Install) -> Replacement:
    encoder = _config("text_encoder", "text_encoders", **_text_device(node))
    projection = _config("ckpt_name", "checkpoints", "text_encoder", **_text_device(node))
    return Replacement({0: (_loader(encoder, projection, clip_type="ltxv"), 1)})


def _ltx_audio_vae(node: OldNode, install: Install) -> Replacement:
    return Replacement({0: (_loader(_config("ckpt_name", "checkpoints", "audio_vae")), 2)})


def _vae(node: OldNode, install: Install) -> Replacement:
    name = str(node.values.get("vae_name", "."))
    if "." not in name and name not in TINY_VAES:
        raise Stays(f"{name:.40} is no file: only ComfyUI's own loader can make it.")
    # The stock loader lists some of vae_approx too.
    folder = "auto" if re.match("(light)?tae", name) else "vae"
    return Replacement({0: (_loader(_config("vae_name", folder)), 2)})


def _checkpoint(node: OldNode, install: Install) -> Replacement:
    """One ModelConfig, so that one choice changes the checkpoint."""
    config = _config("ckpt_name", "checkpoints")
    loader, outputs = _loader(config), {}
    for index, (_, kind) in enumerate(install.shape(node.class_type).outputs):
        if index not in (node.used_outputs or {0}):
            continue
        if kind == "CLIP_VISION":
            outputs[index] = NewNode("StagehandCLIPVisionLoader", {"model_config": config}), 0
        elif kind in LOADER_OUTPUTS:
            outputs[index] = loader, LOADER_OUTPUTS.index(kind)
        else:
            raise Stays(f"Its {kind} output is in use, and a Stagehand Loader has none.")
    if not outputs or node.used_outputs - outputs.keys():
        raise Stays("A link comes from an output that it does not have. Connect it again.")
    return Replacement(outputs)


LOADER_OUTPUTS = ("MODEL", "CLIP", "VAE")
_WIDE_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_CLIP_NAMES = ("clip_name1", "clip_name2", "clip_name3", "clip_name4")
CLIP_FILES = {
    "": ("clip_name",),
    "Dual": _CLIP_NAMES[:2],
    "Triple": _CLIP_NAMES[:3],
    "Quadruple": _CLIP_NAMES,
}
_RULES: dict[str, Callable[[OldNode, Install], Replacement]] = {
    "CheckpointLoaderSimple": _checkpoint,
    "ImageOnlyCheckpointLoader": _checkpoint,
    "unCLIPCheckpointLoader": _checkpoint,
    "UNETLoader": _diffusion_model,
    "UnetLoaderGGUF": _gguf_diffusion_model,
    "UnetLoaderGGUFAdvanced": _gguf_diffusion_model,
    "DiffusionModelLoaderKJ": _kj_diffusion_model,
    **{
        f"{count}CLIPLoader{pack}": partial(_text_encoders, files)
        for count, files in CLIP_FILES.items()
        for pack in ("", "GGUF")
    },
    **{stock.node: partial(_auxiliary, loader) for loader, stock in STOCK_LOADERS.items()},
    "LTXAVTextEncoderLoader": _ltx_text_encoder,
    "VAELoader": _vae,
    "LTXVAudioVAELoader": _ltx_audio_vae,
    "CLIPTextEncode": partial(_staged, "StagehandTextEncode", positive=Moved("text")),
    "KSampler": partial(_staged, "StagehandSampler"),
    "KSamplerAdvanced": partial(_staged, "StagehandSamplerAdvanced"),
    "SamplerCustomAdvanced": partial(_staged, "StagehandSamplerCustomAdvanced"),
    "VAEDecode": partial(_staged, "StagehandVAEDecode"),
    "VAEDecodeTiled": partial(_staged, "StagehandVAEDecode", tiling="always"),
    "VAEEncode": partial(_staged, "StagehandVAEEncode"),
    "VAEEncodeTiled": partial(_staged, "StagehandVAEEncode", tiling="always"),
    "VAEDecodeAudio": partial(_staged, "StagehandVAEDecodeAudio"),
}
_NO_RULE = {
    r"(?i)(checkpoint|unet|clip|vae|diffusers|diffusion ?model|gguf|controlnet) ?loader": (
        "No rule says what its settings mean. To stage its model, replace it with a ModelConfig and a "
        "loader, or give its MODEL to a Stagehand Manage node."
    ),
    r"^(LoadDA3Model|OpticalFlowLoader|SAM3DBody_Loader|GLIGENLoader|PhotoMakerLoader)$": (
        "Stagehand has no loader for this kind of model, so ComfyUI manages it."
    ),
    r"^(SamplerCustom|VAE(De|En)code.+|CLIPTextEncode.+)$": (
        "It has no staged form, and works with Stagehand's models as it is."
    ),
    r"^workflow[>/]": "It is a group node. Convert it to nodes, and convert again.",
}

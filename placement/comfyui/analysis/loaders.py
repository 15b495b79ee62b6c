"""What Stagehand's Loader and ComfyUI's give."""

import os
from dataclasses import replace
from typing import Any

import folder_paths
import torch

from ...config import DTYPES, Limit, ModelConfig, Role, Stage, StageConfig, VramConfig, dtype_name
from ...errors import StagehandError
from ...planning.footprints import ComponentFootprint
from ...units import size_text
from ..loading import LOADER
from ..missing import Missing
from ..recipes import Built, Outputs, Recipe, assemble
from ..siting import names_of
from ..target import Target
from ..twins import twin_of
from ..units import whole
from .footprints import component_footprint, header_of, inspected, layer_extents
from .prompt import Node
from .reading import Reading
from .values import UNKNOWN, Guest, Loaded, Lora, Model

_ROLES = {"MODEL": Role.DIFFUSION, "CLIP": Role.TEXT_ENCODER, "VAE": Role.VAE}
_MODEL_FOLDERS = {
    "ckpt_name": "checkpoints",
    "unet_name": "diffusion_models",
    "clip_name": "text_encoders",
    "vae_name": "vae",
}
# By output type: the role, the folder, and the input that names the file.
GUESTS = {
    "CONTROL_NET": ("controlnet", "controlnet", "control_net_name"),
    "CLIP_VISION": ("clip_vision", "clip_vision", "clip_name"),
    "UPSCALE_MODEL": ("upscaler", "upscale_models", "model_name"),
    "LATENT_UPSCALE_MODEL": ("upscaler", "latent_upscale_models", "model_name"),
    "STYLE_MODEL": ("style_model", "style_models", "style_model_name"),
    "MODEL_PATCH": ("model_patch", "model_patches", "name"),
    "AUDIO_ENCODER": ("audio_encoder", "audio_encoders", "audio_encoder_name"),
}


def stagehand_loader(reading: Reading, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    if isinstance(limit := inputs.get("vram_limit"), Limit):
        reading.limits[node.id] = limit
    if "policy" in node.links:
        reading.policies[node.id] = node.links["policy"].node_id, inputs["policy"]
    configs, clip_type = inputs["model_configs"], inputs["clip_type"]
    if not isinstance(configs, tuple) or not isinstance(clip_type, str):
        return None
    try:
        outputs = _assemble(reading, reading.target, node, configs, clip_type)
    except StagehandError as error:
        raise error.prefixed(LOADER) from None
    build = tuple(
        part.build for each in outputs.values() if isinstance(each, tuple) for part in each[0].parts
    )
    reading.loaders[node.id] = Loaded(configs, build, [], {})
    return [
        each if isinstance(each, Missing) else _managed(reading, node, *each) for each in outputs.values()
    ]


def _managed(reading: Reading, node: Node, recipe: Recipe, twin: Built) -> Model:
    loaded, footprints = reading.loaders[node.id], []
    for unit in twin.units:
        footprint = reading.add_component(component_footprint(node.id, recipe, twin, unit, managed=True))
        parts = unit.parts_of(recipe.parts)
        reading.paths[footprint.id] = {part.file.config.path for part in parts}
        reading.extents[footprint.id] = layer_extents(recipe, twin, unit)
        loaded.aliases[footprint.id] = [
            name for part in parts for name in names_of(part.file, recipe.role, part.ids)
        ]
        footprints.append(footprint)
    loaded.footprints.extend(footprints)
    for part, built in zip(recipe.parts, twin.parts, strict=True):
        for note in (*part.notes, *built.notes):
            reading.warn(node, note.code, f"{part.component.title}: {note.message}.")
    return Model(footprints[0], recipe, twin, encoders=tuple(footprints) if len(footprints) > 1 else ())


def stock_loader(reading: Reading, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """ComfyUI's loaders build what a Loader with no VRAM Config builds."""
    named = [
        (_MODEL_FOLDERS[kind], inputs[name])
        for name in sorted(inputs)
        if (kind := name.rstrip("1234")) in _MODEL_FOLDERS
    ]
    paths = [listed_path(node, folder, name, must_exist=folder != "vae") for folder, name in named]
    if not all(paths):
        return None
    fp8 = DTYPES.get(str(inputs.get("weight_dtype")).removesuffix("_fast").replace("fp8", "float8"))
    target = reading.target
    on_cpu = inputs.get("device") == "cpu" or (
        node.outputs == ["CLIP"] and target.stock_text_device().type == "cpu"
    )
    settings = VramConfig(
        offload=StageConfig("cpu", fp8) if fp8 else StageConfig(),
        computation=StageConfig("cpu" if on_cpu else "auto"),
    )
    configs = tuple(
        ModelConfig(name, folder, str(path), settings)
        for (folder, name), path in zip(named, paths, strict=True)
    )
    try:
        outputs = _assemble(reading, target.without_policy(), node, configs, inputs.get("type", "auto"))
    except StagehandError:  # ComfyUI reads formats that Stagehand does not
        role = _ROLES[node.outputs[0]].value
        guest = _guest(reading, node, role, [str(path) for path in paths])
        _warn_of_overlap(reading, node, [guest.footprint])
        return [guest] * len(node.outputs)
    models = []
    for kind in node.outputs:
        output = outputs.get(_ROLES[kind]) if kind in _ROLES else None
        if isinstance(output, tuple):
            unit = whole(output[1].layers, output[0].parts)
            footprint = reading.add_component(component_footprint(node.id, *output, unit, managed=False))
            models.append(Model(footprint, replace(output[0], is_stock=True), output[1]))
        else:
            models.append(UNKNOWN)
    _warn_of_overlap(reading, node, [each.footprint for each in models if isinstance(each, Model)])
    return models


def lora_loader(reading: Reading, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    patched = [(inputs[name], inputs.get(f"strength_{name}")) for name in ("model", "clip") if name in inputs]
    path = listed_path(node, "loras", inputs["lora_name"])
    if path is None or all(strength == 0 for _, strength in patched):
        return [model for model, _ in patched]
    lora = Lora(_guest(reading, node, "lora", [path]).footprint, path)
    return [
        replace(each, loras=(*each.loras, lora)) if isinstance(each, Model) else each for each, _ in patched
    ]


def guest_loader(reading: Reading, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    role, folder, name = GUESTS[node.outputs[0]]
    path = listed_path(node, folder, inputs.get(name))
    return [_guest(reading, node, role, [path])] if path else None


def listed_path(node: Node, folder: str, name: Any, must_exist: bool = True) -> str | None:
    """Only a name from ComfyUI's own list leads to a file."""
    if not isinstance(name, str):
        return None
    path: str | None = (
        folder_paths.get_full_path(folder, name) if name in folder_paths.get_filename_list(folder) else None
    )
    if path is None and must_exist:
        raise StagehandError(
            f"{node.class_type}: there is no {name!r:.200} in ComfyUI's {folder} folder. Put the file there, "
            "or choose one from the list.",
            "missing_file",
        )
    return path


def _assemble(
    reading: Reading, target: Target, node: Node, configs: tuple[ModelConfig, ...], clip_type: str
) -> Outputs:
    reading.files.update(config.path for config in configs)
    files = [inspected(config) for config in dict.fromkeys(configs)]
    return assemble(files, clip_type, target, twin_of, node.id)


def _guest(reading: Reading, node: Node, role: str, paths: list[str]) -> Guest:
    reading.files.update(paths)
    size_bytes, dtype = 0, None
    for path in paths:
        if (file := header_of(path)) and file.header.entries:
            size_bytes += sum(entry.size_bytes for entry in file.header.entries.values())
            dtype = dtype_name(max(file.header.entries.values(), key=lambda entry: entry.size_bytes).dtype)
        else:
            size_bytes += os.path.getsize(path)
    main: torch.device = reading.target.machine.main
    title = " + ".join(map(os.path.basename, paths))
    dtypes = dict.fromkeys(Stage, dtype) if dtype else {}
    footprint = ComponentFootprint(
        f"{node.id}:{role}", role, title, node.id, size_bytes, False, main, None, dtypes
    )
    return Guest(reading.add_component(footprint), {"path": paths[0]})


def _warn_of_overlap(reading: Reading, node: Node, footprints: list[ComponentFootprint]) -> None:
    if footprints:
        size = size_text(sum(each.weight_bytes for each in footprints))
        reading.warn(
            node,
            "loader_overlap",
            f"{node.class_type} keeps {footprints[0].title} ({size}) in memory beside every other model "
            "for the whole run. A Stagehand Loader can let go of it.",
        )

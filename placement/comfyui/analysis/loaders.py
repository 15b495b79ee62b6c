"""What Stagehand's Loader and ComfyUI's give."""

import os
from dataclasses import replace
from typing import Any

import folder_paths
import torch

from ...config import DTYPES, Limit, ModelConfig, Part, Role, Tier, TierConfig, VramConfig, dtype_name
from ...errors import StagehandError
from ...planning.footprints import ComponentFootprint
from ...planning.rounding import FP8_DTYPES
from ...units import size_text
from ...weights.lent import LENT_PATH
from ..build.assembly import Outputs, assemble
from ..build.auxiliary_builders import LeftToComfyUI
from ..build.components import whole
from ..build.environment import Environment
from ..build.execution_device import names_of
from ..build.kind import ModelKind
from ..build.missing import Missing
from ..build.recipes import Built, Recipe
from ..build.taking_over import for_lent_weights
from ..build.twins import Twin
from ..models.kinds import AUXILIARY_KINDS, KIND_OF_SOCKET, KINDS
from ..models.loading import LOADER, MANAGED_ALREADY
from ..session.state import SESSION
from .prompt import Node
from .sizes import component_footprint, header_of, inspected, layer_extents
from .values import UNKNOWN, AuxiliaryModel, Loaded, Lora, Model
from .workload_builder import WorkloadBuilder

_MODEL_FOLDERS = {
    "ckpt_name": "checkpoints",
    "unet_name": "diffusion_models",
    "model_name": "diffusion_models",
    "clip_name": "text_encoders",
    "vae_name": "vae",
}
_GGUF_LISTS = {"diffusion_models": "unet_gguf", "text_encoders": "clip_gguf"}  # ComfyUI-GGUF's


def stagehand_loader(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    if isinstance(limit := inputs.get("vram_limit"), Limit):
        builder.limits[node.id] = limit
    if "policy" in node.links:
        builder.policies[node.id] = node.links["policy"].node_id, inputs["policy"]
    kind = AUXILIARY_KINDS.get(node.class_type)
    configs, clip_type = inputs["model_config" if kind else "model_configs"], inputs.get("clip_type", "auto")
    if not isinstance(configs, tuple) or not isinstance(clip_type, str):
        return None
    try:
        outputs = _assemble(builder, builder.environment, node, configs, clip_type, kind)
    except LeftToComfyUI as reason:
        builder.warn(node, reason.code, f"{reason}, so it is loaded as in stock.")
        return [_auxiliary(builder, node, Role.CONTROLNET.value, [configs[0].path])]
    except StagehandError as error:
        raise error.prefixed(LOADER) from None
    files = (file for each in outputs.values() if isinstance(each, tuple) for file in each[0].files)
    builder.loaders[node.id] = Loaded(configs, tuple(file.build_key for file in files), [], {})
    made = outputs.values()
    return [each if isinstance(each, Missing) else _managed(builder, node, each[0]) for each in made]


def manage(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """Plans a Loader of the other loader's file, beside that loader's copy in RAM."""
    model, settings = inputs["model"], inputs.get("vram_config") or VramConfig()
    if not isinstance(model, Model):
        return None
    if model.footprint.managed:
        if "vram_config" in inputs:
            raise StagehandError(MANAGED_ALREADY, "conflict")
        return [model]
    lent = model.twin.recipe.files[0].config
    if (fp8 := lent.vram_config.offload.dtype) in FP8_DTYPES:
        settings = replace(settings, offload=replace(settings.offload, dtype=fp8))
    config = replace(lent, vram_config=for_lent_weights(settings), part=Part.DIFFUSION)
    output = _assemble(builder, builder.environment, node, (config,), "auto")[KIND_OF_SOCKET["MODEL"]]
    assert isinstance(output, tuple)
    (file,) = output[0].files
    builder.loaders[node.id] = Loaded((config,), (file.build_key, str(file.device)), [], {})
    own = _managed(builder, node, output[0])
    builder.paths[own.footprint.id], builder.extents[own.footprint.id] = {LENT_PATH}, {}
    return [replace(model, footprint=own.footprint, twin=own.twin)]


def _managed(builder: WorkloadBuilder, node: Node, recipe: Recipe) -> Model:
    twin, loaded, footprints = Twin(recipe, SESSION.caches), builder.loaders[node.id], []
    role = recipe.kind.role
    for component in twin.built.components:
        footprint = builder.add_component(component_footprint(node.id, twin, component, managed=True))
        files = component.files_of(recipe.files)
        builder.paths[footprint.id] = {file.config.path for file in files}
        builder.extents[footprint.id] = layer_extents(twin, component)
        loaded.aliases[footprint.id] = [name for file in files for name in names_of(file, role, file.ids)]
        footprints.append(footprint)
    loaded.footprints.extend(footprints)
    for file, built in zip(recipe.files, twin.built.files, strict=True):
        for note in (*file.notes, *built.notes):
            builder.warn(node, note.code, f"{file.title}: {note.message}.")
    return Model(footprints[0], twin, encoders=tuple(footprints) if len(footprints) > 1 else ())


def stock_loader(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """Reads one of ComfyUI's loaders, which build what a Loader with no VRAM Config builds."""
    given = ((name.rstrip("1234"), inputs[name]) for name in sorted(inputs))
    named = [(_MODEL_FOLDERS[kind], value) for kind, value in given if kind in _MODEL_FOLDERS]
    paths = [listed_path(node, folder, name, must_exist=folder != "vae") for folder, name in named]
    if not all(paths):
        return None
    fp8 = DTYPES.get(str(inputs.get("weight_dtype")).removesuffix("_fast").replace("fp8", "float8"))
    environment = builder.environment
    is_cpu_clip = node.outputs == ["CLIP"] and environment.stock_text_device().type == "cpu"
    computation = TierConfig("cpu" if is_cpu_clip or inputs.get("device") == "cpu" else "auto")
    settings = VramConfig(TierConfig("cpu", fp8) if fp8 else TierConfig(), computation=computation)
    pairs = zip(named, paths, strict=True)
    configs = tuple(ModelConfig(name, folder, str(path), settings) for (folder, name), path in pairs)
    try:
        outputs = _assemble(builder, environment.without_policy(), node, configs, inputs.get("type", "auto"))
    except StagehandError:  # ComfyUI reads formats that Stagehand does not
        role = KIND_OF_SOCKET[node.outputs[0]].role.value
        auxiliary = _auxiliary(builder, node, role, [str(path) for path in paths])
        _warn_of_overlap(builder, node, [auxiliary.footprint])
        return [auxiliary] * len(node.outputs)
    models = []
    for socket in node.outputs:
        kind = KIND_OF_SOCKET[socket]
        if kind.stock_loader:  # a checkpoint's CLIP vision model, if it has one
            models.append(_stock_auxiliary(builder, node, kind, configs[0]) or UNKNOWN)
        else:
            models.append(
                _stock_model(builder, node, each[0]) if isinstance(each := outputs[kind], tuple) else UNKNOWN
            )
    _warn_of_overlap(builder, node, [each.footprint for each in models if isinstance(each, Model)])
    return models


def lora_loader(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    patched = [(inputs[name], inputs.get(f"strength_{name}")) for name in ("model", "clip") if name in inputs]
    path = listed_path(node, "loras", inputs["lora_name"])
    if path is None or all(strength == 0 for _, strength in patched):
        return [model for model, _ in patched]
    lora = lora_of(builder, node, path)
    return [replace(m, loras=(*m.loras, lora)) if isinstance(m, Model) else m for m, _ in patched]


def lora_of(builder: WorkloadBuilder, node: Node, path: str, number: int | None = None) -> Lora:
    """`number` tells apart the LoRAs of one node."""
    return Lora(_auxiliary(builder, node, "lora", [path], f":{number}" if number else "").footprint, path)


def stock_auxiliary_loader(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    kind = KIND_OF_SOCKET[node.outputs[0]]
    assert kind.stock_loader is not None
    name, folder = inputs.get(kind.stock_loader.input), kind.stock_loader.folder
    if (path := listed_path(node, folder, name)) is None:
        return None
    # A stock ControlNet needs no twin, since the run would have none to trace it by.
    config, is_control = ModelConfig(str(name), folder, path), kind.role is Role.CONTROLNET
    found = None if is_control else _stock_auxiliary(builder, node, kind, config)
    return [found or _auxiliary(builder, node, kind.role.value, [path])]


def _stock_auxiliary(
    builder: WorkloadBuilder, node: Node, kind: ModelKind, config: ModelConfig
) -> Model | None:
    try:
        output = _assemble(builder, builder.environment.without_policy(), node, (config,), "auto", kind)[kind]
    except StagehandError:
        return None
    return _stock_model(builder, node, output[0]) if isinstance(output, tuple) else None


def _stock_model(builder: WorkloadBuilder, node: Node, recipe: Recipe) -> Model:
    twin = Twin(replace(recipe, is_stock=True), SESSION.caches)
    footprint = component_footprint(node.id, twin, whole(twin.built.layers, twin.recipe.files), False)
    return Model(builder.add_component(footprint), twin)


def listed_path(node: Node, folder: str, name: Any, must_exist: bool = True) -> str | None:
    """The path of a name on ComfyUI's own list for that folder. No other name leads to a file."""
    if not isinstance(name, str):
        return None
    if name.endswith(".gguf") and _GGUF_LISTS.get(folder) in folder_paths.folder_names_and_paths:
        folder = _GGUF_LISTS[folder]
    is_listed = name in folder_paths.get_filename_list(folder)
    path: str | None = folder_paths.get_full_path(folder, name) if is_listed else None
    if path is None and must_exist:
        raise StagehandError(
            f"{node.title}: there is no {name!r:.200} in ComfyUI's {folder} folder. Put the file there, "
            "or choose one from the list.",
            "missing_file",
        )
    return path


def _assemble(
    builder: WorkloadBuilder,
    environment: Environment,
    node: Node,
    configs: tuple[ModelConfig, ...],
    clip_type: str,
    kind: ModelKind | None = None,
) -> Outputs:
    """Of one auxiliary kind, or else of the Loader's three."""
    builder.files.update(config.path for config in configs)
    files = []
    for config in dict.fromkeys(configs):
        try:
            files.append(inspected(config, kind.role if kind else None))
        except StagehandError as error:
            raise error.about(config) from None
    return assemble([kind] if kind else KINDS, files, clip_type, environment, twin_of, node.id)


def twin_of(recipe: Recipe) -> Built | None:
    return Twin(recipe, SESSION.caches).find_or_build()


def _auxiliary(
    builder: WorkloadBuilder, node: Node, role: str, paths: list[str], suffix: str = ""
) -> AuxiliaryModel:
    builder.files.update(paths)
    size_bytes, dtype = 0, None
    for path in paths:
        if (file := header_of(path)) and file.header.entries:
            size_bytes += sum(entry.size_bytes for entry in file.header.entries.values())
            dtype = dtype_name(max(file.header.entries.values(), key=lambda entry: entry.size_bytes).dtype)
        else:
            size_bytes += os.path.getsize(path)
    main: torch.device = builder.environment.machine.main
    title = " + ".join(map(os.path.basename, paths))
    dtypes = dict.fromkeys(Tier, dtype) if dtype else {}
    footprint = ComponentFootprint(
        f"{node.id}:{role}{suffix}", role, title, node.id, size_bytes, False, main, None, dtypes
    )
    return AuxiliaryModel(builder.add_component(footprint), paths[0])


def _warn_of_overlap(builder: WorkloadBuilder, node: Node, footprints: list[ComponentFootprint]) -> None:
    if footprints:
        size = size_text(sum(each.weight_bytes for each in footprints))
        cause = f"{node.title} keeps {footprints[0].title} ({size}) in memory beside every other model"
        builder.warn(
            node, "loader_overlap", f"{cause} for the whole run. A Stagehand Loader can let go of it."
        )

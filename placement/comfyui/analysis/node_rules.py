"""Which rule reads which node. A rule gives the node's outputs, or None if it cannot tell them."""

import logging
import re
from collections.abc import Callable
from typing import Any

import comfy.model_management as management

from ...errors import StagehandError
from ...planning.footprints import ReleaseStep
from ..build.missing import Missing
from ..models.kinds import KIND_OF_SOCKET, LOADER_NODES
from . import (
    generated_text,
    loaders,
    media,
    other_packs,
    samplers,
    step_counts,
    stock_sizes,
    video_nodes,
    weightless_nodes,
)
from .prompt import LORA_LOADERS, Node, upstream_paths
from .stand_ins import NotFollowed
from .unfollowed import add_unknown_stages, outputs_of_unfollowed
from .values import UNKNOWN, Model, unknown_conditioning
from .workload_builder import WorkloadBuilder

log = logging.getLogger(__name__)

Rule = Callable[[WorkloadBuilder, Node, dict[str, Any]], list[Any] | None]

_STOCK_LOADERS = re.compile(
    r"(ImageOnly|unCLIP)?CheckpointLoader(Simple)?|UNETLoader|(Dual|Triple|Quadruple)?CLIPLoader|VAELoader"
)


def outputs_of(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    steps_before, cause, outputs = len(builder.steps), "its sizes are only known once it runs", None
    try:
        _refuse_missing_models(node, inputs)
        rule = _rule_for(node)
        outputs = rule and rule(builder, node, inputs)
    except StagehandError as error:
        builder.add_fault(node, error)
        return [UNKNOWN] * len(node.outputs)
    except management.InterruptProcessingException:
        raise
    except NotFollowed as error:
        cause = str(error)
    except Exception as error:
        log.debug("Stagehand: could not follow %s.", node.name, exc_info=True)
        cause = f"following it failed with {error!r:.200}"
        builder.warn(node, "unknown_size", f"The sizes that {node.name} gives are not known: {cause}.")
    if outputs is None:
        if len(builder.steps) == steps_before:
            add_unknown_stages(builder, node, inputs, cause)
        outputs = outputs_of_unfollowed(builder, node, inputs)
    outputs = [*outputs, *[UNKNOWN] * len(node.outputs)]
    return [
        unknown_conditioning() if each is UNKNOWN and kind == "CONDITIONING" else each
        for each, kind in zip(outputs, node.outputs, strict=False)
    ]


def _settings(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """The nodes that only describe are simply run."""
    if any(value is UNKNOWN for value in inputs.values()):
        return None
    (value,) = node.run(inputs)
    builder.settings[node.id] = value[0] if node.class_type == "StagehandModelConfig" else value
    return [value]


def _release(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    everything = inputs.get("scope") == "all"
    paths = set() if everything else upstream_paths(builder.prompt.entry, node.id)
    released = (name for name, files in builder.paths.items() if everything or paths is None or files & paths)
    builder.steps.append(ReleaseStep(frozenset(released)))
    return [inputs["value"]]


def _select_device(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> None:
    """Its cached output would stay behind when the Policy moves the model."""
    is_ours = any(isinstance(each, Model) and each.footprint.managed for each in inputs.values())
    if is_ours and builder.environment.resolved.policy and inputs.get("device") != "default":
        raise StagehandError(
            f"{node.name} and the Policy both say where a model computes. Remove the node, and write an "
            "override in the Policy.",
            "conflict",
        )


_SETTINGS = ("VRAMConfig", "ModelConfig", "MergeModelConfigs", "VRAMLimit", "Policy")
_APPLYING_PATCHES = (
    "QwenImageDiffsynthControlnet",
    "ZImageFunControlnet",
    "USOStyleReference",
    "AnimaLLLiteApply",
    "WanUni3CControlnetApply",
)
_BY_NAME: dict[str, Rule] = {
    **{f"Stagehand{name}": _settings for name in _SETTINGS},
    **dict.fromkeys(LOADER_NODES, loaders.stagehand_loader),
    "StagehandManage": loaders.manage,
    "StagehandTextEncode": weightless_nodes.text_encode,
    "StagehandRelease": _release,
    **dict.fromkeys(("SelectModelDevice", "SelectCLIPDevice", "SelectVAEDevice"), _select_device),
    **dict.fromkeys(("TextGenerate", "TextGenerateLTX2Prompt"), generated_text.generate),
    **dict.fromkeys(LORA_LOADERS, loaders.lora_loader),
    **dict.fromkeys(("LoadImage", "LoadImageMask", "LoadImageOutput"), media.load_image),
    "LoadVideo": media.load_video,
    "LoadAudio": media.load_audio,
    "Video Slice": media.video_slice,
    "GetVideoComponents": media.video_components,
    "ImageUpscaleWithModel": media.upscale,
    **dict.fromkeys(_APPLYING_PATCHES, samplers.apply_patch),
    **dict.fromkeys(stock_sizes.KEEPING_SIZE, stock_sizes.same_size),
    "ImageStitch": stock_sizes.stitch,
    "WanCameraEmbedding": stock_sizes.camera,
    "ConditioningZeroOut": stock_sizes.zeroed,
    "WanInfiniteTalkToVideo": video_nodes.infinite_talk,
    "ARVideoI2V": video_nodes.first_frame_in_the_model,
    "GetICLoRAParameters": video_nodes.ic_lora_parameters,
    "PreviewAny": stock_sizes.as_text,
    "StringReplace": stock_sizes.replaced_text,
}


def _rule_for(node: Node) -> Rule | None:
    if node.class_type in _BY_NAME:
        return _BY_NAME[node.class_type]
    if weightless_nodes.runs_weightless(node):
        return weightless_nodes.run_weightless
    if node.class_type in other_packs.table():
        return other_packs.read
    takes, gives = {spec.type for spec in node.specs.values()}, node.outputs
    if takes & {"MODEL", "GUIDER"} and "latent_image" in node.specs and "LATENT" in gives:
        return samplers.sampler
    if gives == ["GUIDER"] and "MODEL" in takes:
        return samplers.guider
    if not node.is_stock or not gives:
        return None
    if "ContextWindows" in node.class_type:
        return samplers.context_windows
    if set(gives) == {"SIGMAS"} or gives == ["SAMPLER"]:
        return step_counts.schedule if "SIGMAS" in gives else step_counts.method
    if _STOCK_LOADERS.fullmatch(node.class_type):
        return loaders.stock_loader
    kind = KIND_OF_SOCKET.get(gives[0])
    if kind and kind.stock_loader and kind.stock_loader.input in node.specs:
        return loaders.stock_auxiliary_loader
    return samplers.apply_control if "CONTROL_NET" in takes and set(gives) == {"CONDITIONING"} else None


def _refuse_missing_models(node: Node, inputs: dict[str, Any]) -> None:
    """An optional input, or any of another pack's node, may well go unused."""
    for name, value in inputs.items():
        spec = node.specs.get(name)
        if isinstance(value, Missing) and spec and spec.required and spec.type in KIND_OF_SOCKET:
            is_lora = node.class_type == "LoraLoader"
            is_idle_lora = is_lora and inputs["strength_model"] == inputs["strength_clip"] == 0
            if (node.is_stock or node.class_type.startswith("Stagehand")) and not is_idle_lora:
                value.refuse()

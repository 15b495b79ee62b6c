"""What can still be said of a node that no rule reads."""

import re
from dataclasses import replace
from typing import Any

from ...config import Role
from ...tracing.outline import filled
from ..session.state import SESSION
from .prompt import Node
from .values import UNKNOWN, AuxiliaryModel, Model, controls_of, unknown_conditioning
from .workload_builder import WorkloadBuilder

_HARMLESS = re.compile(r"ModelSampling.*|CLIPSetLastLayer|T5TokenizerOptions|CFG(Norm|ZeroStar)|RescaleCFG")
_MODEL_FILE = re.compile(r".*\.(safetensors|sft|gguf|ckpt|pt2?|pth|bin|onnx)", re.IGNORECASE)
_MODELS = {"MODEL", "CLIP", "VAE", "CONTROL_NET", "CLIP_VISION", "UPSCALE_MODEL"}
# A node that takes the first type and gives one of the others is a stage of that kind.
_STAGES = (
    ("sample", ("MODEL", "GUIDER"), {"LATENT", "IMAGE"}),
    ("decode", ("VAE",), {"IMAGE", "AUDIO"}),
    ("vae_encode", ("VAE",), {"LATENT", "CONDITIONING"}),
    ("encode", ("CLIP",), {"CONDITIONING", "STRING"}),
    ("vision", ("CLIP_VISION",), {"CLIP_VISION_OUTPUT", "CONDITIONING"}),
    ("vision", ("MOGE_MODEL", "BACKGROUND_REMOVAL"), {"MOGE_GEOMETRY", "MASK"}),
    ("style", ("STYLE_MODEL",), {"CONDITIONING"}),
    ("audio_encode", ("AUDIO_ENCODER",), {"AUDIO_ENCODER_OUTPUT"}),
    ("upscale", ("UPSCALE_MODEL", "LATENT_UPSCALE_MODEL"), {"IMAGE", "LATENT"}),
)


def add_unknown_stages(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any], cause: str) -> None:
    """A node that gives its model again only passes it on, unless it has a sampler's steps too."""
    used = set()
    for kind, takes, gives in _STAGES:
        for name, value in inputs.items():
            taken = node.specs[name].type if name in node.specs else None
            is_passed_on = taken in node.outputs and not (kind == "sample" and "denoise" in inputs)
            if taken in takes and gives & set(node.outputs) and name not in used and not is_passed_on:
                used.add(name)
                builder.add_unknown_stage(node, kind, getattr(value, "model", value), cause)


def outputs_of_unfollowed(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    outputs = [passed_on(node, kind, inputs) for kind in node.outputs]
    files = [
        each
        for each in node.constants.values()
        if isinstance(each, str) and _MODEL_FILE.fullmatch(each[-200:])
    ]
    if files or (not node.links and _MODELS.intersection(node.outputs)):
        builder.warn_of_uncounted(node, f"{files[0]:.200}" if files else "a model")

    builder.unfollowed[node.id] = signature = builder.signatures[node.id]
    if (seen := SESSION.seen_outputs.get(signature)) is None:
        return outputs
    builder.guessed.add(node.id)
    builder.warn(
        node, "last_run_size", f"{node.name} is taken to give the sizes that it gave in its last run."
    )
    with builder.weightless(node):
        remembered = list(map(filled, seen))
    for index, (value, passed) in enumerate(zip(remembered, outputs, strict=False)):
        for _, options in value if isinstance(value, list) else ():
            options["control"] = controls_of(passed) or None
        outputs[index] = passed if value is None else value
    return outputs


def passed_on(node: Node, kind: str, inputs: dict[str, Any]) -> Any:
    """A node that takes one model and gives one of that type is taken to patch it."""
    same = [value for name, value in inputs.items() if name in node.specs and node.specs[name].type == kind]
    if kind == "CONDITIONING":
        return unknown_conditioning(tuple(auxiliary for each in same for auxiliary in controls_of(each)))
    if same and isinstance(same[0], Model):
        if kind not in ("MODEL", "CLIP", "VAE") or (node.is_stock and _HARMLESS.fullmatch(node.class_type)):
            return same[0]
        patches = (each for each in inputs.values() if _is_model_patch(each))
        companions = (*same[0].companions, *patches)
        return replace(same[0], patched_by=(*same[0].patched_by, node), companions=companions)
    return same[0] if same and isinstance(same[0], AuxiliaryModel) else UNKNOWN


def _is_model_patch(value: Any) -> bool:
    return isinstance(value, Model | AuxiliaryModel) and value.footprint.role == Role.MODEL_PATCH.value

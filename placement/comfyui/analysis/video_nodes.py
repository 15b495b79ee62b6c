"""ComfyUI's video nodes that read or patch the diffusion model, and so cannot run on weightless tensors."""

from typing import Any

from ...weights.file import WeightFile
from ..compat import call_stock
from ..session.state import SESSION
from .prompt import Node
from .unfollowed import passed_on
from .values import Model
from .weightless_nodes import weightless_inputs
from .workload_builder import WorkloadBuilder

_SIZE = ("width", "height", "length")
_DOWNSCALE = "reference_downscale_factor"


def infinite_talk(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """Its conditioning and latent are those of plain image-to-video. The sound goes into a patch."""
    names = (*_SIZE, "positive", "negative", "vae", "start_image", "clip_vision_output")
    given, is_complete = weightless_inputs(builder, node, {n: inputs[n] for n in names if n in inputs})
    if not is_complete:
        return None
    with builder.weightless(node):
        results = call_stock("WanImageToVideo", batch_size=1, **given)
    repeated_frames = inputs["motion_frame_count"] if "previous_frames" in inputs else 0
    return [passed_on(node, "MODEL", inputs), *results, repeated_frames]


def first_frame_in_the_model(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    given, _ = weightless_inputs(
        builder, node, {name: inputs[name] for name in (*_SIZE, "batch_size", "vae")}
    )
    frame = builder.counted_already((1, given["height"], given["width"], 3))
    with builder.weightless(node):
        given.pop("vae").encode(frame)
        return [passed_on(node, "MODEL", inputs), *call_stock("EmptyHunyuanLatentVideo", **given)]


def ic_lora_parameters(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """They are in the metadata of the model's last LoRA."""
    if not isinstance(model := inputs["iclora_model"], Model):
        return None
    files = [WeightFile(each.path, each.footprint.title, SESSION.caches) for each in model.loras[-1:]]
    metadata = {key: value for each in files for key, value in (each.header.metadata or {}).items()}
    return [{_DOWNSCALE: next((value for key, value in metadata.items() if key.endswith(_DOWNSCALE)), 1)}]

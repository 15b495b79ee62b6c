"""Pictures and videos from files, and the models that look at pictures or enlarge them."""

import math
import os
from typing import Any

import folder_paths
import torch
from PIL import Image

from ...caches import CacheId
from ...errors import StagehandError
from ...planning.footprints import Way
from ...planning.wording import picture_text
from ...tracing.outline import Record
from ...tracing.weightless import NoRandomness, apart
from ...weights.deferring import deferring, placeholders
from ...weights.placeholder import Cell, Placeholder
from ...weights.source import Zeros
from ..estimate.passes import PassFootprint, by_formula, float_bytes
from ..session.state import SESSION
from .prompt import Node
from .sizes import header_of, identity
from .values import UNKNOWN, AuxiliaryModel
from .workload_builder import WorkloadBuilder

_SCALES = CacheId[int](32)
_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)
_UPSCALE_TILE_PIXELS = 512 * 512
_UPSCALE_BYTES_PER_VALUE = 384 * 4  # ComfyUI's estimate, for each value of a tile and unit of scale
_VISION_BYTES_PER_VALUE = 64  # of the hidden state; a layer holds about sixteen of them in float32


def load_image(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    if (path := _input_path(builder, node, inputs["image"])) is None:
        return None
    with Image.open(path) as image:
        # A PNG may keep its EXIF data behind the pixels, and asking for it decodes them.
        has_exif = image.format != "PNG" or "exif" in image.info
        is_turned = has_exif and image.getexif().get(_ORIENTATION) in _TURNED
        width, height = image.size[::-1] if is_turned else image.size
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        has_alpha = "A" in image.getbands() or "transparency" in image.info
    if node.outputs == ["MASK"]:
        return [builder.picture(node, (1, height, width))]
    mask_shape = (frames, height, width) if has_alpha else (frames, 64, 64)
    return [builder.picture(node, (frames, height, width, 3)), builder.picture(node, mask_shape)]


def load_video(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    import av

    if (path := _input_path(builder, node, inputs["file"])) is None:
        return None
    # As an open file, so that a playlist cannot lead to other files or hosts.
    with open(path, "rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
        stream = container.streams.video[0]
        rate = float(stream.average_rate or 0)
        frames = stream.frames or round(rate * (getattr(container, "duration", 0) or 0) / av.time_base)
        return [Record(shape=(frames, stream.height, stream.width, 3), rate=rate)] if frames else None


def video_components(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    if not isinstance(video := inputs["video"], Record):
        return None
    known = {"IMAGE": builder.picture(node, video["shape"]), "FLOAT": video["rate"]}
    return [known.get(kind, UNKNOWN) for kind in node.outputs]


def upscale(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    model, image = inputs["upscale_model"], inputs["image"]
    if not isinstance(model, AuxiliaryModel) or not isinstance(image, torch.Tensor):
        return None
    scale = SESSION.caches[_SCALES].get_or_make(identity(model.path), lambda: _scale_of(model.path))
    frames, height, width, channels = image.shape
    shape = (frames, height * scale, width * scale, channels)
    tile_bytes = min(height * width, _UPSCALE_TILE_PIXELS) * channels * scale * _UPSCALE_BYTES_PER_VALUE
    result_bytes, title = float_bytes(shape), f"Upscaling to {picture_text(*shape[:3])}"
    working = by_formula(tile_bytes + float_bytes(image.shape), Way.WHOLE, result_bytes, 2 * result_bytes)
    builder.add_stage(node, PassFootprint("upscale", title, [working]), model)
    return [builder.counted_already(shape)]


def vision_encode(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    model, image = inputs["clip_vision"], inputs["image"]
    file = header_of(model.path) if isinstance(model, AuxiliaryModel) else None
    positions = file and file.header.entries.get("vision_model.embeddings.position_embedding.weight")
    if not file or not positions or not isinstance(image, torch.Tensor):
        return None
    hidden = (image.shape[0], *positions.shape)
    projection = file.header.entries.get("visual_projection.weight", positions).shape
    working = by_formula(math.prod(hidden) * _VISION_BYTES_PER_VALUE, Way.WHOLE, 2 * float_bytes(hidden), 0)
    builder.add_stage(node, PassFootprint("vision", "Encoding a picture with CLIP vision", [working]), model)
    states = dict.fromkeys(
        ("last_hidden_state", "penultimate_hidden_states"), builder.counted_already(hidden)
    )
    embeds = builder.counted_already((hidden[0], projection[0]))
    return [Record(**states, image_embeds=embeds, mm_projected=None)]


def _input_path(builder: WorkloadBuilder, node: Node, name: Any) -> str | None:
    """A name may have subfolders, but never leads out of ComfyUI's input, output or temp folder."""
    if not isinstance(name, str):
        return None
    bare, folder = folder_paths.annotated_filepath(name)
    folder = os.path.abspath(folder or folder_paths.get_input_directory())
    path = os.path.abspath(os.path.join(folder, bare))
    if not path.startswith(os.path.join(folder, "")):
        return None
    if not os.path.isfile(path):
        cause = f"{node.title}: there is no {name!r:.200} among ComfyUI's inputs."
        raise StagehandError(f"{cause} Upload it, or choose another.", "missing_input")
    builder.files.add(path)
    return path


def _scale_of(path: str) -> int:
    """By spandrel's detection, as the stock loader does it."""
    import spandrel

    with apart(), NoRandomness():
        if file := header_of(path):
            weights: Any = placeholders(file)
        else:
            weights = _as_placeholders(torch.load(path, map_location="meta", weights_only=True))
        with deferring():
            return int(spandrel.ModelLoader().load_from_state_dict(weights).scale)


def _as_placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_placeholders(each) for key, each in value.items()}
    return Placeholder(Cell(Zeros(value.shape, value.dtype))) if isinstance(value, torch.Tensor) else value

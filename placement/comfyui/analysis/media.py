"""Pictures, videos and sound from files, and the models that enlarge them."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import comfy.utils
import folder_paths
import torch
from PIL import Image

from ...devices.machine import CPU
from ...errors import StagehandError
from ...planning.wording import picture_text
from ...tracing.outline import Record
from ..estimate.model_calls import ModelCall
from ..estimate.passes import describe_pass, float_bytes
from .prompt import Node
from .values import UNKNOWN, Model
from .workload_builder import WorkloadBuilder

_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)
_MICROSECONDS = 1_000_000
_UPSCALE_TILE, _UPSCALE_OVERLAP = 512, 32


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
    if (path := _input_path(builder, node, inputs["file"])) is None:
        return None
    with _opened(path) as container:
        stream = container.streams.video[0]
        rate = float(stream.average_rate or 0)
        frames = stream.frames or round(rate * _seconds(container))
        sound = _sound_of(container) if container.streams.audio else None
        return (
            [Record(shape=(frames, stream.height, stream.width, 3), rate=rate, sound=sound)]
            if frames
            else None
        )


def load_audio(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    if (path := _input_path(builder, node, inputs["audio"])) is None:
        return None
    with _opened(path) as container:
        shape, rate = _sound_of(container)
    return [{"waveform": builder.picture(node, shape), "sample_rate": rate}] if shape[-1] else None


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """As an open file, so that a playlist cannot lead to other files or hosts."""
    import av

    with open(path, "rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
        yield container


def _sound_of(container: Any) -> tuple[tuple[int, int, int], int]:
    """The shape of its waveform, and its sample rate."""
    stream = container.streams.audio[0]
    return (1, stream.channels, round(_seconds(container) * stream.rate)), stream.rate


def _seconds(container: Any) -> float:
    return (container.duration or 0) / _MICROSECONDS


def video_slice(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    video, start, duration = (inputs[name] for name in ("video", "start_time", "duration"))
    if not isinstance(video, Record) or start is UNKNOWN or duration is UNKNOWN or not video["rate"]:
        return None
    frames, *frame = video["shape"]
    whole = frames / video["rate"]
    left = min(-start, whole) if start < 0 else whole - start
    seconds = min(left, duration or left)
    if seconds <= 0:
        return None
    sound = video["sound"]
    sound = sound and ((*sound[0][:2], round(seconds * sound[1])), sound[1])
    shape = (min(frames, math.ceil(seconds * video["rate"])), *frame)
    return [Record(shape=shape, rate=video["rate"], sound=sound)]


def video_components(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    if not isinstance(video := inputs["video"], Record):
        return None
    known = {"IMAGE": builder.picture(node, video["shape"]), "FLOAT": video["rate"]}
    if sound := video["sound"]:
        known["AUDIO"] = {"waveform": builder.picture(node, sound[0]), "sample_rate": sound[1]}
    return [known.get(kind, UNKNOWN) for kind in node.outputs]


def upscale(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """The stock node has the whole picture on the device, and gives the model one tile at a time."""
    model, image = inputs["upscale_model"], inputs["image"]
    if not isinstance(model, Model) or not isinstance(image, torch.Tensor):
        return None
    frames, height, width, channels = image.shape
    scale = int(model.twin.built.stock.scale)
    shape = (frames, height * scale, width * scale, channels)
    tile = builder.counted_already(
        (1, min(channels, 3), min(height, _UPSCALE_TILE), min(width, _UPSCALE_TILE))
    )
    footprint = describe_pass(model.twin, model.footprint.device, ModelCall.of((tile,), {}))
    one, result_bytes = next(iter(footprint.ways)), float_bytes(shape)
    image_bytes = 0 if model.footprint.device == CPU else float_bytes(image.shape)
    blending_bytes = 2 * float_bytes(shape[1:])  # a sum and its weights, for one picture at a time
    working = replace(
        one,
        peak=one.peak.plus(image_bytes),
        layers=one.layers and {name: peak.plus(image_bytes) for name, peak in one.layers.items()},
        result_bytes=result_bytes,
        host_bytes=2 * result_bytes + blending_bytes,
        filling_bytes=result_bytes + blending_bytes,
    )
    tiles = frames * comfy.utils.get_tiled_scale_steps(
        width, height, _UPSCALE_TILE, _UPSCALE_TILE, _UPSCALE_OVERLAP
    )
    title = f"Upscaling to {picture_text(*shape[:3])}"
    builder.add_stage(node, replace(footprint, title=title, ways=[working]), model, steps=tiles)
    return [builder.counted_already(shape)]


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

"""This ComfyUI, as conversion sees it."""

from collections.abc import Sequence
from functools import cache, partial

import nodes

from ...config import ModelConfig, Part
from ...conversion.absent_loaders import absent_shape
from ...conversion.shapes import Install, Shape
from ...devices.machine import CPU
from ...errors import StagehandError
from ...planning.resolved_policy import ResolvedPolicy
from ..build.assembly import assemble
from ..build.environment import Environment
from ..memory import survey
from ..models.kinds import KIND_OF_SOCKET, KINDS
from ..session.state import SESSION
from .loaders import twin_of
from .sizes import inspected


def this_install() -> Install:
    @cache  # a loader lists its folder each time
    def shape_of(class_type: str) -> Shape | None:
        node_class = nodes.NODE_CLASS_MAPPINGS.get(class_type)
        return Shape.of(node_class) if node_class else absent_shape(class_type, shape_of)

    machine = survey()
    environment = Environment(ResolvedPolicy.of(machine), is_live=True)
    multiplies_fp8 = machine.main != CPU and environment.multiplies_fp8(machine.main)
    clip_type_of = partial(_clip_type_of, environment)
    return Install(shape_of, multiplies_fp8, folder_of=_folder_of, clip_type_of=clip_type_of)


def _folder_of(name: str, folder: str) -> str | None:
    try:
        return SESSION.folders.find(name, folder)[0]
    except StagehandError:
        return None


def _clip_type_of(environment: Environment, files: Sequence[tuple[str, str, str]]) -> str | None:
    try:
        configs = [
            ModelConfig(name, *SESSION.folders.find(name, folder), part=Part(part))
            for name, folder, part in files
        ]
        outputs = assemble(KINDS, list(map(inspected, configs)), "auto", environment, twin_of, "")
    except (StagehandError, ValueError):
        return None
    clip = outputs[KIND_OF_SOCKET["CLIP"]]
    return clip[0].clip_type.name.lower() if isinstance(clip, tuple) else None

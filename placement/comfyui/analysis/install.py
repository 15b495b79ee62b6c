"""This ComfyUI, as conversion sees it."""

from functools import cache

import nodes

from ...conversion.absent_loaders import absent_shape
from ...conversion.shapes import Install, Shape
from ...devices.machine import CPU
from ...planning.resolved_policy import ResolvedPolicy
from ..build.environment import Environment
from ..memory import survey


def this_install() -> Install:
    @cache  # a loader lists its folder each time
    def shape_of(class_type: str) -> Shape | None:
        node_class = nodes.NODE_CLASS_MAPPINGS.get(class_type)
        return Shape.of(node_class) if node_class else absent_shape(class_type, shape_of)

    machine = survey()
    environment = Environment(ResolvedPolicy.of(machine), is_live=True)
    return Install(shape_of, machine.main != CPU and environment.multiplies_fp8(machine.main))

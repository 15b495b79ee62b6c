"""This ComfyUI, as conversion sees it."""

from functools import cache

import nodes

from ..conversion.shapes import Install, Shape
from ..planning.roster import Roster
from .memory import survey
from .target import Target


def this_install() -> Install:
    @cache  # a loader lists its folder each time
    def shape_of(class_type: str) -> Shape | None:
        node_class = nodes.NODE_CLASS_MAPPINGS.get(class_type)
        return node_class and Shape.of(node_class)

    machine = survey()
    has_card = machine.main.type != "cpu"
    return Install(
        shape_of, has_card and Target(Roster.of(machine), is_live=True).multiplies_fp8(machine.main)
    )

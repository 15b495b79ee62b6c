"""What a run's later stages will read from their files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

from ..planning.plan import Plan
from ..runtime.residency import Residency
from ..weights.file import Extent

LayerExtents = Mapping[str, Sequence[Extent]]  # where a component's weights lie, by the layers' names


@dataclass(frozen=True)
class Upcoming:
    node_id: str
    paths: frozenset[str]
    extents: LayerExtents


def upcoming_of(
    plan: Plan, paths: Mapping[str, set[str]], extents: Mapping[str, LayerExtents]
) -> list[Upcoming]:
    """The stages that are sure to come, in the plan's order. The mappings go by component."""
    stages = (stage.footprint for stage in plan.stages)
    return [
        Upcoming(stage.node_id, frozenset(paths[name]), extents[name])
        for stage in stages
        for name in stage.components[:1]
        if stage.certain and name in extents
    ]


def unread_after(node_id: str, stages: Sequence[Upcoming], models: Sequence[Residency]) -> Iterator[Extent]:
    """For the stages from that node's on, the weights that no model holds."""
    first = next((index for index, stage in enumerate(stages) if stage.node_id == node_id), len(stages))
    for stage in {id(each.extents): each for each in stages[first:]}.values():
        of_file = (model for model in models if any(file.path in stage.paths for file in model.files))
        held = {layer.name for model in of_file for layer in compress(model.layers, model.holders())}
        for name, extents in stage.extents.items():
            yield from () if name in held else extents

"""The little that a queued prompt's run needs of its plan."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import torch

from ...config import Limit, ModelConfig
from ...planning.footprints import OtherCards, WorkingMemory
from ...planning.idle_layers import never_loaded
from ...planning.plan import Plan
from ...policy import Policy
from ...runtime.read_ahead import joined
from ...runtime.residency import Residency
from ...weights.file import Extent
from ..build.execution_device import DeviceChoice

# By node and kind: the peaks and the working memory of stages that are not planned again as they start.
StockStages = Mapping[tuple[str, str], tuple[Mapping[torch.device, int], WorkingMemory]]


LayerExtents = Mapping[str, Sequence[Extent]]  # where a component's weights lie, by the layers' names


@dataclass(frozen=True)
class Upcoming:
    """What a stage will read from its files."""

    node_id: str
    paths: frozenset[str]
    extents: LayerExtents
    idle_layers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class QueuedPlan:
    policy: Policy | None = None
    execution_devices: Mapping[str, torch.device] = field(default_factory=dict)  # by component id
    # By Loader. It changes when the Policy needs another build, such as for a card without bfloat16.
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    choices: Mapping[Hashable, DeviceChoice] = field(default_factory=dict)  # by `model_key`
    keys: Mapping[str, Hashable] = field(default_factory=dict)  # each component's `model_key`, by its id
    other_cards: Mapping[Hashable, OtherCards] = field(default_factory=dict)  # by `model_key`
    limit: Limit = field(default_factory=Limit)
    stock_stages: StockStages = field(default_factory=dict)
    upcoming: Sequence[Upcoming] = ()
    unfollowed: Mapping[str, str] = field(default_factory=dict)  # the signatures of such nodes, by id
    is_forced: bool = False  # no stage is refused for memory

    def fingerprint(self, loader_id: str) -> str:
        """A Loader's fingerprint. One that the plan could not follow changes with the Policy."""
        return self.fingerprints.get(loader_id, repr(self.policy) if self.policy else "")


def model_key(configs: Sequence[ModelConfig], fingerprint: str, component_id: str) -> Hashable:
    """Names a component by what its Loader was given, since ComfyUI reuses an output under any node id."""
    return tuple(configs), fingerprint, component_id.rpartition(":")[2]


def stock_stages_of(plan: Plan) -> StockStages:
    managed = {each.footprint.id for each in plan.components if each.footprint.managed}
    return {
        (stage.footprint.node_id, stage.footprint.kind): (
            {device: usage.peak_bytes for device, usage in stage.usage.items()},
            WorkingMemory(stage.working.estimate, stage.working.way),
        )
        for stage in plan.stages
        if not managed.intersection(stage.footprint.components)
    }


def upcoming_of(
    plan: Plan, paths: Mapping[str, set[str]], extents: Mapping[str, LayerExtents]
) -> list[Upcoming]:
    """The stages that are sure to come, in the plan's order. The mappings go by component."""
    stages = (stage.footprint for stage in plan.stages)
    return [
        Upcoming(
            stage.node_id,
            frozenset(paths[name]),
            extents[name],
            never_loaded(stage.layers, stage.idle_layers),
        )
        for stage in stages
        for name in stage.components[:1]
        if stage.certain and name in extents
    ]


def unread_after(node_id: str, stages: Sequence[Upcoming], models: Sequence[Residency]) -> Iterator[Extent]:
    """For the stages from that node's on, the weights that no model holds."""
    first = next((index for index, stage in enumerate(stages) if stage.node_id == node_id), len(stages))
    for stage in {(id(each.extents), each.idle_layers): each for each in stages[first:]}.values():
        of_file = (model for model in models if any(file.path in stage.paths for file in model.files))
        held = {layer.name for model in of_file for layer in compress(model.layers, model.copy_devices())}
        unread = stage.extents.keys() - held - stage.idle_layers
        yield from joined(extent for name in unread for extent in stage.extents[name])

"""What the planner answers, and its JSON form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ..config import MAIN_ROLES, Keyword, Limit, Tier
from ..devices.machine import Machine
from ..errors import MEMORY_CODES, Finding, status_of
from ..units import mb
from .cost import Traffic
from .footprints import CardUse, ComponentFootprint, StageFootprint, TierDevice, Way, WorkingMemory
from .timing import Duration, total_of
from .verdict import Verdict, worst


@dataclass(frozen=True)
class Usage:
    """One device at a stage's peak."""

    weight_bytes: Mapping[str, int]  # by component
    working_bytes: int
    allowance_bytes: int
    result_bytes: int  # of earlier nodes, in ComfyUI's cache
    budget_bytes: int  # the most that may be used

    @property
    def peak_bytes(self) -> int:
        return sum(self.weight_bytes.values()) + self.working_bytes + self.allowance_bytes + self.result_bytes


@dataclass(frozen=True)
class Eviction:
    component: str
    device: torch.device
    size_bytes: int


@dataclass(frozen=True)
class PlannedStage:
    footprint: StageFootprint
    working: WorkingMemory
    usage: Mapping[torch.device, Usage]
    streamed_bytes: int
    evictions: tuple[Eviction, ...]
    traffic: Traffic
    verdict: Verdict
    duration: Duration | None
    card_use: CardUse | None = None  # if other cards compute


@dataclass(frozen=True)
class PlannedComponent:
    footprint: ComponentFootprint
    tiers: Mapping[Tier, TierDevice]  # with `auto` decided: where most of it is
    reason: str
    card_bytes: Mapping[torch.device, int] = field(default_factory=dict)  # of its weights, during its stage


@dataclass(frozen=True)
class Change:
    node_id: str
    input: str
    value: Any
    class_type: str | None = None  # of a node that is to be added

    def to_json(self) -> dict[str, Any]:
        return {name: each for name, each in asdict(self).items() if name != "class_type" or each}


@dataclass(frozen=True)
class Advice:
    message: str
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Plan:
    machine: Machine
    limit: Limit
    components: tuple[PlannedComponent, ...]
    stages: tuple[PlannedStage, ...]
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    is_complete: bool = True  # as the workload's
    advice: tuple[Advice, ...] = ()

    @property
    def valid(self) -> bool:
        return not self.blockers

    @property
    def status(self) -> str:
        return status_of(self.blockers)

    @property
    def verdict(self) -> Verdict:
        whole = Verdict.BLOCKED if self.blockers else Verdict.FITS if self.is_complete else Verdict.UNKNOWN
        return worst([whole, *(stage.verdict for stage in self.stages)])

    @property
    def duration(self) -> Duration | None:
        return total_of(stage.duration for stage in self.stages) if self.valid and self.is_complete else None

    def to_json(self) -> dict[str, Any]:
        roles = {role.value for role in MAIN_ROLES}
        models = [each.footprint for each in self.components if each.footprint.role in roles]
        return {
            "verdict": self.verdict.value,
            **_time_json(self.duration),
            "advice": [
                {"message": each.message, "changes": list(map(Change.to_json, each.changes))}
                for each in self.advice
            ],
            "valid": self.valid,
            "status": self.status,
            "forceable": not self.valid and all(each.code in MEMORY_CODES for each in self.blockers),
            "blockers": [asdict(each) for each in self.blockers],
            "warnings": [asdict(each) for each in self.warnings],
            "components": [self._component_json(each) for each in self.components],
            "stages": [self._stage_json(each) for each in self.stages],
            "summary": {"staged": bool(models) and all(model.managed for model in models)},
        }

    def _id(self, device: TierDevice) -> str:
        return device.value if isinstance(device, Keyword) else self.machine.id_of(device)

    def _component_json(self, component: PlannedComponent) -> dict[str, Any]:
        footprint = component.footprint
        on_cards = {self._id(card): mb(size) for card, size in component.card_bytes.items()}
        return {
            "id": footprint.id,
            "role": footprint.role,
            "title": footprint.title,
            "weights_mb": mb(footprint.weight_bytes),
            "managed": footprint.managed,
            "device": self._id(footprint.device),
            **({"devices": on_cards} if on_cards.keys() - {self._id(footprint.device)} else {}),
            "stages": {
                tier.value: {"device": self._id(device), "dtype": footprint.dtypes.get(tier)}
                for tier, device in component.tiers.items()
            },
            "reason": component.reason,
        }

    def _stage_json(self, stage: PlannedStage) -> dict[str, Any]:
        footprint, size = stage.footprint, stage.working.piece_size
        return {
            "node_id": footprint.node_id,
            "kind": footprint.kind,
            "title": footprint.title,
            "verdict": stage.verdict.value,
            **_time_json(stage.duration),
            "components": [*footprint.components, *footprint.loras],
            "peak_mb": {self._id(device): mb(usage.peak_bytes) for device, usage in stage.usage.items()},
            "parts_mb": {
                self._id(device): {
                    "weights": {name: mb(size) for name, size in usage.weight_bytes.items()},
                    "working": mb(usage.working_bytes),
                    "allowance": mb(usage.allowance_bytes),
                    "results": mb(usage.result_bytes),
                    "budget": mb(usage.budget_bytes),
                }
                for device, usage in stage.usage.items()
            },
            "streamed_mb": mb(stage.streamed_bytes),
            "tiled": stage.working.way in (Way.BANDED, Way.TILED),
            "way": stage.working.way.value,
            "piece": size and dict(zip(("frames", "height", "width"), size, strict=True)),
            "card_use": stage.card_use and stage.card_use.value,
            "slice_tokens": stage.working.slice_tokens,
            "estimate": stage.working.estimate.value,
            "evicts": [
                {"component": each.component, "device": self._id(each.device), "mb": mb(each.size_bytes)}
                for each in stage.evictions
            ],
        }


def _time_json(duration: Duration | None) -> dict[str, Any]:
    if duration is None or duration.source is None:
        return dict.fromkeys(("seconds", "bound", "rates"))
    return {
        "seconds": round(duration.seconds, 2),
        "bound": duration.bottleneck.value,
        "rates": duration.source.value,
    }

"""What the planner is given: how large things are, with nothing said about where they go."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch

from ..config import Keyword, Limit, Tier
from ..devices.machine import CPU
from ..errors import Finding
from ..measures import Call, Peak, Spill

TierDevice = torch.device | Keyword


@dataclass(frozen=True)
class TierDevices:
    """The devices of the three tiers in which a file's weights wait."""

    offload: TierDevice
    onload: TierDevice
    preparing: TierDevice
    # Cards that take what an automatic onload has no RAM for.
    lenders: tuple[torch.device, ...] = field(default=(), kw_only=True)

    def moved(self, old: torch.device, new: torch.device) -> TierDevices:
        tiers = (self.offload, self.onload, self.preparing)
        offload, onload, preparing = (new if tier_device == old else tier_device for tier_device in tiers)
        return TierDevices(offload, onload, preparing, lenders=self.lenders)

    def without_ram(self) -> TierDevices:
        """For a second instance of a model, which streams from the first one's copy."""
        return TierDevices(
            Keyword.DISK if self.offload == CPU else self.offload, Keyword.DISK, self.preparing
        )

    def is_on_another_card(self, compute: torch.device) -> bool:
        """Whether onload names one. It takes what it has room for, and RAM or the file the rest."""
        return isinstance(self.onload, torch.device) and compute != self.onload != CPU

    @property
    def may_wait_in_ram(self) -> bool:
        return Keyword.DISK not in (self.offload, self.onload)


@dataclass(frozen=True)
class LayerFootprint:
    name: str
    title: str  # of its file
    tiers: TierDevices
    held_bytes: int
    resident_bytes: int  # on the compute device, where it is held with its patches merged
    cast_bytes: int = 0  # for a copy in the dtype that its module has
    wide_bytes: int = 0  # on the CPU, for a float32 copy that ComfyUI would otherwise make
    unpack_bytes: int = 0  # for unpacking GGUF's blocks
    merge_bytes: int = 0  # for merging its patches
    borrows: bool = True  # may be streamed through the arena
    fixture: bool = False  # too small to be worth streaming
    prefers_ram: bool = False  # under `auto`, a copy in RAM saves reading the file again
    merges_once: bool = True  # if it is resident; a packed layer is merged for every call
    waits_merged: bool = False  # its patches are merged once even if it waits on another device
    is_table: bool = False  # of embeddings
    by_rows: bool = False  # a call takes a few of its rows, wherever it is

    def bytes_on(self, device: torch.device, compute: torch.device) -> int:
        return self.resident_bytes if device == compute else self.held_bytes


class Estimate(Enum):
    TRACED = "traced"
    FORMULA = "formula"
    UNKNOWN = "unknown"


class Way(Enum):
    """How a stage does its work. Any but the first can change the result's last bits, and tiles more."""

    WHOLE = "whole"
    SPLIT = "split"  # one item of the batch at a time
    SLICED = "sliced"  # and a slice of its tokens at a time
    SPILLED = "spilled"  # and the other slices wait in RAM
    BANDED = "banded"
    TILED = "tiled"


@dataclass(frozen=True)
class WorkingMemory:
    """The working memory of one way to do a stage."""

    estimate: Estimate = Estimate.UNKNOWN
    way: Way = Way.WHOLE
    peak: Peak = field(default_factory=Peak)
    layers: Mapping[str, Peak] | None = None  # for each layer that runs; None if that is not known
    least_bytes: int = 0  # a lower bound on the compute device
    result_bytes: int = 0  # stays in RAM
    host_bytes: int = 0  # the result with its passing copies
    filling_bytes: int = 0  # the part of that which is there at the pass's peak
    once: bool = False  # the layers run one time, in the order of `layers`
    calls: Sequence[Call] = ()  # in order; none if that is not known
    piece_size: tuple[int, ...] | None = None  # frames, height and width of a band or tile, in pixels
    piece: Any = None  # what the pass needs to know to work this way
    slice_tokens: int | None = None
    spills: Sequence[Spill] = ()
    obstacle: str = ""  # to slicing, as a clause: "a convolution needs all tokens at once"
    is_asked_for: bool = False  # by the workflow, whether or not memory is short
    operations: float = 0  # of one step; 0 if that is not known
    passes: float = 1  # through the layers, in one step
    is_late: bool = False  # the analysis had no time for a trace

    @property
    def is_forced(self) -> bool:
        """Whether lack of memory chose this way, unlike tiles that the workflow asks for."""
        is_cut = self.way in (Way.SPLIT, Way.SLICED, Way.SPILLED) or self.piece_size is not None
        return is_cut and not self.is_asked_for

    def holding(self, size_bytes: int) -> WorkingMemory:
        """With that much more on the compute device, all through the pass."""
        layers = self.layers and {name: peak.plus(size_bytes) for name, peak in self.layers.items()}
        return replace(self, peak=self.peak.plus(size_bytes), layers=layers)


@dataclass(frozen=True)
class ComponentFootprint:
    id: str
    role: str
    title: str
    node_id: str
    weight_bytes: int
    managed: bool
    device: torch.device
    tiers: TierDevices | None = None  # of its largest file
    dtypes: Mapping[Tier, str] = field(default_factory=dict)
    is_free: bool = False  # for a Policy to put on any card
    why: str = ""  # it computes there, if a Policy has a say
    cap_bytes: int | None = None  # the RAM that a Policy allows it
    unstreamable: Mapping[str, int] = field(default_factory=dict)  # its files that stay in RAM, by path


class CardUse(Enum):
    """What other cards do for a model."""

    LEND = "lend"  # hold weights that stream to its own
    SPLIT = "split"  # compute some of its blocks
    PARALLEL = "parallel"  # compute the negative condition


@dataclass(frozen=True)
class OtherCards:
    use: CardUse = CardUse.LEND
    lending: tuple[torch.device, ...] = ()
    computing: tuple[torch.device, ...] = ()  # those of them that have the model's dtypes
    is_asked_for: bool = False  # by the Policy's mode, so an obstacle is worth a warning


@dataclass(frozen=True)
class Companion:
    """A managed model that runs inside another's passes."""

    layers: Sequence[LayerFootprint]
    prefix: str  # of its layers' names in the trace of such a pass
    id: str = ""  # of its component


@dataclass(frozen=True)
class StageFootprint:
    node_id: str
    kind: str
    title: str  # starts a sentence: "Decoding 1280x704x121"
    device: torch.device
    ways: Iterable[WorkingMemory]  # best first; later ones are looked at only when those before do not fit
    components: tuple[str, ...] = ()  # on the compute device; a managed one comes first
    layers: tuple[LayerFootprint, ...] = ()  # of the managed one
    companions: tuple[Companion, ...] = ()
    loras: tuple[str, ...] = ()
    staged: bool = False
    certain: bool = True  # False on a branch that a switch may not select, or with sizes from an earlier run
    advice: str = ""  # how to get by with less working memory
    earlier_bytes: int = 0  # results that other nodes have made since the last stage
    dtype: str = ""  # that it computes in
    steps: float | None = 1  # for a sampler, its calls of the model with all conditions; None if not known
    other_cards: OtherCards | None = None
    parallel_obstacle: str = ""  # to running its two conditions side by side, as a clause
    idle_layers: frozenset[str] = frozenset()  # that it does not run, or only looks rows up in

    @property
    def managed(self) -> dict[str, Sequence[LayerFootprint]]:
        """The layers of each managed component."""
        own = {self.components[0]: self.layers} if self.layers else {}
        return {**own, **{each.id: each.layers for each in self.companions}}


@dataclass(frozen=True)
class ReleaseStep:
    """A Release node. It empties these components."""

    components: frozenset[str]


@dataclass(frozen=True)
class Workload:
    components: Mapping[str, ComponentFootprint]
    steps: tuple[StageFootprint | ReleaseStep, ...]
    limit: Limit = field(default_factory=Limit)
    blockers: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    is_complete: bool = True  # False if a node loads a model that is not counted

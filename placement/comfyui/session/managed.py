"""A residency, with all that the session notes about it."""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import comfy.model_management as management
import torch

from ...caches import Caches
from ...devices.machine import CPU
from ...planning.footprints import LayerFootprint, OtherCards, WorkingMemory
from ...planning.several_cards import Share
from ...planning.stage_plan import StagePlan, unbounded
from ...runtime.layer import Layer
from ...runtime.residency import Residency
from ..build.execution_device import DeviceChoice
from ..build.recipes import Recipe
from ..build.twins import Twin
from ..estimate.passes import PassFootprint
from ..memory import free_memory, overlooked_bytes, unload_only
from .queued import QueuedPlan


@dataclass
class AnnouncedPass:
    """A pass that is about to run, so that ComfyUI's next request to load the model is planned for it."""

    footprint: PassFootprint
    auxiliaries: Sequence[Any] = ()  # the patchers of stock models that work beside it, such as ControlNets
    companions: Sequence["ManagedResidency"] = ()  # and the pack's own
    chosen: WorkingMemory | None = None
    other_cards: OtherCards | None = None  # only a pass that is ready to run on them has any
    replica_share: Share | None = None  # what a second instance of the model is to do
    margin_bytes: int = 0  # to leave free on the device, after memory has run out
    # What is needed to learn this machine's rates from it:
    is_plain: bool = True  # it does the work that its plan has, no more and no less
    plan: StagePlan | None = None
    before_step: Callable[[], None] | None = None
    activation_s: float = 0
    loading_s: float = 0
    loaded_bytes: int = 0

    @property
    def working(self) -> WorkingMemory:
        return self.chosen or next(iter(self.footprint.ways))

    def bytes_on(self, device: torch.device) -> int:
        """The working memory with its allowance."""
        return unbounded((), device, self.working).needed_bytes[device]


class ManagedResidency(Residency):
    recipe: Recipe
    announced: AnnouncedPass | None = None
    is_accompanying = False  # a diffusion model, whose plan moves it
    patched_by: weakref.ref[Any] | None = None  # the patcher whose patches its slots have
    has_patcher = True  # which ComfyUI lists, under the device that it computes on
    key: Hashable = None  # in `QueuedPlan.choices`
    unplanned_choice: DeviceChoice | None = None  # for a run that has no plan. With None it stays.
    proxies: Mapping[torch.device, Any] = MappingProxyType({})
    other_cards: OtherCards | None = None  # in this run
    parts: Mapping[torch.device, "ManagedResidency"] = MappingProxyType({})  # its blocks on other cards
    build_again: Callable[[], Any]  # gives the patcher of a new instance
    replica: Any = None  # the patcher of a second instance, for the negative condition
    _all_layers: Sequence[Layer] = ()  # in their order, once it has been divided

    @property
    def members(self) -> tuple["ManagedResidency", ...]:
        """Those that have its layers between them."""
        return self, *self.parts.values()

    @property
    def idle_layers(self) -> frozenset[str]:
        return self.announced.footprint.idle_layers if self.announced else frozenset()

    def all_footprints(self, compute: torch.device) -> list[LayerFootprint]:
        if not self.parts:
            return self.footprints(compute)
        named = {layer.name: layer for member in self.members for layer in member.footprints(compute)}
        return [named[layer.name] for layer in self._all_layers]

    def divide(self, names: Mapping[torch.device, Collection[str]]) -> None:
        """Gives the layers of those names to a part on each card, and takes all others back."""
        if not (names or self.parts):
            return
        layers = self._all_layers = self._all_layers or self.layers
        card_of = {name: card for card, own in names.items() for name in own}
        before = {layer.name: card for card, part in self.parts.items() for layer in part.layers}
        for layer in layers:
            if card_of.get(layer.name) != before.get(layer.name):
                for device in layer.devices() - {CPU}:
                    layer.drop(device)
        parts = {card: self.parts.get(card) or self._new_part(card) for card in names}
        self.set_layers([layer for layer in layers if layer.name not in card_of])
        for card, part in {**self.parts, **parts}.items():
            part.set_layers([layer for layer in layers if card_of.get(layer.name) == card])
        self.parts = parts

    def _new_part(self, card: torch.device) -> "ManagedResidency":
        part = ManagedResidency([], self.files, card, self.limit, self.ledger)
        part._file_tiers, part._configured_device = self._file_tiers, self._configured_device
        part.recipe, part.has_patcher = self.recipe, False
        return part

    def twin(self, caches: Caches) -> Twin:
        return Twin(self.recipe, caches)

    def bytes_to_clear(self, device: torch.device) -> int:
        """What to ask ComfyUI for before the announced pass. It adds its own reserve, not the plan's."""
        assert self.announced is not None
        reserve_bytes = self.ledger.reserve_bytes(device) - int(management.extra_reserved_memory())
        return self.announced.bytes_on(device) + reserve_bytes + overlooked_bytes(device)

    def clear_card(self, device: torch.device, free_bytes: int) -> None:
        """Has ComfyUI unload other models until that much is free."""
        own = [proxy for member in self.members for proxy in member.proxies.values()]
        free_memory(device, free_bytes, keep=lambda each: each in own or self in residencies_of(each))

    def evict_others(self, device: torch.device) -> None:
        """Makes room for the announced pass layer by layer, before ComfyUI does so in an order of its own."""
        if self.announced and device != CPU:
            needed = self.wanted_bytes(device, device) + self.announced.bytes_on(device)
            self.ledger.evict(device, needed - self.ledger.budget(self, device).spare_bytes, keep=self)

    def give_way_to_comfyui(self, device: torch.device, size_bytes: float) -> int:
        """Gives way, and unlocks its pages too unless the room is for one of the pack's passes."""
        freed_bytes = self.give_way(device, size_bytes)
        if not any(model.announced for model in self.ledger.models):
            self.unpin()
        return freed_bytes

    def follow(self, plan: QueuedPlan | None) -> None:
        """Moves a cached model to the device that a run's plan gives it, with no new build."""
        self.other_cards = plan.other_cards.get(self.key) if plan else None
        choice = plan.choices.get(self.key) if plan else self.unplanned_choice
        if choice:
            self.move_to(choice.device, choice.cap_bytes)

    def move_to(self, device: torch.device, cap_bytes: int | None = None) -> None:
        if device != self.execution_device:
            for loaded in list(management.current_loaded_models):
                if self in residencies_of(loaded.model):
                    unload_only(loaded.model, loaded.device)
            self.divide({})
            self.leave({self.execution_device})
        self.set_execution_device(device, cap_bytes)


def residencies_of(patcher: object) -> tuple[ManagedResidency, ...]:
    """The residency of each component of a Loader's model. A stock model has none."""
    return getattr(patcher, "residencies", ())

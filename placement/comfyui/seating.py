"""Moving cached models to the cards that a run's plan gives them, with no new build and no rerun."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import comfy.model_management as management
import torch

from ..policy import Policy
from ..runtime.residency import Residency
from .memory import unload_only


@dataclass(frozen=True)
class Seat:
    device: torch.device
    cap_bytes: int | None = None


@dataclass(frozen=True)
class Seating:
    """What a plan tells the run's Loaders, and the models that ComfyUI has cached."""

    policy: Policy | None = None
    assigned: Mapping[str, torch.device] = field(default_factory=dict)  # by component id
    # By Loader. It changes when the Policy needs another build, such as for a card without bfloat16.
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    # ComfyUI reuses a Loader's output under any node id, so these go by what the Loader was given.
    seats: Mapping[Hashable, Seat] = field(default_factory=dict)


_ENROLLED: weakref.WeakKeyDictionary[Residency, tuple[Hashable, torch.device | None]]
_ENROLLED = weakref.WeakKeyDictionary()


def enrol(residency: Residency, key: Hashable, unplanned: torch.device | None) -> None:
    """In a run that has no plan the model goes to `unplanned`, or stays if that is None."""
    _ENROLLED[residency] = key, unplanned


def seat_models(seating: Seating | None) -> None:
    """Before a run's first node."""
    for residency, (key, unplanned) in list(_ENROLLED.items()):
        if seat := seating.seats.get(key) if seating else unplanned and Seat(unplanned):
            _seat(residency, seat)


def _seat(residency: Residency, seat: Seat) -> None:
    if seat.device != residency.home:
        for loaded in list(management.current_loaded_models):
            if residency in getattr(loaded.model, "residencies", ()):
                unload_only(loaded.model, loaded.device)
        residency.leave({residency.home})
    residency.assign(seat.device, seat.cap_bytes)

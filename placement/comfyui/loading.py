"""The Loader: model configs in, staged MODEL, CLIP and VAE out, with only headers read."""

import logging
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from ..config import Limit, ModelConfig, Role
from ..errors import StagehandError
from ..planning.roster import Roster
from ..policy import Policy
from ..runtime.residency import Residency
from .ensemble import EnsemblePatcher
from .memory import LEDGER, survey
from .missing import Missing
from .patcher import StagedPatcher
from .recipes import Built, Outputs, Recipe, assemble, build, inspect_files
from .runs import RUNS
from .seating import Seating, enrol
from .staged import stage_clip, stage_diffusion
from .target import Target
from .vae.ladder import stage_vae

log = logging.getLogger(__name__)

LOADER = "Stagehand Loader: "


def fingerprint(node_id: str) -> str:
    """ComfyUI asks before any node runs, so this also begins the run, which seats the cached models."""
    seating = RUNS.current().seating or Seating()
    # A Loader that the plan could not follow is built again whenever the Policy changes.
    return seating.fingerprints.get(node_id, repr(seating.policy) if seating.policy else "")


def seat_key(configs: Sequence[ModelConfig], fingerprint: str, component_id: str) -> Hashable:
    """The same for every model that ComfyUI's cache could give for this component."""
    return tuple(configs), fingerprint, component_id.rpartition(":")[2]


def load(
    node_id: str, configs: Sequence[ModelConfig], clip_type: str, limit: Limit, linked: Policy | None
) -> list[Any]:
    seating = RUNS.current().seating or Seating()
    try:
        roster = Roster.of(survey(), linked or seating.policy)
        target = Target(roster, is_live=True, assigned=seating.assigned)
        outputs = assemble(inspect_files(configs), clip_type, target, partial(build, to_run=True), node_id)
    except StagehandError as error:
        raise error.prefixed(LOADER) from error.__cause__

    _log_notes(outputs)
    models: list[Any] = []
    for output in outputs.values():
        if isinstance(output, Missing):
            models.append(output)
            continue
        recipe, built = output
        models.append(model := _staged(recipe, built, limit))
        for unit, residency in zip(built.units, getattr(model, "patcher", model).residencies, strict=True):
            name, part = unit.id_in(built.parts), unit.parts_of(built.parts)[0]
            key = seat_key(configs, fingerprint(node_id), name)
            enrol(residency, key, roster.machine.main if part.site.follows_policy and not linked else None)
            if part.site.is_free and name not in seating.assigned:
                log.warning(
                    "Stagehand: no plan chose a card for %s, so it computes on %s, the primary device.",
                    residency.title,
                    roster.machine.name_of(roster.primary),
                )
    return models


def _log_notes(outputs: Outputs) -> None:
    """Once each: the roles of a checkpoint share most of theirs."""
    parts = (part for each in outputs.values() if not isinstance(each, Missing) for part in each[1].parts)
    for title, note in dict.fromkeys((part.component.title, note) for part in parts for note in part.notes):
        log.warning("Stagehand: %s: %s.", title, note.message)


def _staged(recipe: Recipe, built: Built, limit: Limit) -> Any:
    residencies = {}
    for unit in built.units:
        parts = unit.parts_of(built.parts)
        residency = Residency(
            unit.layers, [part.file.weights for part in parts], parts[0].device, limit, LEDGER
        )
        residency.assign(parts[0].device, parts[0].site.cap_bytes)
        residencies[residency] = unit.encoder
    kind = StagedPatcher if len(residencies) == 1 else EnsemblePatcher
    patcher = kind.replacing(getattr(built.stock, "patcher", built.stock), tuple(residencies))
    if isinstance(patcher, EnsemblePatcher):
        patcher.seat_encoders(residencies)

    def reload(**ignored: Any) -> Any:
        again = build(recipe, to_run=True)
        assert again is not None
        output = _staged(recipe, again, limit)
        return getattr(output, "patcher", output)

    # ComfyUI's device-select and multi-GPU nodes ask for a second instance of a model through this.
    patcher.cached_patcher_init = (reload, ())
    if recipe.role is Role.DIFFUSION:
        return stage_diffusion(patcher, recipe)
    return (stage_clip if recipe.role is Role.TEXT_ENCODER else stage_vae)(built.stock, patcher, recipe)

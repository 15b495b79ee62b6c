"""The start of a stage: planning it again with real sizes and free memory, and moving the weights."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import comfy.model_management as management
import torch

from ...devices.machine import CPU
from ...errors import StagehandError
from ...planning import wording
from ...planning.footprints import CardUse, Companion, OtherCards, Way, WorkingMemory
from ...planning.several_cards import CardsPlan, Share, StageRequest
from ...planning.stage_plan import StagePlan
from ...runtime.host_memory import is_refusal
from ...runtime.meter import used_bytes
from ..estimate.passes import PassFootprint, by_formula
from ..memory import free_card_bytes, free_memory, on_device
from .learning import timed_activation, timed_pass
from .managed import AnnouncedPass, ManagedResidency, residencies_of
from .proxies import list_proxies
from .run import Run
from .state import SESSION

log = logging.getLogger(__name__)


@contextmanager
def announced(
    residency: ManagedResidency, device: torch.device, describe: Callable[[], AnnouncedPass]
) -> Iterator[AnnouncedPass | None]:
    """Has the model planned for this pass whenever ComfyUI loads it. If `describe` fails, ComfyUI's own
    estimate serves."""
    run = SESSION.begin_run(residency.limit)
    current = None if residency.announced else _described(residency, describe)
    if current is None:
        with on_device(device):
            yield residency.announced
        return
    residency.announced = current
    try:
        with (
            SESSION.measuring(run, current.footprint.kind),
            on_device(device),
            timed_pass(run, residency, device, current),
        ):
            yield current
    except Exception as error:
        if is_refusal(error):
            raise StagehandError(wording.host_refusal_text(residency.title), "host_ram") from error
        raise
    finally:
        residency.announced = None


def activate(residency: ManagedResidency, device: torch.device, weights_allowance: float) -> None:
    """Plans the announced pass and moves the weights. `weights_allowance` is what ComfyUI would let a stock
    model add on the device."""
    run = SESSION.begin_run(residency.limit)
    current = residency.announced or _implied_pass(residency, device, weights_allowance)
    with timed_activation(residency, current):
        _activate(run, residency, device, current)


def _activate(run: Run, residency: ManagedResidency, device: torch.device, current: AnnouncedPass) -> None:
    ledger = SESSION.ledger
    auxiliaries = [each for each in current.auxiliaries if each.load_device == device != CPU]
    auxiliary_bytes = sum(max(0, each.model_size() - each.loaded_size()) for each in auxiliaries)
    for model in (residency, *current.companions):
        _clear_other_cards(model, device)
    _clear_to_limit(residency, device, current)

    coming_bytes = auxiliary_bytes + current.margin_bytes
    cards = _request(run, residency, device, current, coming_bytes).plan()
    plan = cards.whole
    if current.chosen is None or plan.refusal:
        _tell(run, residency, device, current, cards)
    first, *others = cards.shares
    current.chosen, current.plan = plan.working, first.plan
    current.is_plain &= not others
    current.replica_share = others[0] if cards.use is CardUse.PARALLEL else None
    parts = others if cards.use is CardUse.SPLIT else []
    residency.divide({part.card: [layer.name for layer in part.layers] for part in parts})
    shares = {
        residency: first,
        **{residency.parts[part.card]: part for part in parts},
        **{
            each: Share(device, (), own)
            for each, own in zip(current.companions, cards.companions, strict=True)
        },
    }
    if run.stage:
        run.stage.measure(plan.peak_bytes.keys())
        run.stage.stop_reading_ahead()
    _onload(run, residency, shares, plan, coming_bytes)
    if run.stage is None:
        return

    if not plan.disk_bytes:  # or the stage needs the drive itself
        run.stage.read_ahead(lambda: ledger.budget(residency, CPU).spare_bytes - plan.peak_bytes.get(CPU, 0))
    pools = map(run.machine.pool, (CPU, *plan.peak_bytes))
    peaks = {pool: ledger.beside_bytes([*shares, *_replicas(residency, current)], pool) for pool in pools}
    for each, size in (*plan.peak_bytes.items(), (device, auxiliary_bytes)):
        peaks[run.machine.pool(each)] += size
    run.stage.note_plan(peaks, plan.working)
    run.stage.note_weights(plan.weight_bytes)


def _request(
    run: Run, residency: ManagedResidency, device: torch.device, current: AnnouncedPass, coming_bytes: int
) -> StageRequest:
    footprint, others = current.footprint, current.other_cards or OtherCards()
    beside = [*residency.parts.values(), *_replicas(residency, current), *current.companions]
    if others.use is not CardUse.LEND:
        _clear_of_stock_models(residency, device, current, others.computing)
    budgets = residency.budgets(device, coming_bytes, beside, others.lending)
    return StageRequest(
        residency.all_footprints(device),
        [Companion(each.footprints(device), each.twin(SESSION.caches).prefix) for each in current.companions],
        device,
        budgets,
        [current.chosen] if current.chosen else footprint.ways,
        device == SESSION.ledger.backend.ram != CPU,
        SESSION.rates.book.for_cards(
            run.machine, (device, *others.computing), footprint.dtype, footprint.kind
        ),
        others,
        footprint.parallel_obstacle,
    )


def _replicas(residency: ManagedResidency, current: AnnouncedPass) -> tuple[ManagedResidency, ...]:
    is_wanted = current.other_cards and current.other_cards.use is CardUse.PARALLEL
    return residencies_of(residency.replica) if is_wanted else ()


def _onload(
    run: Run,
    lead: ManagedResidency,
    shares: Mapping[ManagedResidency, Share],
    whole: StagePlan,
    coming_bytes: int,
) -> None:
    """Those that give up room go first. The others count as running, so that nothing evicts them."""
    device, others = shares[lead].card, [model for model in shares if model is not lead]
    if others:
        for model in others:
            model.begin_pass(long=False)
        for each, size in sorted(whole.needed_bytes.items(), key=lambda item: item[0] == CPU):
            budget = SESSION.ledger.budget(lead, each, coming_bytes * (each == device), others)
            SESSION.ledger.evict(each, size - budget.spare_bytes, keep=lead)

    def growth_bytes(model: ManagedResidency) -> int:
        card, _, plan = shares[model]
        return plan.weight_bytes.get(card, 0) - model.bytes_on(card)

    for model in sorted(shares, key=growth_bytes):
        card, _, plan = shares[model]
        with on_device(card):
            model.onload(card, replace(plan, needs_evictions=False) if others else plan, coming_bytes)
        list_proxies(model, run.machine.main)


def _described(residency: ManagedResidency, describe: Callable[[], AnnouncedPass]) -> AnnouncedPass | None:
    try:
        described = describe()
        next(iter(described.footprint.ways))
    except (StagehandError, management.InterruptProcessingException):
        raise
    except Exception:
        log.warning("Stagehand: could not size a pass of %s.", residency.title, exc_info=True)
        return None
    return described


def _implied_pass(
    residency: ManagedResidency, device: torch.device, weights_allowance: float
) -> AnnouncedPass:
    """What ComfyUI expects of an unknown pass, recovered from what it lets a model add on a card."""
    working = WorkingMemory()
    if device != CPU:
        free_bytes = management.get_free_memory(device)
        kept_bytes = max(free_bytes - weights_allowance, management.minimum_inference_memory())
        working = by_formula(kept_bytes - management.extra_reserved_memory(), Way.WHOLE, 0, 0)
    return AnnouncedPass(PassFootprint("", f"Running {residency.title}", [working]))


def _tell(
    run: Run, residency: ManagedResidency, device: torch.device, current: AnnouncedPass, cards: CardsPlan
) -> None:
    machine, plan, others = run.machine, cards.whole, current.other_cards
    title, advice = current.footprint.title, current.footprint.advice
    notes = [wording.shortfall_finding(each, title, advice, machine, None) for each in plan.shortfalls]
    if plan.refusal and not run.plan.is_forced:
        raise StagehandError(f"{notes[0].message} {wording.OVERRIDE}", notes[0].code)
    if plan.working.is_forced:
        notes.append(wording.way_finding(plan.working, title, device, machine, None))
    if plan.working.obstacle:
        notes.append(wording.obstacle_finding(plan.working.obstacle, title, None))
    if cards.obstacle and others and others.is_asked_for:
        notes.append(wording.card_use_finding(others.use, cards.obstacle, title, None))
    for note in notes:
        log.warning("Stagehand: %s", note.message)
    if residency.plan is None or residency.plan.copy_devices != plan.copy_devices:
        name = " and ".join(machine.name_of(share.card) for share in cards.shares)
        held = wording.holdings(plan, machine)
        log.info("Stagehand: %s computes on %s, with %s.", residency.title, name, held)


def _clear_other_cards(residency: ManagedResidency, compute: torch.device) -> None:
    """ComfyUI makes room only on the device that a model computes on."""
    for device in residency.cards() - {compute}:
        if (missing := residency.wanted_bytes(device, compute) - residency.bytes_on(device)) > 0:
            residency.clear_card(device, missing + SESSION.ledger.reserve_bytes(device))


def _clear_of_stock_models(
    residency: ManagedResidency, compute: torch.device, current: AnnouncedPass, cards: Sequence[torch.device]
) -> None:
    """As far as the whole model might need. The ledger sees to the pack's own."""
    own = [proxy for model in SESSION.ledger.models for proxy in model.proxies.values()]
    weight_bytes = sum(each.resident_bytes for each in residency.all_footprints(compute))
    for card in cards:
        free_bytes = weight_bytes + current.bytes_on(compute) + SESSION.ledger.reserve_bytes(card)
        free_memory(card, free_bytes, keep=lambda each: each in own or residencies_of(each))


def _clear_to_limit(residency: ManagedResidency, device: torch.device, current: AnnouncedPass) -> None:
    """Stock models count against a VRAM Limit, of which ComfyUI knows nothing."""
    limit = SESSION.ledger.limit_on(device)
    if limit is None or device == CPU:
        return
    stock = used_bytes(device) - sum(model.bytes_on(device) for model in SESSION.ledger.models)
    wanted_bytes = sum(each.wanted_bytes(device, device) for each in (residency, *current.companions))
    excess = min(stock, stock + wanted_bytes + current.bytes_on(device) - limit)
    if excess > 0:
        own = [proxy for model in SESSION.ledger.models for proxy in model.proxies.values()]
        free_bytes, kept = free_card_bytes(device) + excess, [*own, *current.auxiliaries]
        free_memory(device, free_bytes, keep=lambda each: each in kept or residencies_of(each))

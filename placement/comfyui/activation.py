"""The start of a stage: planning it again with real sizes and free memory, and moving the weights."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import torch

from ..devices.machine import CPU
from ..errors import StagehandError
from ..planning import wording
from ..planning.footprints import Working
from ..planning.stage_plan import StagePlan, unbounded
from ..runtime.meter import used_bytes
from ..runtime.residency import Residency
from .memory import LEDGER, implied_working, on_device
from .passes.demand import Demand
from .runs import RUNS, Run
from .watch import clear_other_cards, watch_cards

log = logging.getLogger(__name__)


@dataclass
class Pass:
    """A pass that has been announced, so that ComfyUI's next request to load the model is planned for it."""

    demand: Demand
    guests: Sequence[Any] = ()  # the patchers of models that work beside it, such as ControlNets
    has_last_resort: bool = False  # ComfyUI may tile it after running out of memory
    chosen: Working | None = None

    @property
    def working(self) -> Working:
        return self.chosen or next(iter(self.demand.ways))

    def bytes_on(self, device: torch.device) -> int:
        """The working memory with its allowance."""
        return unbounded((), device, self.working).needed_bytes[device]

    def asked_bytes(self, device: torch.device) -> int:
        """For ComfyUI to clear. It adds a reserve of its own, which may be less than the plan's."""
        return self.bytes_on(device) + LEDGER.reserve_bytes(device) - int(management.extra_reserved_memory())


_PASSES: weakref.WeakKeyDictionary[Residency, Pass] = weakref.WeakKeyDictionary()


def pass_of(residency: Residency) -> Pass | None:
    return _PASSES.get(residency)


@contextmanager
def announced(
    residency: Residency, device: torch.device, describe: Callable[[], Pass]
) -> Iterator[Pass | None]:
    """A fault in describing a pass must not stop it: ComfyUI's own estimate then serves."""
    RUNS.current(residency.limit)
    current = pass_of(residency)
    if current or not (current := _described(residency, describe)):
        with on_device(device):
            yield current
        return
    _PASSES[residency], residency.is_announced = current, True
    try:
        with RUNS.recording(current.demand.kind), on_device(device):
            yield current
    finally:
        del _PASSES[residency]
        residency.is_announced = False


def _described(residency: Residency, describe: Callable[[], Pass]) -> Pass | None:
    try:
        described = describe()
        next(iter(described.demand.ways))
    except (StagehandError, management.InterruptProcessingException):
        raise
    except Exception:
        log.warning("Stagehand: could not size a pass of %s.", residency.title, exc_info=True)
        return None
    return described


def evict_own_models(residency: Residency, device: torch.device, current: Pass) -> None:
    """Before ComfyUI makes room in an order of its own: these give way layer by layer."""
    if device != CPU:
        needed = residency.wanted_bytes(device, device) + current.bytes_on(device)
        LEDGER.evict(device, needed - LEDGER.room(residency, device).spare_bytes, keep=residency)


def activate(
    residency: Residency, device: torch.device, weights_allowance: float, has_patcher: bool = True
) -> None:
    """`weights_allowance` is what ComfyUI would let a stock model add on the device."""
    run = RUNS.current(residency.limit)
    current = pass_of(residency) or Pass(
        Demand("", f"Running {residency.title}", [implied_working(device, weights_allowance)])
    )
    guests = [each for each in current.guests if each.load_device == device != CPU]
    guest_bytes = sum(max(0, each.model_size() - each.loaded_size()) for each in guests)
    clear_other_cards(residency, device)
    _clear_to_limit(residency, device, current)

    plan = residency.plan_stage(
        device, [current.chosen] if current.chosen else current.demand.ways, guest_bytes
    )
    if current.chosen is None or plan.refusal:
        _tell(run, residency, device, current.demand, plan)
    current.chosen = plan.working
    run.watch(set(plan.peak_bytes))
    run.stop_reading_ahead()
    residency.onload(device, plan, guest_bytes)
    if not plan.disk_bytes:  # or the stage needs the drive itself
        run.read_ahead(lambda: LEDGER.room(residency, CPU).spare_bytes - plan.peak_bytes.get(CPU, 0))
    watch_cards(residency, run.machine.main, has_patcher)

    peaks = {
        pool: LEDGER.beside_bytes(residency, pool) for pool in map(run.machine.pool, (CPU, *plan.peak_bytes))
    }
    for each, size in (*plan.peak_bytes.items(), (device, guest_bytes)):
        peaks[run.machine.pool(each)] += size
    run.planned(peaks, plan.working)


def _tell(run: Run, residency: Residency, device: torch.device, demand: Demand, plan: StagePlan) -> None:
    machine = run.machine
    notes = [
        wording.shortfall_finding(each, demand.title, demand.advice, machine, None)
        for each in plan.shortfalls
    ]
    if plan.refusal:
        raise StagehandError(notes[0].message, notes[0].code)
    if plan.working.is_forced:
        notes.append(wording.way_finding(plan.working, demand.title, device, machine, None))
    for note in notes:
        log.warning("Stagehand: %s", note.message)
    if residency.plan is None or residency.plan.holders != plan.holders:
        name, held = machine.name_of(device), wording.holdings(plan, machine)
        log.info("Stagehand: %s computes on %s, with %s.", residency.title, name, held)


def _clear_to_limit(residency: Residency, device: torch.device, current: Pass) -> None:
    """Stock models count against a VRAM Limit, of which ComfyUI knows nothing."""
    limit = LEDGER.limit_on(device)
    if limit is None or device == CPU:
        return
    stock = used_bytes(device) - sum(model.bytes_on(device) for model in LEDGER.models)
    excess = min(stock, stock + residency.wanted_bytes(device, device) + current.bytes_on(device) - limit)
    if excess > 0:
        kept = [
            loaded
            for loaded in management.current_loaded_models
            if type(loaded.model).__module__.startswith(__package__) or loaded.model in current.guests
        ]
        management.free_memory(management.get_free_memory(device) + excess, device, keep_loaded=kept)

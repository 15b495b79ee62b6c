"""A sampler's steps, each in the plan's way, or further down the ladder if memory runs out anyway."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import dropwhile
from typing import Any

import comfy.model_management as management
import torch
from torch.utils._pytree import tree_leaves

from ...errors import StagehandError
from ...planning import wording
from ...planning.footprints import WorkingMemory
from ...runtime.layer import Layer
from ...slices.evaluator import Caller, Evaluator, Slices
from ...slices.expression import CannotSlice
from ...slices.shelf import CudaShelf, Shelf
from ...slices.sliced_pass import SlicedPass
from ...tracing.replaced_calls import calls_replaced
from ..compat import drop_allocation_graph, is_out_of_memory, stop_prefix_cache
from ..estimate.sliced_calls import call_in_slices, has_foreign_attention, obstacle_of, sliced_layers
from ..session.activation import activate
from ..session.managed import AnnouncedPass, ManagedResidency
from ..session.refusals import despite_refusals, wants_smaller_way
from ..session.state import SESSION
from .allocation_graph import without_allocation_graph
from .card_conditions import CardConditions, Conditions

log = logging.getLogger(__name__)


class Steps(Caller):
    def __init__(self, residency: ManagedResidency, current: AnnouncedPass) -> None:
        self._residency, self._current = residency, current
        self._layers: dict[str, tuple[ManagedResidency, Layer]] = {}  # of the sliced pass that is under way
        self._has_begun = False
        self._shelf: Shelf | None = None
        self._can_slice = True
        self._has_told = False
        self._conditions = CardConditions()

    def _models(self) -> list[tuple[str, ManagedResidency]]:
        """Each with a prefix for its layers' names."""
        companions = ((f"{number}/", each) for number, each in enumerate(self._current.companions))
        return [*(("", member) for member in self._residency.members), *companions]

    def take(self, model: torch.nn.Module, step: Callable[[], Any]) -> Any:
        """`step` calls the model once for each batch of conditions."""
        if self._current.before_step:
            self._current.before_step()
        while True:
            try:
                models = [each for _, each in self._models()]
                return despite_refusals(models, partial(self.attempt, model, step))
            except Exception as error:
                if not wants_smaller_way(error, self._residency.device):
                    raise
                lower = self._lower_way() if self._can_slice else None
                if stage := SESSION.run and SESSION.run.stage:
                    stage.report.ran_out((lower or self._current.working).way)
                if lower is None:
                    raise
            stop_prefix_cache(model)
            self._turn_to(lower)  # out here, where the error no longer holds the step's tensors

    def attempt(self, model: torch.nn.Module, step: Callable[[], Any]) -> Any:
        """The step in the present way, with no second try."""
        if not self._has_begun:  # no earlier, because a ControlNet may edit its weights as the run begins
            self._has_begun = True
            for companion in self._current.companions:
                companion.begin_pass(long=True)
        slices = self._current.working.piece if self._can_slice else None
        try:
            with ExitStack() as stack:
                if slices or self._residency.parts:
                    stack.enter_context(without_allocation_graph(model))
                if slices:
                    stop_prefix_cache(model)  # which would keep tensors that have no values yet
                    stack.enter_context(calls_replaced(model, partial(self._call, slices)))
                return step()
        except Exception:
            drop_allocation_graph()  # the model has left it open, and weights may move before the next try
            raise

    def placed(self, conds: Conditions) -> Conditions:
        """The conditions for an attempt. Only a plain, uncut step's plan has room for them on a card."""
        current, device = self._current, self._residency.device
        if device.type == "cuda" and current.is_plain and not current.working.piece:
            return self._conditions.on(device, conds)
        return conds

    def hold(self, layer: str) -> None:
        ManagedResidency.hold(*self._layers[layer])

    def let_go(self, layer: str) -> None:
        ManagedResidency.let_go(*self._layers[layer])

    @torch.compiler.disable  # a compiled graph would compute its tensors whole
    def _call(self, slices: Slices, model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._can_slice:
            try:
                return self._call_in_slices(slices, model, args, kwargs)
            except (StagehandError, management.InterruptProcessingException):
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                log.debug("Stagehand: a sliced pass failed.", exc_info=True)
                cause = str(error).partition("\n")[0]
                self._can_slice = self._has_told = False
                self._tell(
                    cause if isinstance(error, CannotSlice) else f"its code failed on slices ({cause})"
                )
        return model(*args, **kwargs)

    def _call_in_slices(self, slices: Slices, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            raise CannotSlice("it is not running in inference mode")
        residency, device = self._residency, self._residency.device
        if slices.in_ram and self._shelf is None:
            self._shelf = CudaShelf(device, residency.lock_pages) if device.type == "cuda" else Shelf(device)
        evaluator = Evaluator(
            slices, tree_leaves(args[0])[0].device, self, self._shelf if slices.in_ram else None
        )
        models = self._models()
        self._layers = {
            prefix + layer.name: (each, layer) for prefix, each in models for layer in each.layers
        }
        layers = [layer for prefix, each in models for layer in sliced_layers({prefix: each.layers})]
        sliced = SlicedPass(evaluator, layers)
        is_foreign = has_foreign_attention(kwargs.get("transformer_options", {}))
        result = call_in_slices(sliced, is_foreign, model, args, kwargs)
        if not self._current.working.obstacle and (obstacle := obstacle_of(sliced)):
            self._tell(obstacle)
        return result

    def _tell(self, obstacle: str) -> None:
        """Of an obstacle that the plan could not see, such as another node's patch."""
        if self._has_told:
            return
        self._has_told = True
        log.warning(
            "Stagehand: %s", wording.obstacle_finding(obstacle, self._current.footprint.title, None).message
        )
        if stage := SESSION.run and SESSION.run.stage:
            stage.report.obstacle = obstacle

    def _lower_way(self) -> WorkingMemory | None:
        """The next rung's first way with half the peak, or its leanest. On the last rung, that rung's."""
        failed = self._current.working
        ways = dropwhile(
            lambda way: (way.way, way.piece) != (failed.way, failed.piece), self._current.footprint.ways
        )
        lower = None
        for way in ways:
            if (way.way, way.piece) == (failed.way, failed.piece):
                continue
            if lower and failed.way is not lower.way is not way.way:
                break
            lower = way
            if way.way is not failed.way and 2 * way.peak.tensor_bytes <= failed.peak.tensor_bytes:
                break
        return lower

    def _turn_to(self, lower: WorkingMemory) -> None:
        residency, current, device = self._residency, self._current, self._residency.device
        message = "Stagehand: %s ran out of memory, so the step is repeated %s."
        log.warning(message, current.footprint.title, lower.way.value)
        before_bytes = current.bytes_on(device)
        current.chosen, current.is_plain, self._shelf = lower, False, None
        self._conditions.forget()
        # The plan was too hopeful, so weights must not take all the room that the lower way leaves.
        current.margin_bytes += max(0, before_bytes - current.bytes_on(device)) // 2
        for _, model in self._models():
            model.unbind()
        residency.ledger.backend.return_memory()
        activate(residency, device, 0)
        for _, model in self._models():
            model.begin_pass(long=True)

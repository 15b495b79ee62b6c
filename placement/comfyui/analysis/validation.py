"""Refusing an invalid plan when it is queued.

A prompt handler cannot refuse, and a node's validator is not shown the prompt. So the handler leaves the
request in a context variable, where the validators of that request find it.
"""

import asyncio
import copy
import logging
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import execution
from comfy_execution.utils import get_executing_context

from ...devices.host import PROCESS
from ...errors import MEMORY_CODES, Finding, StagehandError
from ...planning.footprints import Way
from ..checking import interface
from ..checking.relied_on import Feature
from ..queue import executing_node_id
from ..session.queued import QueuedPlan
from ..session.state import SESSION
from .analyzer import LEFT_TO_COMFYUI, Analysis
from .prompt import Prompt
from .refusal import refusals_by_node, with_card_names
from .reuse import analysis_for_queue

log = logging.getLogger(__name__)

_WAIT_SECONDS = 120
# The Loader logs what it adjusts, and a stock loader is the user's choice.
_LOGGED = {"tight", "busy", "reserve", "foreign_process", "hidden_device", "unused_policy"} | {
    w.value for w in Way
}


class _Checked(NamedTuple):
    """What validators need of an analysis. A request can outlive a Release, and must not keep twins."""

    needed: Collection[str]
    refusals: Mapping[str, str]  # by node


@dataclass
class _Request:
    body: dict[str, Any]
    analysis: "asyncio.Future[_Checked | None] | None" = None


_REQUEST: ContextVar[_Request | None] = ContextVar("stagehand_request", default=None)


def on_prompt(body: dict[str, Any]) -> dict[str, Any]:
    PROCESS.growth_bytes()  # the first call takes the idle size
    _REQUEST.set(_Request(body))
    # A graph taken from a saved picture has the fingerprints of that run, and ComfyUI would not ask again.
    for entry in graph.values() if isinstance(graph := body.get("prompt"), dict) else ():
        if isinstance(entry, dict) and str(entry.get("class_type")).startswith("Stagehand"):
            entry.pop("is_changed", None)
    return body


async def verdict() -> bool | str:
    """True, or why this node refuses the run."""
    if refusal := interface.refusal(Feature.MODELS):
        return refusal
    return await settings_verdict()


async def settings_verdict() -> bool | str:
    """The same for a node that only describes, and so works on any ComfyUI."""
    analysis = None if interface.refusal(Feature.MODELS) else await _analysis()
    return analysis.refusals.get(executing_node_id(), True) if analysis else True


async def is_needed() -> bool:
    """Whether the node is sure to run, unlike one on a branch that a switch may not select."""
    analysis = await _analysis()
    return analysis is None or executing_node_id() in analysis.needed


async def _analysis() -> _Checked | None:
    if (request := _REQUEST.get()) is None:
        return None
    if request.analysis is None:
        request.analysis = asyncio.ensure_future(_analyze(request.body))
    return await request.analysis


async def _analyze(body: dict[str, Any]) -> _Checked | None:
    """A fault in the analyzer never stops a run. Each stage is still planned when it starts."""
    graph, outputs, is_forced = body.get("prompt"), body.get("partial_execution_targets"), _is_forced(body)
    context = get_executing_context()
    try:
        analysis = await _planned(graph, outputs)
        needed = analysis.needed
        if _blockers(analysis, is_forced) and (sound := await _fewer_outputs(graph, outputs, needed)):
            analysis = await _planned(graph, sound)
    except Exception as error:
        is_bug = not isinstance(error, StagehandError | asyncio.TimeoutError)
        log.warning("Stagehand: the run goes ahead without a plan: %r", error, exc_info=is_bug)
        if context and is_forced:
            SESSION.expect(context.prompt_id, QueuedPlan(is_forced=True))
        return None
    for warning in analysis.plan.warnings:
        if warning.code in _LOGGED or warning.message.startswith("Policy: "):
            log.warning("Stagehand: before the run: %s", warning.message)
    blockers = _blockers(analysis, is_forced)
    refusals = refusals_by_node(Prompt(graph), analysis.needed, blockers) if blockers else {}
    if context and not refusals:  # no run would come to take the plan
        SESSION.expect(context.prompt_id, replace(analysis.queued, is_forced=is_forced))
    return _Checked(needed, {name: with_card_names(text, body) for name, text in refusals.items()})


def _is_forced(body: dict[str, Any]) -> bool:
    extra = body.get("extra_data")
    own = extra.get("stagehand") if isinstance(extra, dict) else None
    return isinstance(own, dict) and own.get("force") is True


async def _planned(graph: Any, outputs: Any) -> Analysis:
    return await asyncio.wait_for(
        SESSION.analyzer.for_run(lambda: analysis_for_queue(graph, outputs)), _WAIT_SECONDS
    )


def _blockers(analysis: Analysis, is_forced: bool) -> list[Finding]:
    passed = (*LEFT_TO_COMFYUI, *MEMORY_CODES) if is_forced else LEFT_TO_COMFYUI
    return [each for each in analysis.plan.blockers if each.code not in passed]


async def _fewer_outputs(graph: Any, outputs: Any, needed: Collection[str]) -> list[str] | None:
    """The outputs that ComfyUI would run, unless that is all of them.

    Only it knows what other packs' validators say. So it is asked, with Stagehand's refusing nothing.
    """
    roots = [each for each in Prompt(graph).output_ids() if outputs is None or each in outputs]
    if len(roots) < 2:
        return None
    lenient: asyncio.Future[_Checked | None] = asyncio.get_running_loop().create_future()
    lenient.set_result(_Checked(needed, {}))
    _REQUEST.set(_Request({}, lenient))  # for this task alone
    _, _, sound, _ = await execution.validate_prompt("stagehand-trial", copy.deepcopy(graph), outputs)
    return sorted(sound) if len(sound) < len(roots) else None

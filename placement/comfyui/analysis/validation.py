"""Refusing an invalid plan when it is queued.

A prompt handler cannot refuse, and a node's validator is not shown the prompt. So the handler leaves the
request in a context variable, where the validators of that request find it.
"""

import asyncio
import logging
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from comfy_execution.utils import get_executing_context

from ...devices.host import PROCESS
from ...errors import Finding, StagehandError
from ...planning.footprints import Way
from ..queue import executing_node_id
from ..session.state import SESSION
from .analyzer import in_background
from .reuse import analysis_for_queue

log = logging.getLogger(__name__)

_WAIT_SECONDS = 120
# ComfyUI checks these itself, and drops only the branch that has them.
_LEFT_TO_COMFYUI = ("bad_link", "bad_value", "cycle", "unknown_node", "missing_input")
# The Loader logs what it adjusts, and a stock loader is the user's choice.
_LOGGED = {"tight", "reserve", "foreign_process", "hidden_device", "unused_policy"} | {w.value for w in Way}


class _Checked(NamedTuple):
    """What validators need of an analysis. A request can outlive a Release, and must not keep twins."""

    needed: Collection[str]
    blockers: list[Finding]
    below_loader: set[str]  # the nodes that fall with a Loader


@dataclass
class _Request:
    body: dict[str, Any]
    analysis: "asyncio.Future[_Checked | None] | None" = None
    told_by: str | None = None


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
    """True, or why the run is refused. The first validator to ask gives the reasons; others point to it."""
    request, analysis, node_id = _REQUEST.get(), await _analysis(), executing_node_id()
    if request is None or analysis is None or node_id not in analysis.needed:
        return True
    blockers = analysis.blockers
    if not blockers or (request.told_by and node_id in analysis.below_loader):
        return True
    if request.told_by:
        return f"Stagehand refuses the run, for the reasons given at node {request.told_by}."
    request.told_by = node_id
    firsts = {each.message: each for each in reversed(blockers)}
    return "\n".join(
        each.message if each.node_id == node_id else f"Node {each.node_id}: {each.message}"
        for each in blockers
        if firsts[each.message] is each
    )


async def is_needed() -> bool:
    """Whether the node is sure to run, unlike one on a branch that a switch may not select."""
    analysis = await _analysis()
    return analysis is None or executing_node_id() in analysis.needed


async def _analysis() -> _Checked | None:
    if (request := _REQUEST.get()) is None:
        return None
    if request.analysis is None:
        graph, outputs = request.body.get("prompt"), request.body.get("partial_execution_targets")
        request.analysis = asyncio.ensure_future(_analyze(graph, outputs))
    return await request.analysis


async def _analyze(graph: Any, outputs: Any) -> _Checked | None:
    """A fault in the analyzer never stops a run. Each stage is still planned when it starts."""
    try:
        work = in_background(lambda: analysis_for_queue(graph, outputs))
        analysis = await asyncio.wait_for(work, _WAIT_SECONDS)
    except Exception as error:
        is_bug = not isinstance(error, StagehandError | asyncio.TimeoutError)
        log.warning("Stagehand: the run goes ahead without a plan: %r", error, exc_info=is_bug)
        return None
    if context := get_executing_context():
        SESSION.expect(context.prompt_id, analysis.queued)
    for warning in analysis.plan.warnings:
        if warning.code in _LOGGED or warning.message.startswith("Policy: "):
            log.warning("Stagehand: before the run: %s", warning.message)
    stock = {node_id for node_id, _ in analysis.queued.stock_stages}
    staged = {each.footprint.node_id for each in analysis.plan.stages}
    blockers = [each for each in analysis.plan.blockers if each.code not in _LEFT_TO_COMFYUI]
    return _Checked(analysis.needed, blockers, staged - stock)

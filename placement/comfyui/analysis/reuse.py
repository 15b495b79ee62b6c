"""Queuing a graph again, as it is or with a new seed or LoRA strength, without planning it again."""

import json
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ...caches import CacheId
from ...devices.machine import CPU, Machine
from ...graph_format import check_api_graph
from ...pacing import current_pace
from ...planning.budget import usable_bytes
from ..memory import survey
from ..session.state import SESSION
from .analyzer import Analysis, analyze
from .prompt import planned_inputs
from .sizes import identity

_SAME_MEMORY = 0.02  # free memory never stands still, and each stage is planned for it when it starts


@dataclass(frozen=True)
class _Known:
    analysis: Analysis
    files: Hashable


KNOWN = CacheId[_Known](4, is_large=True)  # each holds its twins


def analysis_for_queue(graph: Any, outputs: Any) -> Analysis:
    """Analyzes the graph, or reuses a valid plan. A refusal always rests on the present figures."""
    check_api_graph(graph)
    planned = {node_id: [entry["class_type"], planned_inputs(entry)] for node_id, entry in graph.items()}
    key = json.dumps([planned, outputs, SESSION.seen_outputs.changes], sort_keys=True)
    known = SESSION.caches[KNOWN].pop(key)
    has_same_files = known and known.files == _identities(known.analysis.files)
    if not (known and has_same_files and _is_same(known.analysis.plan.machine, survey())):
        analysis = analyze(graph, outputs=outputs)
        known = _Known(analysis, _identities(analysis.files))
    if known.analysis.plan.valid and not current_pace().is_late:
        SESSION.caches[KNOWN].put(key, known)
    return known.analysis


def _identities(paths: Iterable[str]) -> Hashable:
    return frozenset(map(identity, paths))


def _is_same(then: Machine, now: Machine) -> bool:
    def cards(machine: Machine) -> list[Any]:
        return [replace(card, free_bytes=None, reclaimable_bytes=None) for card in machine.cards]

    if (then.main, cards(then)) != (now.main, cards(now)):
        return False
    sizes = ((usable_bytes(then, device), usable_bytes(now, device)) for device in (CPU, *now.visible))
    return all(math.isclose(*pair, rel_tol=_SAME_MEMORY) for pair in sizes)

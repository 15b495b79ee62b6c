"""Queuing a graph again, as it is or with a new seed, prompt or LoRA strength, without planning it again."""

import json
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ...caches import CacheId
from ...devices.machine import CPU, Machine
from ...graph_format import check_api_graph
from ...pacing import current_pace
from ...planning.budget import usable_bytes
from ..estimate.text import token_sizes
from ..memory import survey
from ..session.state import SESSION
from .analyzer import Analysis, analyze
from .prompt import planned_inputs
from .sizes import identity
from .weightless_nodes import MAX_TEXT

_SAME_MEMORY = 0.02  # free memory never stands still, and each stage is planned for it when it starts
_TEXT_INPUTS = {"StagehandTextEncode": ("positive", "negative"), "CLIPTextEncode": ("text",)}

Texts = dict[tuple[str, str], str]  # by node and input


@dataclass(frozen=True)
class _Known:
    analysis: Analysis
    files: Hashable
    texts: Texts


KNOWN = CacheId[_Known](4, is_large=True)  # each holds its twins


def analysis_for_queue(graph: Any, outputs: Any) -> Analysis:
    """Analyzes the graph, or reuses a valid plan. A refusal always rests on the present figures."""
    check_api_graph(graph)
    planned = {node_id: [entry["class_type"], planned_inputs(entry)] for node_id, entry in graph.items()}
    texts = _texts_of(graph)
    for node_id, name in texts:
        planned[node_id][1][name] = ""
    key = json.dumps([planned, outputs, SESSION.seen_outputs.changes], sort_keys=True)
    known = SESSION.caches[KNOWN].pop(key)
    if not (known and _still_holds(known, texts)):
        analysis = analyze(graph, outputs=outputs)
        known = _Known(analysis, _identities(analysis.files), texts)
    if known.analysis.plan.valid and not current_pace().is_late:
        SESSION.caches[KNOWN].put(key, known)
    return known.analysis


def _texts_of(graph: Any) -> Texts:
    """The prompts that are typed into plain text nodes, and short enough to be tokenized for a plan."""
    return {
        (node_id, name): text
        for node_id, entry in graph.items()
        for name in _TEXT_INPUTS.get(entry["class_type"], ())
        if isinstance(text := entry.get("inputs", {}).get(name), str) and len(text) <= MAX_TEXT
    }


def _still_holds(known: _Known, texts: Texts) -> bool:
    analysis = known.analysis
    if known.files != _identities(analysis.files) or not _is_same(analysis.plan.machine, survey()):
        return False
    if texts.keys() != known.texts.keys():
        return False
    changed = ((at[0], known.texts[at], text) for at, text in texts.items() if text != known.texts[at])
    return all(_encode_alike(analysis.tokenizers.get(node_id), *pair) for node_id, *pair in changed)


def _encode_alike(tokenize: Callable[..., Any] | None, old: str, new: str) -> bool:
    if tokenize is None:
        return False
    try:
        return token_sizes(tokenize(old)) == token_sizes(tokenize(new))
    except Exception:  # reading the graph will name the node
        return False


def _identities(paths: Iterable[str]) -> Hashable:
    return frozenset(map(identity, paths))


def _is_same(then: Machine, now: Machine) -> bool:
    def cards(machine: Machine) -> list[Any]:
        return [replace(card, free_bytes=None, reclaimable_bytes=None) for card in machine.cards]

    if (then.main, cards(then)) != (now.main, cards(now)):
        return False
    sizes = ((usable_bytes(then, device), usable_bytes(now, device)) for device in (CPU, *now.visible))
    return all(math.isclose(*pair, rel_tol=_SAME_MEMORY) for pair in sizes)

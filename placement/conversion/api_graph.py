"""Converting a graph in API format, to Stagehand's nodes and back."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..graph_format import check_api_graph, is_link
from . import restoring
from .restoration import StagedNode
from .rules import (
    ORIGIN,
    Moved,
    NewNode,
    OldNode,
    Replacement,
    Skipped,
    Stays,
    is_of_interest,
    replacement_for,
)
from .shapes import Install

Graph = dict[str, dict[str, Any]]

ADDED_MARK = "."


def convert(graph: Any, install: Install, marks_added: bool = False) -> tuple[Graph, list[Skipped]]:
    """Converts a graph. Every node keeps its id, and added ones get the next free numbers.

    With `marks_added` they get ids such as 4.1, which no muted or hidden node of the editor can have.
    """
    check_api_graph(graph)
    graph = copy.deepcopy(graph)
    links, classes = _links_by_source(graph), {entry["class_type"] for entry in graph.values()}
    free_ids = _free_ids(graph, links)

    skipped = []
    for node_id, entry in list(graph.items()):
        if not is_of_interest(entry["class_type"]):
            continue
        inputs = entry.get("inputs", {})
        values = {name: value for name, value in inputs.items() if not is_link(value)}
        used = {link[1] for link in links[node_id]}
        old = OldNode(entry["class_type"], values, inputs.keys() - values.keys(), used)
        try:
            replacement = replacement_for(old, install, classes)
        except Stays as reason:
            skipped.append(Skipped(node_id, f"{old.class_type:.80}: {reason}"))
            continue
        if replacement:
            marked = (f"{node_id}{ADDED_MARK}{number}" for number in itertools.count(1))
            fresh = (each for each in marked if each not in graph) if marks_added else free_ids
            ids = {new: node_id if new is replacement.heir else next(fresh) for new in replacement.nodes}
            _replace(graph, node_id, replacement, ids, links[node_id])
            if origin := replacement.origin(old):
                graph[node_id]["_meta"] = {**_meta_of(entry), ORIGIN: origin}
    return graph, skipped


def restore(graph: Any, install: Install) -> tuple[Graph, list[Skipped], list[Skipped]]:
    """Converts a graph back to stock. Returns it, the nodes that stay, and notes on what differs."""
    check_api_graph(graph)
    links = _links_by_source(graph)
    staged = {name: _staged_node(name, entry, links[name]) for name, entry in graph.items()}
    restoration, free_ids = restoring.restore(staged, install), _free_ids(graph, links)
    ids = {new: place.heir_of or next(free_ids) for new, place in restoration.places.items()}

    def followed(value: Any) -> Any:
        """None for an input that is not there."""
        for _ in range(len(graph) + 1):
            if isinstance(value, Moved):
                value = graph[value.node_id].get("inputs", {}).get(value.name)
            source = restoration.outputs.get(tuple(value)) if is_link(value) else None
            if not isinstance(source, Moved):
                return [ids[source[0]], source[1]] if source else copy.deepcopy(value)
            value = source
        return None  # a loop of Releases

    def inputs_of(given: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {name: followed(value) for name, value in given.items()}
        return {name: value for name, value in inputs.items() if value is not None or given[name] is None}

    restored = {
        name: {**entry, "inputs": inputs_of(entry.get("inputs", {}))}
        for name, entry in graph.items()
        if name not in restoration.removed
    }
    for new, new_id in ids.items():
        restored[new_id] = {"class_type": new.class_type, "inputs": inputs_of(new.inputs)}
        meta = {key: each for key, each in _meta_of(graph.get(new_id, {})).items() if key != ORIGIN}
        if meta and not str(meta.get("title")).startswith("Stagehand "):
            restored[new_id]["_meta"] = meta
    return restored, restoration.skipped, restoration.notes


def _staged_node(node_id: str, entry: dict[str, Any], users: list[list[Any]]) -> StagedNode:
    inputs = entry.get("inputs", {})
    values = {name: value for name, value in inputs.items() if not is_link(value)}
    links = {name: (value[0], value[1]) for name, value in inputs.items() if name not in values}
    used, origin = {link[1] for link in users}, _meta_of(entry).get(ORIGIN)
    return StagedNode(node_id, entry["class_type"], values, links, used, origin=origin)


def _meta_of(entry: dict[str, Any]) -> dict[str, Any]:
    return meta if isinstance(meta := entry.get("_meta"), dict) else {}


def _links_by_source(graph: Graph) -> dict[str, list[list[Any]]]:
    links: dict[str, list[list[Any]]] = defaultdict(list)
    for entry in graph.values():
        for link in filter(is_link, entry.get("inputs", {}).values()):
            links[link[0]].append(link)
    return links


def _free_ids(graph: Graph, links: Iterable[str]) -> Iterator[str]:
    taken = [int(each) for each in (*graph, *links) if each.isdecimal() and len(each) < 16]
    return map(str, itertools.count(max(taken, default=0) + 1))


def _replace(
    graph: Graph, node_id: str, replacement: Replacement, ids: dict[NewNode, str], links: list[list[Any]]
) -> None:
    old = graph[node_id]
    given = old.get("inputs", {})
    for new, new_id in ids.items():
        inputs = {}
        for name, value in new.inputs.items():
            if not isinstance(value, Moved):
                inputs[name] = [ids[value], 0] if isinstance(value, NewNode) else value
            elif value.name in given:
                inputs[name] = given[value.name]  # the same list, so a link follows its source's conversion
        graph[new_id] = {"class_type": new.class_type, "inputs": inputs}
    if "_meta" in old:
        graph[node_id]["_meta"] = old["_meta"]
    for link in links:
        if source := replacement.outputs.get(link[1]):
            link[:] = ids[source[0]], source[1]

"""Converting a graph in API format."""

import copy
import itertools
from collections import defaultdict
from typing import Any

from ..graph_format import check_api_graph, is_link
from .rules import Moved, NewNode, OldNode, Replacement, Skipped, Stays, is_of_interest, replacement_for
from .shapes import Install

Graph = dict[str, dict[str, Any]]

ADDED_MARK = "."


def convert(graph: Any, install: Install, marks_added: bool = False) -> tuple[Graph, list[Skipped]]:
    """Converts a graph. Every node keeps its id, and added ones get the next free numbers.

    With `marks_added` they get ids such as 4.1, which no muted or hidden node of the editor can have.
    """
    check_api_graph(graph)
    graph = copy.deepcopy(graph)
    links: dict[str, list[list[Any]]] = defaultdict(list)  # by the node that they come from
    for entry in graph.values():
        for link in filter(is_link, entry.get("inputs", {}).values()):
            links[link[0]].append(link)
    classes = {entry["class_type"] for entry in graph.values()}
    taken = [int(each) for each in (*graph, *links) if each.isdecimal() and len(each) < 16]
    free_ids = map(str, itertools.count(max(taken, default=0) + 1))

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
    return graph, skipped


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

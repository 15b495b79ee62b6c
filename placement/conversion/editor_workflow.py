"""A workflow in the editor's format while it is rewritten: its graphs, links and free ids."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import StagehandError
from ..graph_format import MAX_NODES, is_editor_workflow
from .editor_nodes import Json
from .references import References

_LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
_SUBGRAPH_INPUTS = -10  # the node that a subgraph's inputs come from


@contextmanager
def opened(workflow: Any) -> Iterator["EditorWorkflow"]:
    """Gives a copy to work on, and says so if the workflow turns out to be damaged."""
    if not is_editor_workflow(workflow):
        raise StagehandError("workflow must be an object with a list of nodes, as the editor saves it.")
    try:
        yield EditorWorkflow(copy.deepcopy(workflow))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise StagehandError(
            f"The workflow is damaged ({error!r:.120}). Open it in the editor, and save it again."
        ) from error


class EditorWorkflow:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._subgraphs = {each["id"]: each for each in _definitions(root)}
        self._graphs = graphs = [root, *self._subgraphs.values()]
        nodes = [node for graph in graphs for node in graph["nodes"]]
        if len(nodes) > MAX_NODES:
            raise StagehandError(
                f"workflow has {len(nodes):,} nodes, and Stagehand reads up to {MAX_NODES:,}."
            )
        self.classes = {node["type"] for node in nodes}
        self.references = References(root, nodes)
        self._has_link_arrays = "state" not in root  # version 0.4
        for graph in graphs:
            links = filter(None, graph.get("links") or ())
            graph["links"] = [
                each if isinstance(each, dict) else dict(zip(_LINK_FIELDS, each, strict=False))
                for each in links
            ]
        self.node_ids = self._unused("last_node_id", "lastNodeId", "nodes")
        self._link_ids = self._unused("last_link_id", "lastLinkId", "links")

    def rewritten(self, rewrite: Callable[[Json, str], None]) -> Json:
        """Gives `rewrite` each graph, inner ones first, with its path. That of node 30 in 57 is 57:30."""
        self._visit(self._root, "", set(), rewrite)
        self.references.finish()
        # All graphs of a workflow count from the same numbers.
        counters = {"lastNodeId": next(self.node_ids) - 1, "lastLinkId": next(self._link_ids) - 1}
        for graph in self._graphs:
            if "state" in graph:
                graph["state"] |= counters
        if self._has_link_arrays:
            self._root["last_node_id"], self._root["last_link_id"] = counters.values()
            self._root["links"] = [[link.get(key) for key in _LINK_FIELDS] for link in self._root["links"]]
        return self._root

    def add_link(self, graph: Json, origin_id: Any, slot: int, kind: str) -> Json:
        """Its target is still to be set."""
        link = {"id": next(self._link_ids), "origin_id": origin_id, "origin_slot": slot, "type": kind}
        graph["links"].append(link)
        return link

    def _visit(self, graph: Json, path: str, done: set[str], rewrite: Callable[[Json, str], None]) -> None:
        for node in graph["nodes"]:
            if subgraph := self._subgraphs.get(node["type"]):
                if node["type"] not in done:
                    done.add(node["type"])
                    self._visit(subgraph, f"{path}{node['id']}:", done, rewrite)
                self.references.follow_into(graph, node)
        rewrite(graph, path)

    def _unused(self, old_counter: str, counter: str, items: str) -> Iterator[int]:
        used: list[Any] = [self._root.get(old_counter)]
        for graph in self._graphs:
            used += [graph.get("state", {}).get(counter), *(each["id"] for each in graph[items])]
        return itertools.count(max((int(each) for each in used if str(each).isdecimal()), default=0) + 1)


def links_into(graph: Json, node: Json) -> dict[str, Json]:
    """By the input's name. A link's own target_slot is often out of date."""
    names = {entry.get("link"): entry["name"] for entry in node.get("inputs") or ()}
    return {names[link["id"]]: link for link in graph["links"] if link["id"] in names}


def links_from(graph: Json, node: Json) -> list[Json]:
    links = (*graph["links"], *(graph.get("floatingLinks") or ()))
    return [link for link in links if str(link["origin_id"]) == str(node["id"])]


def list_links_at_their_outputs(graph: Json) -> None:
    """Each output lists its links again, which the editor keeps in both places."""
    by_output: dict[tuple[str, int], list[int]] = {}
    for link in graph["links"]:
        by_output.setdefault((str(link["origin_id"]), link["origin_slot"]), []).append(link["id"])
    sources = [(node["id"], node.get("outputs"), "links") for node in graph["nodes"]]
    for node_id, outputs, key in (*sources, (_SUBGRAPH_INPUTS, graph.get("inputs"), "linkIds")):
        for slot, output in enumerate(outputs or ()):
            ids = by_output.get((str(node_id), slot), [])
            if set(ids) != set(output.get(key) or ()):
                output[key] = ids


def _definitions(graph: Json) -> Iterator[Json]:
    for subgraph in (graph.get("definitions") or {}).get("subgraphs") or ():
        yield subgraph
        yield from _definitions(subgraph)

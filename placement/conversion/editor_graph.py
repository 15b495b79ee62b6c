"""Converting a workflow in the editor's format, with its subgraphs."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from ..errors import StagehandError
from ..graph_format import MAX_NODES, is_editor_workflow
from . import editor_nodes, layout
from .editor_nodes import Json
from .references import References
from .rules import Moved, NewNode, OldNode, Replacement, Skipped, Stays, is_of_interest, replacement_for
from .shapes import Install

_LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
_SUBGRAPH_INPUTS = -10  # the node that a subgraph's inputs come from


def convert(workflow: Any, install: Install) -> tuple[Json, list[Skipped]]:
    """Nodes and links keep their ids. A node in a subgraph is reported by its path, such as 57:30."""
    if not is_editor_workflow(workflow):
        raise StagehandError("workflow must be an object with a list of nodes, as the editor saves it.")
    try:
        conversion = _Conversion(copy.deepcopy(workflow), install)
        return conversion.run(), conversion.skipped
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise StagehandError(
            f"The workflow is damaged ({error!r:.120}). Open it in the editor, and save it again."
        ) from error


class _Conversion:
    def __init__(self, root: Json, install: Install) -> None:
        self._root, self._install = root, install
        self.skipped: list[Skipped] = []
        self._subgraphs = {each["id"]: each for each in _definitions(root)}
        self._graphs = graphs = [root, *self._subgraphs.values()]
        nodes = [node for graph in graphs for node in graph["nodes"]]
        if len(nodes) > MAX_NODES:
            raise StagehandError(
                f"workflow has {len(nodes):,} nodes, and Stagehand reads up to {MAX_NODES:,}."
            )
        self._classes = {node["type"] for node in nodes}
        self._references = References(root, nodes)
        self._has_link_arrays = "state" not in root  # version 0.4
        for graph in graphs:
            links = filter(None, graph.get("links") or ())
            graph["links"] = [
                each if isinstance(each, dict) else dict(zip(_LINK_FIELDS, each, strict=False))
                for each in links
            ]
        self._node_ids = self._unused("last_node_id", "lastNodeId", "nodes")
        self._link_ids = self._unused("last_link_id", "lastLinkId", "links")

    def run(self) -> Json:
        self._convert(self._root, "", set())
        self._references.finish()
        # All graphs of a workflow count from the same numbers.
        counters = {"lastNodeId": next(self._node_ids) - 1, "lastLinkId": next(self._link_ids) - 1}
        for graph in self._graphs:
            if "state" in graph:
                graph["state"] |= counters
        if self._has_link_arrays:
            self._root["last_node_id"], self._root["last_link_id"] = counters.values()
            self._root["links"] = [[link.get(key) for key in _LINK_FIELDS] for link in self._root["links"]]
        return self._root

    def _unused(self, old_counter: str, counter: str, items: str) -> Iterator[int]:
        used: list[Any] = [self._root.get(old_counter)]
        for graph in self._graphs:
            used += [graph.get("state", {}).get(counter), *(each["id"] for each in graph[items])]
        return itertools.count(max((int(each) for each in used if str(each).isdecimal()), default=0) + 1)

    def _convert(self, graph: Json, path: str, done: set[str]) -> None:
        added: list[Json] = []
        for node in list(graph["nodes"]):
            if subgraph := self._subgraphs.get(node["type"]):
                if node["type"] not in done:
                    done.add(node["type"])
                    self._convert(subgraph, f"{path}{node['id']}:", done)
                self._references.follow_into(graph, node)
            elif is_of_interest(node["type"]):
                try:
                    replacement = replacement_for(self._read(graph, node), self._install, self._classes)
                except Stays as reason:
                    self.skipped.append(Skipped(f"{path}{node['id']}", f"{node['type']:.80}: {reason}"))
                    continue
                if replacement:
                    added += self._replace(graph, node, replacement)
        settled = graph["nodes"][: len(graph["nodes"]) - len(added)]
        for node in added:
            layout.settle(node, settled)
            settled.append(node)

    def _read(self, graph: Json, node: Json) -> OldNode:
        return OldNode(
            node["type"],
            editor_nodes.values_of(node, self._install.shape_of(node["type"])),
            _links_into(graph, node).keys() | self._references.shown_outside(graph, node),
            {link["origin_slot"] for link in _links_from(graph, node)},
        )

    def _replace(self, graph: Json, old: Json, replacement: Replacement) -> list[Json]:
        """Returns the nodes that still need a place."""
        ids = {
            new: old["id"] if new is replacement.heir else next(self._node_ids) for new in replacement.nodes
        }
        face, *added = written = editor_nodes.write(old, replacement, ids, self._install)
        nodes = {new: next(each for each in written if each["id"] == ids[new]) for new in ids}
        self._rewire(graph, old, replacement, nodes)
        graph["nodes"][graph["nodes"].index(old)] = face
        graph["nodes"] += added
        self._references.note(graph, old, replacement, nodes)
        return added

    def _rewire(self, graph: Json, old: Json, replacement: Replacement, nodes: dict[NewNode, Json]) -> None:
        incoming, outgoing = _links_into(graph, old), _links_from(graph, old)
        for link in outgoing:
            source, link["origin_slot"] = replacement.outputs[link["origin_slot"]]
            link["origin_id"] = nodes[source]["id"]
            if link in graph["links"]:  # and is not left floating
                nodes[source]["outputs"][link["origin_slot"]]["links"].append(link["id"])
        placed = set()
        for new, node in nodes.items():
            for slot, entry in enumerate(node["inputs"]):
                value = new.inputs.get(entry["name"])
                if isinstance(value, NewNode):
                    link = self._add_link(graph, nodes[value], 0, entry["type"])
                elif isinstance(value, Moved) and value.name in incoming:
                    link = incoming[value.name]
                    if value.name in placed:  # one name for several ModelConfigs
                        link = self._add_link(graph, _origin(graph, link), link["origin_slot"], link["type"])
                    placed.add(value.name)
                else:
                    continue
                link["target_id"], link["target_slot"], entry["link"] = node["id"], slot, link["id"]

    def _add_link(self, graph: Json, origin: Json, slot: int, kind: str) -> Json:
        link = {"id": next(self._link_ids), "origin_id": origin["id"], "origin_slot": slot, "type": kind}
        graph["links"].append(link)
        is_inputs = origin["id"] == _SUBGRAPH_INPUTS
        output, key = (graph["inputs"][slot], "linkIds") if is_inputs else (origin["outputs"][slot], "links")
        output[key] = [*(output.get(key) or ()), link["id"]]
        return link


def _definitions(graph: Json) -> Iterator[Json]:
    for subgraph in (graph.get("definitions") or {}).get("subgraphs") or ():
        yield subgraph
        yield from _definitions(subgraph)


def _origin(graph: Json, link: Json) -> Json:
    return next(
        (each for each in graph["nodes"] if each["id"] == link["origin_id"]), {"id": link["origin_id"]}
    )


def _links_into(graph: Json, node: Json) -> dict[str, Json]:
    """By the input's name. A link's own target_slot is often out of date."""
    names = {entry.get("link"): entry["name"] for entry in node.get("inputs") or ()}
    return {names[link["id"]]: link for link in graph["links"] if link["id"] in names}


def _links_from(graph: Json, node: Json) -> list[Json]:
    links = (*graph["links"], *(graph.get("floatingLinks") or ()))
    return [link for link in links if str(link["origin_id"]) == str(node["id"])]

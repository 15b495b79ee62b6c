"""Converting a workflow in the editor's format, with its subgraphs."""

from typing import Any

from . import editor_nodes, layout
from .editor_nodes import Json
from .editor_workflow import EditorWorkflow, links_from, links_into, list_links_at_their_outputs, opened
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


def convert(workflow: Any, install: Install) -> tuple[Json, list[Skipped]]:
    """Nodes and links keep their ids. A node in a subgraph is reported by its path, such as 57:30."""
    with opened(workflow) as copy:
        conversion = _Conversion(copy, install)
        return copy.rewritten(conversion.rewrite), conversion.skipped


class _Conversion:
    def __init__(self, workflow: EditorWorkflow, install: Install) -> None:
        self._workflow, self._install = workflow, install
        self.skipped: list[Skipped] = []

    def rewrite(self, graph: Json, path: str) -> None:
        added: list[tuple[Json, Json]] = []  # each with the face that it serves
        for node in [each for each in graph["nodes"] if is_of_interest(each["type"])]:
            old = self._read(graph, node)
            try:
                replacement = replacement_for(old, self._install, self._workflow.classes)
            except Stays as reason:
                self.skipped.append(Skipped(f"{path}{node['id']}", f"{node['type']:.80}: {reason}"))
                continue
            if replacement:
                face, *others = self._replace(graph, node, replacement, replacement.origin(old))
                added += [(each, face) for each in others]
        list_links_at_their_outputs(graph)
        layout.settle_all(graph, added)

    def _read(self, graph: Json, node: Json) -> OldNode:
        return OldNode(
            node["type"],
            editor_nodes.values_of(node, self._install.shape_of(node["type"])),
            links_into(graph, node).keys() | self._workflow.references.shown_outside(graph, node),
            {link["origin_slot"] for link in links_from(graph, node)},
        )

    def _replace(self, graph: Json, old: Json, replacement: Replacement, origin: Json | None) -> list[Json]:
        """Returns the face, and then the nodes that still need a place."""
        fresh = self._workflow.node_ids
        ids = {new: old["id"] if new is replacement.heir else next(fresh) for new in replacement.nodes}
        face, *added = written = editor_nodes.write(old, replacement, ids, self._install)
        nodes = {new: next(each for each in written if each["id"] == ids[new]) for new in ids}
        if origin:
            nodes[replacement.heir]["properties"][ORIGIN] = origin
        self._rewire(graph, old, replacement, nodes)
        graph["nodes"][graph["nodes"].index(old)] = face
        graph["nodes"] += added
        for new, node in nodes.items():
            self._workflow.references.note(graph, old, new, node, is_face=node is face)
        return written

    def _rewire(self, graph: Json, old: Json, replacement: Replacement, nodes: dict[NewNode, Json]) -> None:
        incoming = links_into(graph, old)
        for link in links_from(graph, old):
            source, link["origin_slot"] = replacement.outputs[link["origin_slot"]]
            link["origin_id"] = nodes[source]["id"]
        for new, node in nodes.items():
            for slot, entry in enumerate(node["inputs"]):
                value = new.inputs.get(entry["name"])
                if isinstance(value, NewNode):
                    link = self._workflow.add_link(graph, nodes[value]["id"], 0, entry["type"])
                elif isinstance(value, Moved) and value.name in incoming:
                    link = incoming[value.name]
                else:
                    continue
                link["target_id"], link["target_slot"], entry["link"] = node["id"], slot, link["id"]

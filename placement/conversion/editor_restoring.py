"""Converting a workflow in the editor's format back to stock."""

from dataclasses import replace
from typing import Any

from . import editor_nodes, layout, restoring
from .editor_nodes import Json
from .editor_workflow import EditorWorkflow, links_from, links_into, list_links_at_their_outputs, opened
from .restoration import Place, Restoration, StagedNode
from .rules import ORIGIN, Moved, NewNode, Skipped
from .shapes import Install


def restore(workflow: Any, install: Install) -> tuple[Json, list[Skipped], list[Skipped]]:
    """Returns the workflow, the nodes that stay, and notes on what differs."""
    skipped: list[Skipped] = []
    notes: list[Skipped] = []

    def rewrite(graph: Json, path: str) -> None:
        done = _GraphRestorer(copy, graph, install).run()
        for found, own in ((skipped, done.skipped), (notes, done.notes)):
            found += [replace(each, node_id=path + each.node_id) for each in own]

    with opened(workflow) as copy:
        return copy.rewritten(rewrite), skipped, notes


class _GraphRestorer:
    def __init__(self, workflow: EditorWorkflow, graph: Json, install: Install) -> None:
        self._workflow, self._graph, self._install = workflow, graph, install
        self._old = {str(node["id"]): node for node in graph["nodes"]}
        self._incoming = {name: links_into(graph, node) for name, node in self._old.items()}
        self._staged = {name: self._read(name, node) for name, node in self._old.items()}

    def run(self) -> Restoration:
        graph, restoration = self._graph, restoring.restore(self._staged, self._install)
        written = {new: self._write(new, place) for new, place in restoration.places.items()}
        self._move_origins(restoration, written)
        self._move_targets(restoration, written)
        graph["nodes"] = [node for name, node in self._old.items() if name not in restoration.removed]
        firsts: dict[str, Json] = {}
        added = []
        for new, node in written.items():
            first = firsts.setdefault(restoration.places[new].looks_of, node)
            added += [] if first is node else [(node, first)]
        graph["nodes"] += [*firsts.values(), *(node for node, _ in added)]
        list_links_at_their_outputs(graph)
        layout.settle_all(graph, added)
        return restoration

    def _read(self, node_id: str, node: Json) -> StagedNode:
        is_ours = str(node["type"]).startswith("Stagehand")
        incoming = self._incoming[node_id].items()
        return StagedNode(
            node_id,
            str(node["type"]),
            editor_nodes.values_of(node, self._install.shape_of(node["type"])) if is_ours else {},
            {name: (str(link["origin_id"]), link["origin_slot"]) for name, link in incoming},
            {link["origin_slot"] for link in links_from(self._graph, node)} if is_ours else set(),
            self._workflow.references.shown_outside(self._graph, node),
            (node.get("properties") or {}).get(ORIGIN),
        )

    def _write(self, new: NewNode, place: Place) -> Json:
        moved = {
            each: self._staged[str(each.node_id)] for each in new.inputs.values() if isinstance(each, Moved)
        }
        values = {each: old.values[each.name] for each, old in moved.items() if each.name in old.values}
        face, sources = self._old[place.looks_of], [self._old[old.id] for old in moved.values()]
        node_id = self._old[place.heir_of]["id"] if place.heir_of else next(self._workflow.node_ids)
        node = {"id": node_id, **editor_nodes.write_stock(new, values, face, sources, self._install)}
        for old in {each["id"]: each for each in sources}.values():
            self._workflow.references.note(self._graph, old, new, node, is_face=old is face)
        return node

    def _move_origins(self, restoration: Restoration, written: dict[NewNode, Json]) -> None:
        for link in (*self._graph["links"], *(self._graph.get("floatingLinks") or ())):
            output = str(link["origin_id"]), link["origin_slot"]
            source = restoration.outputs.get(output)
            for _ in self._old:  # bounded, since Releases may form a loop
                if not isinstance(source, Moved) or source.name not in self._incoming[str(source.node_id)]:
                    break
                feeding = self._incoming[str(source.node_id)][source.name]
                output = self._staged[str(source.node_id)].links[source.name]
                link["origin_id"], link["origin_slot"] = feeding["origin_id"], feeding["origin_slot"]
                source = restoration.outputs.get(output)
            if source and not isinstance(source, Moved):
                link["origin_id"], link["origin_slot"] = written[source[0]]["id"], source[1]

    def _move_targets(self, restoration: Restoration, written: dict[NewNode, Json]) -> None:
        """Also drops the links that lead to or from what is gone."""
        graph, placed = self._graph, set()
        gone = {link["id"] for name in restoration.removed for link in self._incoming[name].values()}
        absent = restoration.removed - {str(node["id"]) for node in written.values()}
        loose = {link["id"] for link in graph["links"] if str(link["origin_id"]) in absent}
        for new, node in written.items():
            for slot, entry in enumerate(node["inputs"]):
                value = new.inputs.get(entry["name"])
                link = (
                    self._incoming[str(value.node_id)].get(value.name) if isinstance(value, Moved) else None
                )
                if link is None or link["id"] in loose:
                    continue
                if link["id"] in placed:  # one CLIP for two prompts
                    link = self._workflow.add_link(
                        graph, link["origin_id"], link["origin_slot"], link["type"]
                    )
                placed.add(link["id"])
                link["target_id"], link["target_slot"], entry["link"] = node["id"], slot, link["id"]
        _drop_links(graph, (gone - placed) | loose)
        if floating := graph.get("floatingLinks"):
            ends = ("origin_id", "target_id")
            floating[:] = [link for link in floating if absent.isdisjoint(str(link[end]) for end in ends)]


def _drop_links(graph: Json, ids: set[int]) -> None:
    graph["links"] = [link for link in graph["links"] if link["id"] not in ids]
    for entry in (entry for node in graph["nodes"] for entry in node.get("inputs") or ()):
        if entry.get("link") in ids:
            entry["link"] = None
    extra = graph.get("extra") or {}
    for holder in (*(graph.get("outputs") or ()), *(graph.get("reroutes") or extra.get("reroutes") or ())):
        holder["linkIds"] = [each for each in holder.get("linkIds") or () if each not in ids]

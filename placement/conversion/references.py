"""The places where an editor workflow names a widget, which must follow it to its new node and name.

They are a subgraph's promoted widgets, the inputs of app mode, and %Node.widget% in file names.
"""

import re
from collections.abc import Mapping
from typing import Any

from .editor_nodes import SEARCH_NAME, Json
from .rules import Moved, NewNode

Widget = tuple[str, str]  # the node's id and the widget's name


class References:
    def __init__(self, root: Json, nodes: list[Json]) -> None:
        self._root, self._nodes = root, nodes
        # By the id of the subgraph, or None for the root.
        self._moves: dict[str | None, dict[Widget, list[Widget]]] = {}
        self._promoted: dict[str, set[Widget]] = {}
        for node in nodes:
            self._promoted.setdefault(node["type"], set()).update(map(_widget, _promoted_by(node)))
        self._tokens: dict[str, tuple[Json, str, str]] = {}  # the new node, its old name, the widget

    def shown_outside(self, graph: Json, node: Json) -> set[str]:
        shown = self._promoted.get(graph.get("id", ""), ())
        return {name for node_id, name in shown if node_id == str(node["id"])}

    def note(self, graph: Json, old: Json, new: NewNode, node: Json, is_face: bool) -> None:
        """Notes which widgets of `old` have gone to `node`, which is `new` as it was drawn."""
        moves, old_id = self._moves_in(graph), str(old["id"])
        aliases = (old.get("properties") or {}).get(SEARCH_NAME, old["type"]), old.get("title")
        for name, value in new.inputs.items():
            if isinstance(value, Moved) and value.node_id in (None, old_id):
                moves.setdefault((old_id, value.name), []).append((str(node["id"]), name))
                for alias in filter(None, aliases) if is_face else ():
                    self._tokens.setdefault(f"%{alias}.{value.name}%", (node, alias, name))

    def follow_into(self, graph: Json, host: Json) -> None:
        """Updates a subgraph's node, once that subgraph is converted."""
        inner, outer, host_id = self._moves.get(host["type"], {}), self._moves_in(graph), str(host["id"])
        if entries := _promoted_by(host):
            host["properties"]["proxyWidgets"] = _followed(entries, inner)
        # One level further out, such a widget is named after its node.
        for (node_id, name), homes in inner.items():
            outer[host_id, f"{node_id}: {name}"] = [(host_id, f"{each}: {new}") for each, new in homes]

    def finish(self) -> None:
        app = (self._root.get("extra") or {}).get("linearData") or {}
        if app.get("inputs"):
            moves, root_id = self._moves_in(self._root), self._root.get("id")
            # Newer editors write the node as graph:node:widget.
            spelt_out = {
                (f"{root_id}:{node_id}:{name}", name): [
                    (f"{root_id}:{each}:{new}", new) for each, new in homes
                ]
                for (node_id, name), homes in moves.items()
            }
            app["inputs"] = _followed(app["inputs"], moves | spelt_out)
        for node in self._nodes:
            for key in ("widgets_values", "widgets_values_named"):
                values = node.get(key) or {}
                for index, value in list(values.items() if isinstance(values, dict) else enumerate(values)):
                    if isinstance(value, str):
                        values[index] = re.sub("%[^%]+%", self._token, value)

    def _token(self, match: re.Match[str]) -> str:
        """It goes by the node's title, because the new class may stand for several old ones."""
        if match[0] not in self._tokens:
            return match[0]
        node, alias, name = self._tokens[match[0]]
        return f"%{node.setdefault('title', alias)}.{name}%"

    def _moves_in(self, graph: Json) -> dict[Widget, list[Widget]]:
        return self._moves.setdefault(None if graph is self._root else graph["id"], {})


def _promoted_by(node: Json) -> list[list[Any]]:
    entries = (node.get("properties") or {}).get("proxyWidgets")
    return entries if isinstance(entries, list) else []


def _widget(entry: list[Any]) -> Widget:
    return str(entry[0]), entry[1]


def _followed(entries: list[list[Any]], moves: Mapping[Widget, list[Widget]]) -> list[list[Any]]:
    """A widget that became several has the others at the end, because saved values go by position."""
    followed: list[list[Any]] = []
    others: list[list[Any]] = []
    for entry in entries:
        first, *rest = [[*home, *entry[2:]] for home in moves.get(_widget(entry), ())] or [entry]
        followed.append(first)
        others += rest
    return followed + others

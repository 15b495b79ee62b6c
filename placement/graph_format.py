"""ComfyUI's API format: nodes by id, each with a class and inputs."""

from collections.abc import Callable
from typing import Any

from .errors import StagehandError

MAX_NODES = 5_000


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and type(value[1]) is int


def with_sources(get_node: Callable[[str], Any], node_id: str) -> list[Any]:
    """That node first, then all that lead to it."""
    seen, found = {node_id}, [get_node(node_id)]
    for node in found:
        for value in node["inputs"].values():
            if is_link(value) and value[0] not in seen:
                seen.add(value[0])
                found.append(get_node(value[0]))
    return found


def is_editor_workflow(data: Any) -> bool:
    return isinstance(data, dict) and isinstance(data.get("nodes"), list)


def check_api_graph(graph: Any) -> None:
    """Raises for what is not a graph at all."""
    if not isinstance(graph, dict):
        raise StagehandError("prompt must be an object of nodes by id, as ComfyUI's Export (API) saves.")
    if is_editor_workflow(graph):
        raise StagehandError("prompt is in the editor's format. Save it with Export (API) and send that.")
    if len(graph) > MAX_NODES:
        raise StagehandError(f"prompt has {len(graph):,} nodes, and Stagehand reads up to {MAX_NODES:,}.")
    for node_id, entry in graph.items():
        is_node = isinstance(entry, dict) and isinstance(entry.get("class_type"), str)
        if not is_node or not isinstance(entry.get("inputs", {}), dict):
            raise StagehandError(f"Node {node_id!s:.40} must be an object with a class_type and inputs.")

"""Questions about the prompt that is running."""

from collections.abc import Callable
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from . import files
from .queue import running_prompts


def output_is_used(index: int) -> bool:
    """Whether anything is linked to that output of the executing node. True when that cannot be told.

    It asks the queue because `fingerprint_inputs`, which must give the same answer, gets no prompt.
    """
    context = get_executing_context()
    prompt = context and running_prompts().get(context.prompt_id)
    if not prompt or context.node_id not in prompt:
        return True
    return any([context.node_id, index] in node["inputs"].values() for node in prompt.values())


def upstream_paths(get_node: Callable[[str], Any], node_id: str) -> set[str] | None:
    """The files of the ModelConfig nodes that lead to this node; None if another node supplies a name."""
    paths: set[str] = set()
    seen, waiting = {node_id}, [node_id]
    while waiting:
        node = get_node(waiting.pop())
        if node["class_type"] == "StagehandModelConfig":
            if is_link(name := node["inputs"]["file"]):
                return None
            paths.update(files.matches(name).values())
        sources = {value[0] for value in node["inputs"].values() if is_link(value)} - seen
        seen |= sources
        waiting += sources
    return paths

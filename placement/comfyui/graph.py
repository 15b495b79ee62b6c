"""Questions about the prompt that is running."""

from typing import Any

import server
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from . import files


def output_is_used(index: int) -> bool:
    """Whether anything is linked to that output of the executing node. True when that cannot be told.

    It asks the queue because `fingerprint_inputs`, which must give the same answer, gets no prompt.
    """
    context = get_executing_context()
    queue = getattr(getattr(server.PromptServer, "instance", None), "prompt_queue", None)
    if context is None or queue is None:
        return True
    for _, prompt_id, prompt, *_ in queue.get_current_queue_volatile()[0]:
        if prompt_id == context.prompt_id and context.node_id in prompt:
            return any([context.node_id, index] in node["inputs"].values() for node in prompt.values())
    return True


def upstream_paths(dynprompt: Any, node_id: str) -> set[str] | None:
    """The files of the ModelConfig nodes that lead to this node; None if another node supplies a name."""
    paths: set[str] = set()
    seen, waiting = {node_id}, [node_id]
    while waiting:
        node = dynprompt.get_node(waiting.pop())
        if node["class_type"] == "StagehandModelConfig":
            if is_link(name := node["inputs"]["file"]):
                return None
            paths.update(files.matches(name).values())
        sources = {value[0] for value in node["inputs"].values() if is_link(value)} - seen
        seen |= sources
        waiting += sources
    return paths

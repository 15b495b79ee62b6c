"""What ComfyUI is running."""

from typing import Any

import server
from comfy_execution.utils import get_executing_context


def executing_node_id() -> str:
    """The id of the node that is being run or validated. Empty outside any prompt."""
    context = get_executing_context()
    return str(context.node_id) if context else ""


def running_prompts() -> dict[str, dict[str, Any]]:
    """The graphs that the queue is executing, by prompt id."""
    queue = getattr(getattr(server.PromptServer, "instance", None), "prompt_queue", None)
    if queue is None:
        return {}
    with queue.mutex:
        return {item[1]: item[2] for item in queue.currently_running.values()}


def output_is_used(index: int) -> bool:
    """Whether anything is linked to that output of the executing node. True when that cannot be told.

    It asks the queue because `fingerprint_inputs`, which must give the same answer, gets no prompt.
    """
    context = get_executing_context()
    prompt = context and running_prompts().get(context.prompt_id)
    if not prompt or context.node_id not in prompt:
        return True
    return any([context.node_id, index] in node["inputs"].values() for node in prompt.values())

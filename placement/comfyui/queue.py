"""What ComfyUI is running."""

from typing import Any

import server
from comfy_execution.utils import get_executing_context

from ..graph_format import is_link, with_sources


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
    prompt, link = _prompt_of_executing_node(), [executing_node_id(), index]
    return not prompt or any(link in node["inputs"].values() for node in prompt.values())


def nodes_behind(name: str) -> list[Any]:
    """All that lead to that input of the executing node, its own source first. Empty if that is not known."""
    prompt = _prompt_of_executing_node()
    link: Any = prompt[executing_node_id()]["inputs"].get(name) if prompt else None
    return with_sources(prompt.__getitem__, link[0]) if is_link(link) else []


def _prompt_of_executing_node() -> dict[str, Any]:
    """Empty outside the queue, and for a node that another has made."""
    context = get_executing_context()
    prompt = running_prompts().get(context.prompt_id, {}) if context else {}
    return prompt if executing_node_id() in prompt else {}

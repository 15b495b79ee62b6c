"""What ComfyUI is running."""

from typing import Any

import server
from comfy_execution.utils import get_executing_context


def executing_node_id() -> str:
    """Empty outside any prompt."""
    context = get_executing_context()
    return str(context.node_id) if context else ""


def running_prompts() -> dict[str, dict[str, Any]]:
    """By prompt id."""
    queue = getattr(getattr(server.PromptServer, "instance", None), "prompt_queue", None)
    if queue is None:
        return {}
    with queue.mutex:
        return {item[1]: item[2] for item in queue.currently_running.values()}

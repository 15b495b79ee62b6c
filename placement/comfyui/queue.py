"""What ComfyUI is running."""

from typing import Any

import server


def running_prompts() -> dict[str, dict[str, Any]]:
    """By prompt id."""
    queue = getattr(getattr(server.PromptServer, "instance", None), "prompt_queue", None)
    if queue is None:
        return {}
    with queue.mutex:
        return {item[1]: item[2] for item in queue.currently_running.values()}

"""Stagehand: ComfyUI nodes that put model weights where the workflow says."""

from typing import Any


async def comfy_entrypoint() -> Any:
    # Imported late, so that the command and the library work without ComfyUI.
    from .nodes import extension

    return extension.start()

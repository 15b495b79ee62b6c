"""Reading workflows and machines, in the forms that people save them in."""

import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..placement.errors import StagehandError
from ..placement.graph_format import check_api_graph, is_editor_workflow
from .client import Client

_PNG = b"\x89PNG\r\n\x1a\n"
_FORMS = "Give API or editor JSON, or a PNG saved by ComfyUI."


@dataclass(frozen=True)
class Saved:
    """At least one of the two. A PNG usually has both."""

    prompt: Any
    workflow: Any

    async def api_graph(self, client: Client) -> Any:
        if self.prompt is not None:
            return self.prompt
        try:
            from comfy_cli.workflow_to_api import WorkflowConversionError, convert_ui_to_api
        except ImportError:
            raise StagehandError(
                "Reading the editor's format needs comfy-cli 1.23 or later. Install it (it is Stagehand's "
                "editor extra), or save the workflow with Export (API)."
            ) from None
        try:
            return convert_ui_to_api(self.workflow, await client.ask("/object_info"))
        except (WorkflowConversionError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise StagehandError(
                f"The workflow cannot be read ({error}). Save it with Export (API)."
            ) from None


def read_workflow(path: Path) -> Saved:
    content = _read(path)
    data = _png_text(path, content) if content.startswith(_PNG) else _parsed(path, content, _FORMS)
    if is_editor_workflow(data):
        return Saved(None, data)
    if not isinstance(data, dict):
        raise StagehandError(f"{path} holds no workflow. {_FORMS}")
    # A PNG's text, a request's body and some exports have the graphs under these keys, in either format.
    wrapped = [
        each for key in ("prompt", "workflow") if (each := _unwrapped(path, data.get(key))) is not None
    ]
    workflow = next(filter(is_editor_workflow, wrapped), None)
    graph = wrapped[0] if wrapped else data
    if graph is workflow:
        return Saved(None, workflow)
    try:
        check_api_graph(graph)
    except StagehandError as error:
        raise StagehandError(f"{path} holds no workflow. {error} {_FORMS}") from None
    for entry in graph.values():
        entry.pop("is_changed", None)  # of the run that saved it, and often NaN, which is no JSON
    return Saved(graph, workflow)


def read_machine(path: Path) -> Any:
    return _parsed(path, _read(path), "Give a file saved from `stagehand devices --json`.")


def _unwrapped(path: Path, value: Any) -> dict[str, Any] | None:
    """None for a node that merely has such a key for its id."""
    value = _parsed(path, value, _FORMS) if isinstance(value, str) else value
    return value if isinstance(value, dict) and "class_type" not in value else None


def _read(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.expanduser().read_bytes()
    except OSError as error:
        raise StagehandError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _parsed(path: Path, content: bytes | str, way_out: str) -> Any:
    try:
        # From bytes it understands the UTF-16 and byte order marks of Windows shells.
        return json.loads(content)
    except UnicodeDecodeError:
        raise StagehandError(f"{path} is not UTF-8 or UTF-16 text. {way_out}") from None
    except (ValueError, RecursionError) as error:
        raise StagehandError(f"{path} cannot be read as JSON ({error}). {way_out}") from None


def _png_text(path: Path, content: bytes) -> dict[str, Any]:
    from PIL import PngImagePlugin

    try:
        with PngImagePlugin.PngImageFile(io.BytesIO(content)) as picture:
            text = {key: value for key, value in picture.text.items() if key in ("prompt", "workflow")}
    except (OSError, ValueError, SyntaxError) as error:
        raise StagehandError(f"{path} is a damaged PNG ({error}). {_FORMS}") from None
    if not text:
        raise StagehandError(
            f"{path} has no workflow in it: picture editors, chat apps and --disable-metadata drop it. Give "
            "the file that ComfyUI saved, or the workflow's JSON."
        )
    return text

"""Converting prompts as they are queued, for "Manage all workflows" and for requests that ask for it."""

import json
import logging
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import folder_paths

from ...conversion import api_graph
from ...conversion.rules import Skipped
from ...errors import StagehandError
from ...weights.file import WeightFile
from ..build.folders import missing_message
from ..checking import interface
from ..checking.relied_on import Feature
from ..session.state import SESSION
from .install import this_install

log = logging.getLogger(__name__)

SETTING = "Stagehand.ManageAllWorkflows"

_ADDED = re.compile(rf"(.*){re.escape(api_graph.ADDED_MARK)}\d+", re.DOTALL)


def on_prompt(body: dict[str, Any]) -> dict[str, Any]:
    """Whatever goes wrong, the prompt still runs as it came."""
    extra = body.get("extra_data", {})
    if not isinstance(extra, dict) or "prompt" not in body:
        return body
    asked = extra["stagehand"].get("convert") if isinstance(extra.get("stagehand"), dict) else None
    if not (_is_on() if asked is None else asked is True):
        return body
    try:
        interface.require(Feature.MODELS, Feature.AUXILIARY)
        graph, skipped = converted(body["prompt"])
    except StagehandError as error:
        log.warning("Stagehand: the prompt is not converted. %s", error)
        return body
    for each in skipped:
        log.info("Stagehand: node %s runs as it is. %s", each.node_id, each.reason)
    # A saved picture gets this after the prompt that ran, and its readers take the last.
    saved = {**(extra.get("extra_pnginfo") or {}), "prompt": body["prompt"]}
    return {**body, "prompt": graph, "extra_data": {**extra, "extra_pnginfo": saved}}


def converted(graph: Any) -> tuple[api_graph.Graph, list[Skipped]]:
    """The user did not ask for this node by node, so a file that only stock reads keeps its loader."""
    return api_graph.convert(graph, replace(this_install(), fault_of=_fault_of), marks_added=True)


def for_the_original(answer: dict[str, Any], graph: Any, skipped: list[Skipped]) -> dict[str, Any]:
    """Rewrites an analysis of the converted graph, so that it speaks only of nodes that the user has."""
    plan = answer["placement_plan"]
    for finding in (*plan["blockers"], *plan["warnings"]):
        if finding["node_id"] not in graph and (added := _ADDED.fullmatch(finding["node_id"] or "")):
            finding["node_id"] = added[1]

    def can_be_made(change: dict[str, Any]) -> bool:
        return change["input"] in graph.get(change["node_id"], {}).get("inputs", {})

    plan["advice"] = [each for each in plan["advice"] if all(map(can_be_made, each["changes"]))]
    return {**answer, "skipped": [asdict(each) for each in skipped]}


def _is_on() -> bool:
    path = Path(folder_paths.get_user_directory(), "default", "comfy.settings.json")
    try:
        return json.loads(path.read_bytes()).get(SETTING) is True
    except (OSError, ValueError, AttributeError):
        return False


def _fault_of(name: str, folder: str) -> str | None:
    if not SESSION.folders.matches(name, folder):
        return missing_message(name, folder).removeprefix("ModelConfig: ")
    try:
        WeightFile(SESSION.folders.find(name, folder)[1], name, SESSION.caches)
    except StagehandError as error:
        return str(error).removeprefix("ModelConfig: ")
    return None

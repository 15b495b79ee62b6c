"""`stagehand convert`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ..placement.errors import StagehandError
from . import options as shared
from .client import connect
from .inputs import read_workflow
from .output import say, say_json


def add_to(commands: Any) -> None:
    parser = shared.add_command(commands, "convert", "put a workflow on Stagehand's nodes, or back", run)
    shared.add_workflow(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="a new file; default: standard output"
    )
    parser.add_argument("--api", action="store_true", help="give API format, also for an editor workflow")
    parser.add_argument("--to-stock", action="store_true", help="convert back to ComfyUI's own nodes")
    shared.add_server(parser)


async def run(options: argparse.Namespace) -> int:
    saved = read_workflow(options.workflow)
    key = "prompt" if options.api or saved.workflow is None else "workflow"
    async with connect(options.server) as client:
        graph = await saved.api_graph(client) if key == "prompt" else saved.workflow
        answer = await client.ask(
            "/stagehand/convert", {key: graph, "to": "stock" if options.to_stock else "stagehand"}
        )
    if options.output:
        _write(options.output, answer[key])
    if options.json:
        say_json(answer)
        return 0
    if not options.output:
        say_json(answer[key])
    for each in answer["skipped"]:
        say(f"Node {each['node_id']} stays. {each['reason']}", sys.stderr)
    for each in answer.get("notes", ()):
        say(f"Node {each['node_id']}: {each['reason']}", sys.stderr)
    return 0


def _write(path: Path, graph: Any) -> None:
    try:
        with path.expanduser().open("x", encoding="utf-8") as file:
            file.write(json.dumps(graph, indent=2) + "\n")
    except OSError as error:
        raise StagehandError(f"{path} cannot be written: {error.strerror}. Give another name.") from None

"""`stagehand analyze`."""

import argparse
from typing import Any

from . import options as shared
from .client import connect
from .inputs import read_machine, read_workflow
from .output import plan_text, say, say_json


def add_to(commands: Any) -> None:
    parser = shared.add_command(commands, "analyze", "say whether a workflow fits, and where", run)
    shared.add_workflow(parser)
    shared.add_server(parser)
    shared.add_machine(parser)
    shared.add_convert(parser)


async def run(options: argparse.Namespace) -> int:
    saved = read_workflow(options.workflow)
    described = options.machine and (read_machine(options.machine) or {})
    async with connect(options.server) as client:
        request = {"prompt": await saved.api_graph(client), "machine": described, "convert": options.convert}
        answer = await client.analyze(request)
        if options.json:
            say_json(answer)
        else:
            say(plan_text(answer["placement_plan"], described or await client.ask("/stagehand/devices")))
    return 0 if answer["ready_to_run"] else 1

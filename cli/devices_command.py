"""`stagehand devices`."""

import argparse
from typing import Any

from . import options as shared
from .client import connect
from .inputs import read_machine
from .output import machine_text, say, say_json


def add_to(commands: Any) -> None:
    parser = shared.add_command(commands, "devices", "list a server's cards and RAM", run)
    shared.add_server(parser)
    shared.add_machine(parser)


async def run(options: argparse.Namespace) -> int:
    if options.machine:
        from ..placement.devices import machine_json  # late, because it imports torch

        machine = machine_json.to_json(machine_json.from_json(read_machine(options.machine)))
    else:
        async with connect(options.server) as client:
            machine = await client.ask("/stagehand/devices")
    if options.json:
        say_json(machine)
    else:
        say(machine_text(machine))
    return 0

"""The options that several commands share."""

import argparse
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

DEFAULT_SERVER = "http://127.0.0.1:8188"


def add_command(
    commands: Any, name: str, purpose: str, run: Callable[[argparse.Namespace], Awaitable[int]]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=purpose, description=f"{name}: {purpose}"
    )
    parser.set_defaults(run=run)
    return parser


def add_server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", default=DEFAULT_SERVER, metavar="URL", help="default: %(default)s")
    add_json(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_workflow(parser: argparse.ArgumentParser) -> None:
    purpose = "API or editor JSON, or a PNG saved by ComfyUI; - reads standard input"
    parser.add_argument("workflow", type=Path, help=purpose)


def add_convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--convert", action="store_true", help="take it as converted to Stagehand's nodes")


def add_machine(parser: argparse.ArgumentParser) -> None:
    purpose = "other hardware, as saved from `stagehand devices --json`"
    parser.add_argument("--machine", type=Path, metavar="FILE", help=purpose)

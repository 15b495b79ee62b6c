"""The `stagehand` command. It exits with 0 for a valid plan, 1 for a blocked one and 2 for bad input."""

import argparse
import sys
from collections.abc import Sequence

from ..placement.errors import StagehandError
from . import device_map


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="stagehand", description="Plans where a model's weights go.")
    device_map.add_to(parser.add_subparsers(required=True, metavar="command"))
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except StagehandError as error:
        print(f"stagehand: {error}", file=sys.stderr)
        return 2
    return status

"""The described machines in machines/."""

import json
from pathlib import Path


def described(name, host=None, /, **card):
    """A file from machines/, with changes to its host and its first card."""
    machine = json.loads((Path(__file__).parent / "machines" / f"{name}.json").read_text())
    machine["host"].update(host or {})
    machine["gpus"][0].update(card)
    return machine

"""`stagehand link`: makes an installed wheel a node pack of a ComfyUI."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from ..placement.errors import StagehandError
from . import options as shared
from .output import say

PACK = Path(__file__).resolve().parents[1]
LINK_NAME = "comfyui-stagehand"


def add_to(commands: Any) -> None:
    parser = shared.add_command(commands, "link", "link this package into a ComfyUI's custom_nodes", run)
    parser.add_argument("comfyui", type=Path, help="the folder that holds custom_nodes")
    parser.add_argument("--remove", action="store_true", help="remove the link")


async def run(options: argparse.Namespace) -> int:
    given = options.comfyui.expanduser()
    # The Windows portable build keeps ComfyUI one level down.
    places = [given / "custom_nodes", given / "ComfyUI" / "custom_nodes"]
    places += [given] if given.name == "custom_nodes" else []
    folder = next((each for each in places if each.is_dir()), None)
    if folder is None:
        raise StagehandError(f"{given} has no custom_nodes. Give ComfyUI's folder, or its base directory.")
    link = folder / LINK_NAME
    copies = [each for each in folder.iterdir() if _is_copy(each) and not (each == link and _is_link(each))]
    if copies and not options.remove:
        raise StagehandError(
            f"{copies[0]} is Stagehand already. Use that copy, or move it away and link again."
        )
    if os.path.lexists(link) and not _is_link(link):
        raise StagehandError(f"{link} is no link, so it was left alone. Move it away yourself.")
    try:
        if _is_link(link):
            link.unlink()
        if not options.remove:
            _make_link(link)
    except OSError as error:
        raise StagehandError(f"{link} cannot be changed: {error.strerror}. Check its permissions.") from None
    say(f"{link} is gone." if options.remove else f"Linked {link} to {PACK}. Restart ComfyUI.")
    return 0


def _is_copy(folder: Path) -> bool:
    return (folder / "web" / "stagehand.js").is_file() and not folder.name.endswith(".disabled")


def _is_link(path: Path) -> bool:
    try:
        return bool(os.readlink(path))  # which also reads a junction
    except (OSError, ValueError):
        return False


def _make_link(link: Path) -> None:
    if sys.platform == "win32":  # where a symbolic link needs rights that most users lack
        import _winapi

        _winapi.CreateJunction(str(PACK), str(link))
    else:
        link.symlink_to(PACK, target_is_directory=True)

"""The README's table of what fits with and without Stagehand, made from plans of full-size models.

Both sides are planned alike, with weights streamed. "Without" is held to what ComfyUI does by itself: a step
runs whole for at least one prompt, and a decode runs whole or in ComfyUI's own tiles.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment
from testbed.workflows import Files

if TYPE_CHECKING:
    from testbed.server import ComfyServer

CARDS_GB, RAM_GB = (4, 6, 8, 12, 24), 32
TIMED_GB = 12  # the RTX 3060's own size
# The smallest that ComfyUI falls back to by itself.
STOCK_TILES = {"tiling": "always", "tile_size": 256, "temporal_size": 8, "temporal_overlap": 4}


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    size: tuple[int, int, int]
    cfg: float


ROWS = (
    Row("SDXL, 1024 px", "sdxl", (1024, 1024, 1), 5.0),
    Row("Flux, 1024 px", "flux", (1024, 1024, 1), 1.0),
    Row("Flux, 2048 px", "flux", (2048, 2048, 1), 1.0),
    Row("Wan 14B, 5 s of 480p", "wan", (832, 480, 81), 5.0),
    Row("Wan 14B, 5 s of 720p", "wan", (1280, 720, 81), 5.0),
    Row("Wan 14B, 5 s of 1080p", "wan", (1920, 1080, 81), 5.0),
)


@dataclass(frozen=True)
class RowPlanner:
    server: "ComfyServer"
    row: Row
    files: Files

    def line(self) -> str:
        seconds = self._plan(TIMED_GB)["seconds"]
        return line_of(self.row.title, *map(self._cell, CARDS_GB), time_text(seconds))

    def _cell(self, card_gb: int) -> str:
        whole = self._outcome(card_gb, "never", tiling="never")
        without = whole or self._outcome(card_gb, "never", **STOCK_TILES) or "no"
        with_pack = self._outcome(card_gb, "auto") or "no"
        return without if without == with_pack else f"{without} → **{with_pack}**"

    def _outcome(self, card_gb: int, slicing: str, **decoding: Any) -> str | None:
        plan = self._plan(card_gb, slicing, **decoding)
        if plan["verdict"] == "unknown":
            sys.exit(f"error: the plan of {self.row.title} is not whole: {plan['warnings']}")
        if plan["verdict"] not in ("fits", "tight"):
            return None
        return "tiles" if any(each["way"] == "tiled" for each in plan["stages"]) else "yes"

    def _plan(self, card_gb: int, slicing: str = "auto", **decoding: Any) -> Any:
        from testbed import full_size

        prompt = full_size.graph(self.files, *self.row.size, holding=None).prompt
        changes = {
            "StagehandSampler": {"slicing": slicing, "cfg": self.row.cfg},
            "StagehandVAEDecode": decoding,
        }
        for node in prompt.values():
            node["inputs"].update(changes.get(node["class_type"], {}))
        request = {"prompt": prompt, "machine": full_size.machine_with([card_gb], RAM_GB), "advice": False}
        return self.server.post("/stagehand/analyze", request)["placement_plan"]


def time_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.0f} h"


def line_of(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    from testbed import full_size
    from testbed.server import ComfyServer

    with benchmarking.models_folder(None) as folder:
        writers = {"sdxl": full_size.write_sdxl, "flux": full_size.write_flux, "wan": full_size.write_wan}
        files = {name: write(folder) for name, write in writers.items()}
        patient = {"TESTBED_PLAN_SECONDS": "100"}
        with ComfyServer(folder / "server", ["--cpu"], None, folder, env=patient) as server:
            print(line_of("Without → with", *(f"{each} GB" for each in CARDS_GB), "On an RTX 3060"))
            print("|---" * (len(CARDS_GB) + 2) + "|")
            for row in ROWS:
                print(RowPlanner(server, row, files[row.model]).line(), flush=True)


if __name__ == "__main__":
    main()

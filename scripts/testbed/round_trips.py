"""Graphs that encode a photograph and decode it again: stock's whole, stock's tiled, and staged."""

import bisect
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from .graphs import Graph
from .server import ComfyServer, ServerError
from .workflows import Workflow, add_loader

PHOTO = "photo.png"


def put_photo(server: ComfyServer, photo: Image.Image) -> None:
    """Gives the server the photograph that these graphs load."""
    (server.base_dir / "input").mkdir(exist_ok=True)
    photo.save(server.base_dir / "input" / PHOTO)


def take_picture(server: ComfyServer) -> torch.Tensor:
    """The last graph's exact result: height, width and channels, from 0 to 1."""
    path = server.base_dir / "output" / "picture.pt"
    picture: torch.Tensor = torch.load(path)[0]
    path.unlink()
    return picture


def whole(vae_file: Path) -> Workflow:
    graph = Graph()
    return _round_trip(graph, "VAE{}", vae=graph.add("VAELoader", vae_name=vae_file.name))


def tiled(vae_file: Path, tile_size: int) -> Workflow:
    graph = Graph()
    vae = graph.add("VAELoader", vae_name=vae_file.name)
    # A quarter is the most overlap that ComfyUI allows. The temporal sizes are its defaults, and unused.
    sizes = {"tile_size": tile_size, "overlap": tile_size // 4, "temporal_size": 64, "temporal_overlap": 8}
    return _round_trip(graph, "VAE{}Tiled", vae=vae, **sizes)


def staged(vae_file: Path, limit_mib: float, on_gpu: bool) -> Workflow:
    """With automatic placement. A limit of 0 is none."""
    graph = Graph()
    limits = {"vram_gb": 0, "ram_gb": 0, "vram_gb" if on_gpu else "ram_gb": limit_mib / 1024}
    limit = graph.add("StagehandVRAMLimit", **limits)
    loader = add_loader(graph, (("vae", vae_file),), holding=None, vram_limit=limit)
    return _round_trip(graph, "StagehandVAE{}", vae=loader[2])


def banding_limit_mib(
    server: ComfyServer, vae_file: Path, on_gpu: bool, kinds: Collection[str] = ("vae_encode", "decode")
) -> int:
    """The middle one of the limits under which the passes of these kinds are planned in bands.

    Each stage is planned again as it starts, so a limit at either end could still give another way.
    """

    def plan(limit_mib: int) -> Any:
        prompt = staged(vae_file, limit_mib, on_gpu).prompt
        return server.post("/stagehand/analyze", {"prompt": prompt})["placement_plan"]

    def ways(limit_mib: int) -> set[str]:
        found = plan(limit_mib)
        if not found["valid"]:
            return {"refused"}
        return {stage["way"] for stage in found["stages"] if stage["kind"] in kinds}

    unlimited = plan(0)
    if not unlimited["valid"]:
        raise ServerError(" ".join(blocker["message"] for blocker in unlimited["blockers"]))
    whole_mib = max(size for stage in unlimited["stages"] for size in stage["peak_mb"].values())
    limits = range(1, math.ceil(whole_mib))
    first = bisect.bisect_left(limits, True, key=lambda limit: ways(limit) <= {"banded", "whole"})
    end = bisect.bisect_left(limits, True, first, key=lambda limit: "whole" in ways(limit))
    if first == end:
        raise ServerError("Under no limit are the passes planned in bands. Free some memory and run again.")
    return limits[(first + end) // 2]


def _round_trip(graph: Graph, node_name: str, **inputs: Any) -> Workflow:
    encode = graph.add(node_name.format("Encode"), pixels=graph.add("LoadImage", image=PHOTO), **inputs)
    decode = graph.add(node_name.format("Decode"), samples=encode, **inputs)
    graph.add("TestbedSave", images=decode)
    graph.add("TestbedCardPeak", after=decode)
    digest = graph.add("TestbedDigest", value=decode)
    return Workflow(graph.prompt, {"encode": [encode], "decode": [decode]}, digest)

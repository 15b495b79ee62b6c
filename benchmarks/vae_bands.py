"""A VAE decode in bands at half the whole decode's working memory: its picture, its memory and its time.

Float32 runs on the CPU. Bfloat16 runs on a virtual card, whose times mean nothing. It needs 2 GiB of disk.
"""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment
from testbed.graphs import Graph

PSNR_TARGET, TIME_TARGET = 60, 1.5
PARTS = ("float32", "bfloat16", "limit")
# Latents for float32 and for bfloat16. Their odd sizes divide into no equal bands.
FAMILIES = {
    "Flux": ("1 16 61 53", "1 16 41 21"),
    "Wan 2.1": ("1 16 2 61 27", "1 16 2 41 11"),
    "Wan 2.2": ("1 48 2 31 17", "1 48 2 21 7"),
}
STOCK_TILE = 256  # what ComfyUI falls back to for video, and the size at which it tiles these pictures


@dataclass(frozen=True)
class Decoded:
    picture: Any
    way: str
    peak_mib: float
    seconds: float


def write_vaes(folder: Path) -> None:
    from testbed import models

    writers: tuple[Callable[[Path], None], ...] = (
        models.write_flux_vae,
        lambda path: models.write_wan_vae(path, 96),
        models.write_wan22_vae,
    )
    for family, write in zip(FAMILIES, writers, strict=True):
        if not (path := folder / "vae" / f"{family}.safetensors").exists():
            benchmarking.require_disk(folder, 2 * benchmarking.GIB)
            write(path)


def decode(server: Any, family: str, shape: str, dtype: str, limit_mib: float = 0, **inputs: Any) -> Decoded:
    """The weights stream from disk, so that nearly all memory is working memory."""
    import torch

    on_card = "--cpu" not in server.flags
    graph = Graph()
    stages = {
        f"{stage}_{key}": "disk"
        for stage in ("offload", "onload", "preparing")
        for key in ("device", "dtype")
    }
    settings = graph.add("StagehandVRAMConfig", **stages, computation_device="cuda", computation_dtype=dtype)
    config = graph.add("StagehandModelConfig", file=f"{family}.safetensors", vram_config=settings)
    limits = {"vram_gb": 0, "ram_gb": 0, "vram_gb" if on_card else "ram_gb": limit_mib / 1024}
    limit = graph.add("StagehandVRAMLimit", **limits)
    vae = graph.add("StagehandLoader", model_configs=config, clip_type="auto", vram_limit=limit)[2]
    node = graph.add("StagehandVAEDecode", samples=graph.add("TestbedLatent", shape=shape), vae=vae, **inputs)
    graph.add("TestbedSave", images=node)
    (stage,) = server.get(f"/stagehand/runs/{server.run(graph.prompt, timeout=math.inf).prompt_id}")["stages"]
    peak_mib = next(size for device, size in stage["measured_mb"].items() if (device != "cpu") == on_card)
    picture = torch.load(server.base_dir / "output" / "picture.pt")
    return Decoded(picture, stage["way"], peak_mib, stage["seconds"])


def at_half(server: Any, family: str, shape: str, dtype: str) -> tuple[Decoded, Decoded, float]:
    """Whole, in bands, and the limit. Working memory is what the decode takes above one of a 2x2 latent."""
    floor_mib = decode(server, family, " ".join([*shape.split()[:-2], "2", "2"]), dtype).peak_mib
    whole = decode(server, family, shape, dtype)
    limit_mib = (floor_mib + whole.peak_mib) / 2
    return whole, decode(server, family, shape, dtype, limit_mib), limit_mib


def size_text(picture: Any) -> str:
    frames, height, width, _ = picture.shape
    return "x".join(str(size) for size in (width, height, frames) if size > 1)


def float32(server: Any, families: list[str]) -> dict[str, bool]:
    from testbed.testbed_nodes import psnr

    print("\n| float32 | Size | Whole, MiB | Limit | Bands | PSNR | Time |\n|---|---|---|---|---|---|---|")
    targets = {}
    for family in families:
        whole, banded, limit = at_half(server, family, FAMILIES[family][0], "float32")
        decibels, ratio = psnr(banded.picture, whole.picture), banded.seconds / whole.seconds
        sizes = " | ".join(f"{size:,.0f}" for size in (whole.peak_mib, limit, banded.peak_mib))
        print(
            f"| {family} | {size_text(whole.picture)} | {sizes} | {decibels:.0f} dB | {ratio:.2f}x |",
            flush=True,
        )
        targets[f"{family}: in bands, within the limit"] = banded.way == "banded" and banded.peak_mib <= limit
        targets[f"{family}: at least {PSNR_TARGET} dB"] = decibels >= PSNR_TARGET
        targets[f"{family}: at most {TIME_TARGET} times the whole decode's time"] = ratio <= TIME_TARGET
    return targets


def bfloat16(server: Any, families: list[str]) -> dict[str, bool]:
    from testbed.testbed_nodes import psnr

    print("\n| bfloat16 | Size | Bands | Stock's tiles | Whole in float32 |\n|---|---|---|---|---|")
    targets = {}
    for family in families:
        shape = FAMILIES[family][1]
        whole, banded, _ = at_half(server, family, shape, "bfloat16")
        others = (
            banded,
            decode(server, family, shape, "bfloat16", tile_size=STOCK_TILE),
            decode(server, family, shape, "float32"),
        )
        cells = " | ".join(f"{psnr(each.picture, whole.picture):.0f} dB" for each in others)
        print(f"| {family} | {size_text(whole.picture)} | {cells} |", flush=True)
        targets[f"{family}: bfloat16 in bands"] = banded.way == "banded"
    return targets


def limit(server: Any, families: list[str]) -> dict[str, bool]:
    found = decode(server, "Flux", "1 16 96 96", "bfloat16", 1024)
    text = f"Flux 768x768 in bfloat16 with ram_gb 1: {found.way}, {found.peak_mib:,.0f} MiB"
    return {text: found.peak_mib <= 1024 and bool(found.picture.isfinite().all())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--family", choices=FAMILIES, action="append", help="default: all")
    parser.add_argument("--models", type=Path, metavar="DIR", help="keep the model files here and reuse them")
    options = parser.parse_args()
    environment.enter()
    from testbed.server import ComfyServer

    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    benchmarking.print_machine(["--cpu"])
    card: list[str | Path] = [
        comfyui.ROOT / "tests/virtual_gpu/serve.py",
        "--cards-mb",
        "16384",
        "--comfyui",
        comfyui.locate(),
        "--",
    ]
    targets: dict[str, bool] = {}
    with benchmarking.models_folder(options.models) as folder:
        write_vaes(folder)
        for name, part in zip(PARTS, (float32, bfloat16, limit), strict=True):
            if name in (options.part or PARTS):
                flags, launcher = ([], card) if part is bfloat16 else (["--cpu"], None)
                with ComfyServer(comfyui.CACHE / "benchmarks" / "vae", flags, launcher, folder) as server:
                    targets |= part(server, options.family or list(FAMILIES))
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

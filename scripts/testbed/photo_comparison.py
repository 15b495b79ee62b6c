"""The demo's second part: a photograph through a trained VAE, whole, in stock's tiles and in bands."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from PIL import Image

from . import contact_sheet, round_trips, trained_vae
from .measurement import measure_on
from .memory import MIB
from .server import ComfyServer
from .testbed_nodes import psnr
from .workflows import Workflow

WHOLE, TILES, BANDS = "Stock, whole", "Stock, tiles", "Stagehand, bands"
TILE_SIZE = 256  # ComfyUI's default of 512 would hold the whole photograph
JPEG_QUALITY = 75


@dataclass(frozen=True)
class Result:
    picture: torch.Tensor
    ram_mib: float  # the server's peak above its idle size
    card_mib: float  # the peak of torch's tensors, or 0 without a CUDA card
    seconds: float
    ways: tuple[str, ...]  # of the encode and the decode, from Stagehand's run report


def show(photo: Image.Image, credit: str, folder: Path, on_gpu: bool) -> bool:
    """Prints the figures and saves the picture. False for a wrong result, but not for a missing model."""
    print(f"\nFetching the trained VAE {trained_vae.REPOSITORY} (335 MB the first time)", flush=True)
    try:
        vae_file = trained_vae.download()
    except trained_vae.ModelUnavailable as error:
        print(f"The photograph is left out, because that VAE could not be downloaded. {error}")
        print("Run again with a connection to the Hugging Face Hub, or pass --no-photo.")
        return True
    results, limit_mib = run_three_ways(photo, vae_file, folder / "photo", on_gpu)
    original = torch.from_numpy(numpy.array(photo)) / 255
    print_figures(original, results, f"{'vram_gb' if on_gpu else 'ram_gb'} {limit_mib / 1024:.3f}")
    if results[BANDS].ways != ("banded", "banded"):
        print("The limit did NOT bring bands in both passes, so no picture is saved.")
        return False
    if not all(result.picture.isfinite().all() for result in results.values()):
        print("A result holds values that are NOT FINITE, so no picture is saved.")
        return False
    path = folder / "photo.jpg"
    draw(original, results, credit).save(path, quality=JPEG_QUALITY, optimize=True)
    print(f"\nSide by side:   {path}\n{credit}".rstrip())
    return True


def run_three_ways(
    photo: Image.Image, vae_file: Path, base_dir: Path, on_gpu: bool
) -> tuple[dict[str, Result], int]:
    """The results, and the limit in MiB that the bands ran under."""

    @contextmanager
    def fresh_server(name: str) -> Iterator[ComfyServer]:
        print(f"Encoding and decoding the photograph on a fresh server: {name}", flush=True)
        # A GPU would compute in 16 bits, whose rounding is larger than what bands change.
        flags = ["--fp32-vae"] if on_gpu else ["--fp32-vae", "--cpu"]
        with ComfyServer(base_dir, flags, model_folders=[("vae", vae_file.parent)]) as server:
            round_trips.put_photo(server, photo)
            yield server

    results = {}
    with fresh_server(WHOLE) as server:
        results[WHOLE] = _measure(server, round_trips.whole(vae_file))
        # Here, so that the search leaves nothing in the server that the bands are measured on.
        limit_mib = round_trips.banding_limit_mib(server, vae_file, on_gpu)
    with fresh_server(TILES) as server:
        results[TILES] = _measure(server, round_trips.tiled(vae_file, TILE_SIZE))
    with fresh_server(BANDS) as server:
        results[BANDS] = _measure(server, round_trips.staged(vae_file, limit_mib, on_gpu), is_staged=True)
    return results, limit_mib


def _measure(server: ComfyServer, workflow: Workflow, is_staged: bool = False) -> Result:
    found = measure_on(server, workflow)
    outputs = found.run.history["outputs"].values()
    card_mib = next(output["peak_bytes"][0] for output in outputs if "peak_bytes" in output) / MIB
    stages = server.get(f"/stagehand/runs/{found.run.prompt_id}")["stages"] if is_staged else []
    if card_mib:
        # Each stage resets torch's peak, so only the report still has the encode's.
        peaks = (size for stage in stages for name, size in stage["measured_mb"].items() if name != "cpu")
        card_mib = max([card_mib, *peaks])
    ways = tuple(stage["way"] for stage in stages)
    return Result(
        round_trips.take_picture(server), found.whole.peak_bytes / MIB, card_mib, found.queued_s, ways
    )


def print_figures(original: torch.Tensor, results: Mapping[str, Result], limit: str) -> None:
    height, width, _ = original.shape
    whole = results[WHOLE]
    print(
        f"\nThe photograph at {width}x{height}, encoded and decoded in float32, both passes the same way:\n"
    )
    print(f"{'':18}{'peak MiB':>16}{'':9}{'PSNR in dB against':>27}")
    print(f"{'':18}{'RAM':>8}{'GPU':>8}{'seconds':>9}{'stock, whole':>15}{'original':>12}")
    for name, result in results.items():
        card = f"{result.card_mib:,.0f}" if result.card_mib else "-"
        from_whole = "-" if result is whole else f"{psnr(result.picture, whole.picture):.1f}"
        costs = f"{result.ram_mib:8,.0f}{card:>8}{result.seconds:9.1f}"
        print(f"{name:18}{costs}{from_whole:>15}{psnr(result.picture, original):12.1f}")
    print("\nRAM is the server's growth over its idle size, and GPU is torch's tensors on a CUDA card.")
    print("Both count weights: stock loads them all, and Stagehand streams what its limit has no room for.")
    print(f"Stock's tiles are {TILE_SIZE} pixels wide. Stagehand ran under a VRAM Limit of {limit}.")
    print(f"Its run report gives the ways of the encode and the decode: {', '.join(results[BANDS].ways)}.")


def draw(original: torch.Tensor, results: Mapping[str, Result], credit: str) -> Image.Image:
    height, width, _ = original.shape
    captions = {}
    for name, result in results.items():
        peak = (
            f"{result.card_mib:,.0f} MiB of VRAM" if result.card_mib else f"{result.ram_mib:,.0f} MiB of RAM"
        )
        captions[name] = f"{name}\n{peak}"
    pictures = {captions[name]: result.picture for name, result in results.items()}
    footer = (
        f"Above: encoded and decoded by {trained_vae.REPOSITORY} in float32, with peak memory.\n"
        f"Below: the difference from stock's whole result, times {contact_sheet.GAIN}. Black is none.\n"
        f"{credit}"
    )
    return contact_sheet.draw({f"Original\n{width}x{height}": original, **pictures}, captions[WHOLE], footer)

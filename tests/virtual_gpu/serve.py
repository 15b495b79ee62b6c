"""Run a real ComfyUI server on virtual cards. Arguments after `--` go to ComfyUI."""

import argparse
import contextlib
import ctypes
import logging
import runpy
import sys
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards-mb", required=True, type=capacities_bytes, help="such as 4096,2048")
    parser.add_argument("--comfyui", required=True, type=Path, help="the folder that holds main.py")
    parser.add_argument("--backwards", action="store_true", help="number the cards from the other end")
    parser.add_argument("--dynamic-vram", action="store_true")
    parser.add_argument("--nvml", action="store_true", help="give the cards a driver, and a desktop")
    parser.add_argument("--timed", action="store_true", help="spare a benchmark the cards' own costs")
    parser.add_argument("comfy_args", nargs="*")
    return parser.parse_args()


def capacities_bytes(text: str) -> list[int]:
    return [int(mib) * 2**20 for mib in text.split(",")]


def keep_freed_memory() -> None:
    """As CUDA's allocator does. glibc would hand some kernels fresh pages and others not, by chance."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None:
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_ARENA_MAX, 1)  # a thread's own heap holds no block above 64 MiB


def main() -> None:
    options = parse_arguments()
    comfyui = options.comfyui.resolve()
    if not (comfyui / "main.py").is_file():
        sys.exit(f"There is no ComfyUI in {comfyui}.")
    # Read from the source, because importing ComfyUI's parser would fix its arguments too early.
    has_dynamic_vram = "--disable-dynamic-vram" in (comfyui / "comfy" / "cli_args.py").read_text("utf-8")
    if options.dynamic_vram and not has_dynamic_vram:
        sys.exit("This ComfyUI has no dynamic VRAM.")

    if options.timed:
        keep_freed_memory()  # before torch starts a thread
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    import virtual_gpu

    sys.path[0] = str(comfyui)
    machine = virtual_gpu.install(options.cards_mb, options.backwards)
    machine.on_race = lambda race: logging.error("STREAM RACE %s", race)

    if options.nvml:
        sys.modules["pynvml"] = virtual_gpu.driver.library()
    if options.timed:
        machine.checks_uploads = False

    # The last --listen wins.
    sys.argv = [
        str(comfyui / "main.py"),
        *options.comfy_args,
        *virtual_gpu.COMFY_FLAGS,
        "--listen",
        "127.0.0.1",
    ]
    if has_dynamic_vram:
        sys.argv.append("--enable-dynamic-vram" if options.dynamic_vram else "--disable-dynamic-vram")
    with virtual_gpu.aimdo.native_stand_ins() if options.dynamic_vram else contextlib.nullcontext():
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()

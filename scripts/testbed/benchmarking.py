"""What the benchmarks share: room for big files, an account of the machine, and the verdict."""

import argparse
import contextlib
import importlib
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import comfyui
from .arguments import whole_number

GIB = 1 << 30

# On the CPU every byte shows in the process's size. bfloat16 spares stock a float32 copy of the model.
FLAGS = ("--cpu", "--bf16-unet")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=whole_number(), default=2, help="default %(default)s")
    parser.add_argument(
        "--models",
        type=Path,
        metavar="DIR",
        help="keep the model files here and reuse them (default: delete)",
    )
    return parser


@contextlib.contextmanager
def models_folder(kept: Path | None) -> Iterator[Path]:
    if kept is not None:
        try:
            kept.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"error: --models needs a folder, and {kept} cannot be one: {error.strerror}.")
        yield kept.resolve()
        return
    # The system's temporary folder is often in RAM.
    with tempfile.TemporaryDirectory(prefix="benchmark-models-", dir=comfyui.CACHE) as folder:
        yield Path(folder)


def require_disk(folder: Path, needed_bytes: int) -> None:
    needed_bytes += GIB  # for the small models, and so as not to fill the disk
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < needed_bytes:
        sys.exit(
            f"error: the models need {needed_bytes / GIB:.1f} GiB and {folder} has {free_bytes / GIB:.1f} "
            "GiB free. Make room, or pass --models with a folder on another disk."
        )


def print_machine(flags: Sequence[str] = FLAGS) -> None:
    """Needs ComfyUI importable."""
    import psutil
    import torch

    ram_gib = psutil.virtual_memory().total / GIB
    version = importlib.import_module("comfyui_version").__version__
    threads = torch.get_num_threads()
    print(f"{processor_name()}, {threads} threads, {ram_gib:.1f} GiB RAM, {platform.platform()}")
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, ComfyUI {version} {' '.join(flags)}"
    )


def bytes_read(process: Any) -> int:
    """By a psutil process, from the file cache too. macOS does not say."""
    counters = process.io_counters() if hasattr(process, "io_counters") else None
    return int(getattr(counters, "read_chars", getattr(counters, "read_bytes", 0)))


def verdict(targets: Mapping[str, bool]) -> int:
    """Prints each target, and returns the exit status."""
    print()
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':8}{target}")
    return 0 if all(targets.values()) else 1


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()

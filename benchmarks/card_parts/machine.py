"""The hardware and versions that go with every result."""

import contextlib
import os
import platform
import runpy
import sys
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from testbed import benchmarking, bundle, comfyui


def use_virtual_card() -> None:
    if torch.version.cuda is None:
        sys.exit(f"error: --rehearse needs a CUDA build of torch, and this is {torch.__version__}.")
    sys.path.insert(0, str(comfyui.ROOT / "tests"))
    import virtual_gpu

    virtual_gpu.install([8 * benchmarking.GIB])


def describe(virtual: bool) -> dict[str, Any]:
    if virtual:
        use_virtual_card()
    if not torch.cuda.is_available():
        return {"card": None}
    card = torch.cuda.get_device_properties(0)
    return {
        "card": card.name,
        "card_bytes": card.total_memory,
        "compute_capability": f"{card.major}.{card.minor}",
        **({} if virtual else _from_driver(f"GPU-{card.uuid}")),
        "processor": benchmarking.processor_name(),
        "threads": os.cpu_count(),
        "ram_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda or torch.version.hip,
        "transformers": version("transformers"),
        "comfyui": runpy.run_path(str(comfyui.locate() / "comfyui_version.py"))["__version__"],
        "bundled_wheels": _bundled_wheels(),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }


def _bundled_wheels() -> str | None:
    folder = os.environ.get(bundle.IN_USE)
    return folder and " ".join(sorted(path.stem for path in Path(folder).glob("*.whl")))


def _from_driver(uuid: str) -> dict[str, Any]:
    """As much as it will say. No part should be lost for want of these."""
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        found["cudnn"] = torch.backends.cudnn.version()
    with contextlib.suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        found["driver"] = str(pynvml.nvmlSystemGetDriverVersion())
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
        found["bus"] = f"PCIe {generation} x{pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle)}"
    return found

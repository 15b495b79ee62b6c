"""Stage boundaries: what the staged nodes add to the stock ones."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management
import torch

from .memory import LEDGER
from .patcher import residency_of
from .runs import RUNS


@contextmanager
def stage(kind: str, patcher: object) -> Iterator[None]:
    """Other models go to their offload stage first, and this one afterwards. Stock's code activates it."""
    residency = residency_of(patcher)
    RUNS.current(residency.limit if residency else None)
    LEDGER.offload_all(keep=getattr(patcher, "residencies", ()))
    with RUNS.recording(kind):
        try:
            yield
        except BaseException:
            LEDGER.offload_all(refill=False)
            raise
        LEDGER.offload_all()


def on_cpu(result: Any) -> Any:
    """ComfyUI caches results, which under --gpu-only would stay on the card."""
    if isinstance(result, torch.Tensor) or getattr(result, "is_nested", False):
        return result.to("cpu")
    if type(result) is dict:
        return {key: on_cpu(value) for key, value in result.items()}
    if type(result) in (list, tuple):
        return type(result)(map(on_cpu, result))
    return result


def release(paths: Collection[str] | None) -> None:
    """Empty the pack's models that come from these files, or all of them."""
    for model in LEDGER.models:
        if paths is None or any(file.path in paths for file in model.files):
            model.release()


def release_everything() -> None:
    release(None)
    management.unload_all_models()
    LEDGER.surroundings.return_memory()

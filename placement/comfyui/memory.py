"""The pack's ledger, over ComfyUI's view of the machine."""

from contextlib import AbstractContextManager

import comfy.model_management as management
import torch
from comfy.cli_args import args

from ..devices import host
from ..runtime.ledger import Ledger
from ..units import GIB
from . import compat

_CARD_RESERVE_BYTES = GIB


class ComfyMachine:
    def free_bytes(self, device: torch.device) -> int:
        return host.available_bytes() if device == host.CPU else int(management.get_free_memory(device))

    def reserve_bytes(self, device: torch.device) -> int:
        if device == host.CPU:
            return host.reserve_bytes()
        return max(_CARD_RESERVE_BYTES, int(management.extra_reserved_memory()))

    def return_memory(self) -> None:
        management.soft_empty_cache()
        host.trim()

    def cancelled(self) -> bool:
        return bool(management.processing_interrupted())

    def outside_forward(self) -> AbstractContextManager[object]:
        return compat.pause_allocation_graph()

    def allows_pinning(self) -> bool:
        return not args.disable_pinned_memory


LEDGER = Ledger(ComfyMachine())


def working_bytes(device: torch.device, weights_allowance: float) -> int:
    """The working memory that ComfyUI expects, recovered from what it allows a model to add on a card."""
    if device == host.CPU:
        return 0
    kept_free = max(
        management.get_free_memory(device) - weights_allowance, management.minimum_inference_memory()
    )
    return int(kept_free - management.extra_reserved_memory())


def unload_only(patcher: object, device: torch.device) -> None:
    """Take one patcher off ComfyUI's list of loaded models."""
    others = [loaded for loaded in management.current_loaded_models if loaded.model is not patcher]
    if len(others) < len(management.current_loaded_models):
        management.free_memory(1e30, device, keep_loaded=others)

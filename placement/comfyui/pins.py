"""ComfyUI's count of page-locked memory. The pack locks through it, so both stay within one allowance."""

import comfy.model_management as management
import torch
from comfy.cli_args import args

from . import compat


class ComfyPins:
    def left_bytes(self, wanted_bytes: int) -> int:
        if args.disable_pinned_memory or management.MAX_PINNED_MEMORY <= 0:
            return 0
        compat.make_room_for_pins(wanted_bytes)
        return max(0, int(management.MAX_PINNED_MEMORY - management.TOTAL_PINNED_MEMORY))

    def pin(self, tensor: torch.Tensor) -> bool:
        # Older ComfyUI locks nothing but parameters.
        return bool(management.pin_memory(torch.nn.Parameter(tensor, requires_grad=False)))

    def unpin(self, tensor: torch.Tensor) -> None:
        management.unpin_memory(tensor)

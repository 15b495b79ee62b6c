"""The machine that settings are resolved for, and what ComfyUI does on its devices."""

from dataclasses import dataclass

import comfy.model_management as management
import torch

from ..devices.machine import CPU, Machine
from .memory import card_reserve_bytes, survey


@dataclass(frozen=True)
class Target:
    """On the live machine ComfyUI answers. For a described one, its defaults for such a card do."""

    machine: Machine
    is_live: bool

    @classmethod
    def live(cls) -> "Target":
        return cls(survey(), is_live=True)

    @property
    def reserve_bytes(self) -> int:
        return card_reserve_bytes()

    def vae_device(self) -> torch.device:
        return torch.device(management.vae_device()) if self.is_live else self.machine.main

    def stock_text_device(self) -> torch.device:
        if self.is_live:
            return torch.device(management.text_encoder_device())
        return CPU if self.machine.main.type == "mps" else self.machine.main

    def compute_dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        if device == CPU:
            return (torch.float32,)
        if self.is_live:
            fp16 = management.should_use_fp16(device, prioritize_performance=False)
            bf16 = management.should_use_bf16(device)
        else:
            capability = self.machine.visible[device].capability or (8, 0)
            fp16, bf16 = capability >= (6, 0), capability >= (8, 0)
        return (torch.float32, *[torch.float16] * bool(fp16), *[torch.bfloat16] * bool(bf16))

    def holds_fp8(self, device: torch.device) -> bool:
        if device != CPU and self.is_live:
            return bool(management.supports_cast(device, torch.float8_e4m3fn))
        return device.type != "mps"

    def multiplies_fp8(self, device: torch.device) -> bool:
        if self.is_live:
            return bool(management.supports_fp8_compute(device))
        return (self.machine.visible[device].capability or (0, 0)) >= (8, 9)

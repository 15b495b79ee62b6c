"""The machine and Policy that settings are resolved for, and what ComfyUI does on its devices."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import comfy.model_management as management
import torch

from ...devices.machine import CPU, Machine
from ...planning.resolved_policy import ResolvedPolicy
from ..memory import card_reserve_bytes


@dataclass(frozen=True)
class Environment:
    """Answers by asking ComfyUI on the live machine, and by its defaults for a described one."""

    resolved: ResolvedPolicy
    is_live: bool
    execution_devices: Mapping[str, torch.device] = field(default_factory=dict)  # by component id
    trial_card: torch.device | None = None  # the card to try free components on, before any is chosen

    @property
    def machine(self) -> Machine:
        return self.resolved.machine

    @property
    def reserve_bytes(self) -> int:
        return card_reserve_bytes(self.resolved.policy)

    def without_policy(self) -> "Environment":
        return Environment(ResolvedPolicy.of(self.machine), self.is_live)

    def alike(self, device: torch.device) -> torch.device:
        """The first card that ComfyUI builds the same model for. A model can move between such cards."""
        machine = self.machine
        if device in (CPU, machine.main):
            return device
        cards = (machine.main, *sorted(machine.visible, key=machine.id_of))
        abilities = self._abilities(device)
        return next(card for card in cards if card != CPU and self._abilities(card) == abilities)

    def _abilities(self, card: torch.device) -> Hashable:
        return self.compute_dtypes(card), self.multiplies_fp8(card), card == self.machine.ram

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

    def has_cudnn(self, device: torch.device) -> bool | None:
        """Whether ComfyUI leaves cuDNN on for a described card. None here, where torch is asked."""
        return None if self.is_live else not re.search("(?i)AMD|Radeon", self.machine.name_of(device))

    def holds_fp8(self, device: torch.device) -> bool:
        if device != CPU and self.is_live:
            return bool(management.supports_cast(device, torch.float8_e4m3fn))
        return device.type != "mps"

    def multiplies_fp8(self, device: torch.device) -> bool:
        if self.is_live:
            return bool(management.supports_fp8_compute(device))
        return (self.machine.visible[device].capability or (0, 0)) >= (8, 9)

"""Where one file's weights compute: what its VRAM Config, the Policy and the planner come to."""

from dataclasses import dataclass

import torch

from ...config import COMPANION_ROLES, Role, Tier
from ...devices.machine import CPU
from ...errors import StagehandError
from ...planning.resolved_policy import Warn
from .detection import ModelFile
from .environment import Environment
from .kind import ModelKind


@dataclass(frozen=True)
class DeviceChoice:
    device: torch.device
    cap_bytes: int | None = None  # the most RAM that it may take to compute there
    follows_policy: bool = False  # its VRAM Config leaves the device open
    is_free: bool = False  # and so do the Policy's settings
    why: str = ""  # it is there, if there is a Policy and it is not free


def names_of(file: ModelFile, role: Role, ids: tuple[str, ...]) -> list[str]:
    """The names by which an override can address the file."""
    return [role.value, *filter(None, [file.config.label]), file.config.name, *ids]


def choose_device(
    file: ModelFile, kind: ModelKind, ids: tuple[str, ...], environment: Environment, warn: Warn
) -> DeviceChoice:
    resolved, title, named = environment.resolved, file.title, file.config.vram_config.computation.device
    policy, primary = resolved.policy, resolved.primary
    override, sent_to = resolved.override_for(names_of(file, kind.role, ids), title) or (None, None)

    if named not in ("cuda", "auto"):
        device = tier_device(file, Tier.COMPUTATION, environment, primary, warn)
        if sent_to not in (None, device):
            raise StagehandError(
                f"the VRAM Config of {title} has computation_device {named}, but the Policy has the override "
                f"{override}. Remove the override, or set computation_device to cuda.",
                "conflict",
            ).about(file.config.vram_config)
        return DeviceChoice(device, why="Its VRAM Config names its device." if policy else "")
    is_automatic = not override and named == "auto"
    if is_automatic and kind.follows_cpu_vae and environment.vae_device() == CPU != environment.machine.main:
        return DeviceChoice(CPU, why="ComfyUI was started with --cpu-vae.")
    if is_automatic and kind.stays_on_cpu:
        return DeviceChoice(CPU, why="ComfyUI runs such a model on the CPU.")
    if kind.role in COMPANION_ROLES:
        return DeviceChoice(primary, follows_policy=True, why="It goes where its diffusion model computes.")
    if not override and resolved.spreads:
        chosen = filter(None, map(environment.execution_devices.get, ids))
        device = next(chosen, environment.trial_card or primary)
        return DeviceChoice(device, follows_policy=True, is_free=True)
    if policy is None:
        return DeviceChoice(primary, follows_policy=True)
    device = sent_to or primary
    why = f"The override {override} places it." if override else "The Policy has one device for all."
    cap_bytes = policy.cpu_bytes if device == CPU and policy.allow_cpu else 0
    return DeviceChoice(device, cap_bytes or None, follows_policy=True, why=why)


def tier_device(
    file: ModelFile, tier: Tier, environment: Environment, cuda: torch.device, warn: Warn
) -> torch.device:
    """Finds the device that the VRAM Config names for a tier. `cuda` is the card that this word means."""
    setting = f"{tier.value}_device"
    try:
        device = environment.resolved.find(file.config.vram_config[tier].device, setting, warn, cuda)
        if tier is Tier.COMPUTATION:
            environment.resolved.check_compute(device, setting)
    except StagehandError as error:
        raise error.prefixed(f"in the VRAM Config of {file.title}, ").about(file.config.vram_config) from None
    return device

"""Where one file's weights compute: what its VRAM Config, the Policy and the planner come to."""

from dataclasses import dataclass

import torch

from ..config import Role, Stage
from ..devices.machine import CPU
from ..errors import StagehandError
from ..planning.roster import Warn
from .detection import ModelFile
from .target import Target


@dataclass(frozen=True)
class Site:
    device: torch.device
    cuda: torch.device  # what that name means in its VRAM Config
    follows_policy: bool  # its VRAM Config leaves the device open
    is_free: bool = False  # and so do the Policy's settings
    why: str = ""  # it is there, if there is a Policy and it is not free
    cap_bytes: int | None = None


def names_of(file: ModelFile, role: Role, ids: tuple[str, ...]) -> list[str]:
    """What an override can call it."""
    return [role.value, *filter(None, [file.config.label]), file.config.name, *ids]


def site_of(file: ModelFile, role: Role, ids: tuple[str, ...], target: Target, warn: Warn) -> Site:
    roster, title, named = target.roster, file.config.title, file.config.vram_config.computation.device
    policy, primary = roster.policy, roster.primary
    override, sent_to = roster.override_for(names_of(file, role, ids), title) or (None, None)

    if named not in ("cuda", "auto"):
        device = stage_device(file, Stage.COMPUTATION, target, primary, warn)
        if sent_to not in (None, device):
            raise StagehandError(
                f"the VRAM Config of {title} has computation_device {named}, but the Policy has the override "
                f"{override}. Remove the override, or set computation_device to cuda.",
                "conflict",
            )
        return Site(device, primary, False, why="Its VRAM Config names its device." if policy else "")
    if (
        not override
        and named == "auto"
        and role is Role.VAE
        and target.vae_device() == CPU != target.machine.main
    ):
        return Site(CPU, primary, False, why="ComfyUI was started with --cpu-vae.")
    if not override and roster.spreads:
        assigned = (target.assigned[each] for each in ids if each in target.assigned)
        device = next(assigned, target.trial or primary)
        return Site(device, device, True, is_free=True)
    if policy is None:
        return Site(primary, primary, True)
    device = sent_to or primary
    why = f"The override {override} places it." if override else "The Policy has one device for all."
    cap_bytes = policy.cpu_bytes if device == CPU and policy.allow_cpu else 0
    return Site(device, device, True, why=why, cap_bytes=cap_bytes or None)


def stage_device(
    file: ModelFile, stage: Stage, target: Target, cuda: torch.device, warn: Warn
) -> torch.device:
    """For a stage that its VRAM Config puts on a device."""
    setting = f"{stage.value}_device"
    try:
        device = target.roster.find(file.config.vram_config[stage].device, setting, warn, cuda)
        if stage is Stage.COMPUTATION:
            target.roster.check_compute(device, setting)
    except StagehandError as error:
        raise error.prefixed(f"in the VRAM Config of {file.config.title}, ") from None
    return device

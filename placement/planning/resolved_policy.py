"""A Policy on one machine: the cards that it may use, and the devices that its settings name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from ..config import parse_device
from ..devices.machine import CPU, Machine
from ..devices.names import RESTART, find_device, unknown_device
from ..errors import Finding, StagehandError
from ..policy import Mode, Override, Policy, plain

Warn = Callable[[Finding], None]


@dataclass(frozen=True)
class ResolvedPolicy:
    machine: Machine
    policy: Policy | None
    primary: torch.device
    eligible: tuple[torch.device, ...]  # in the order of their UUIDs
    overrides: tuple[tuple[Override, torch.device], ...] = ()
    notes: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, machine: Machine, policy: Policy | None = None) -> ResolvedPolicy:
        visible = tuple(sorted(machine.visible, key=machine.id_of))
        if policy is None:
            return cls(machine, None, machine.main, visible)
        notes: list[Finding] = []

        def find(text: str, setting: str) -> torch.device:
            device = _typed_device(text, setting, machine, notes.append)
            if device == CPU != machine.main or text.lower() == "cpu":
                check_cpu_consent(policy, f"{setting} is cpu")
            return device

        named = {
            _typed_device(text, "an entry of eligible_devices", machine, notes.append)
            for text in policy.eligible_devices
        }
        if CPU in named and machine.main != CPU:
            raise StagehandError(
                "eligible_devices has cpu, but it lists cards. To compute on the CPU, write an override such "
                "as text_encoder=cpu.",
                "cpu_not_allowed",
            )
        eligible = tuple(device for device in visible if device in named or not named)
        primary = find(policy.primary_device, "primary_device")
        if policy.primary_device.lower() == "main" and eligible and primary not in eligible:
            # The default has to give way, or no list could leave the main card out.
            primary = max(eligible, key=lambda device: machine.visible[device].total_bytes or 0)
            note = f"ComfyUI's main device is not eligible, so primary_device is {machine.name_of(primary)}"
            notes.append(Finding("adjusted", note))
        if policy.mode is not Mode.SINGLE and not named:
            notes += [
                Finding("hidden_device", f"{card.name} is hidden from this ComfyUI, so it is idle. {RESTART}")
                for card in machine.cards
                if card.device is None
            ]
        overrides = tuple(
            (each, find(each.device, f"the override for {each.subject}")) for each in policy.overrides
        )
        resolved = cls(machine, policy, primary, eligible, overrides, tuple(notes))
        resolved.check_eligible(primary, "primary_device")
        for override, device in overrides:
            resolved.check_compute(device, f"the override {override}")
        return resolved

    @property
    def spreads(self) -> bool:
        """Whether the planner chooses cards."""
        return bool(self.policy and self.policy.mode is not Mode.SINGLE and self.primary != CPU)

    def find(self, name: str, setting: str, warn: Warn, cuda: torch.device) -> torch.device:
        """Finds the device for a name from `parse_device`. `cuda` is the card that the Policy chose."""
        machine = self.machine
        if name in ("cuda", "second"):
            cards = tuple(card for card in machine.cards if card.device in (None, *self.eligible))
            machine = replace(machine, cards=cards, main=cuda)
        device = find_device(name, machine, setting, warn)
        self.check_eligible(device, setting)
        return device

    def override_for(self, names: Iterable[str], title: str) -> tuple[Override, torch.device] | None:
        """Finds the override for a component that goes by any of these names."""
        known = set(map(plain, names))
        found = [each for each in self.overrides if plain(each[0].subject) in known]
        for override, device in found[1:]:
            if device != found[0][1]:
                raise StagehandError(
                    f"the Policy's overrides {found[0][0]} and {override} both cover {title}. Remove one, or "
                    "name each component by its label or id.",
                    "conflict",
                )
        return next(iter(found), None)

    def check_eligible(self, device: torch.device, setting: str) -> None:
        if device in self.machine.visible and device not in self.eligible:
            raise StagehandError(
                f"{setting} names {self.machine.name_of(device)}, which the Policy's eligible_devices leaves "
                f"out. Add {self.machine.id_of(device)} to that list, or choose another device.",
                "conflict",
            )

    def check_compute(self, device: torch.device, setting: str) -> None:
        self.check_eligible(device, setting)
        if self.policy and self.policy.mode is Mode.SINGLE and device != self.primary:
            raise StagehandError(
                f"{setting} names {self.machine.name_of(device)}, but the Policy's mode is single, on "
                f"{self.machine.name_of(self.primary)}. Set mode to manual, or make the two agree.",
                "conflict",
            )


def check_cpu_consent(policy: Policy, cause: str) -> None:
    if not policy.allow_cpu or not policy.cpu_bytes:
        raise StagehandError(
            f"{cause}, where computing is slow and takes RAM. To agree to that, turn on allow_cpu and give "
            "cpu_memory_mb a size.",
            "cpu_not_allowed",
        )


def _typed_device(text: str, setting: str, machine: Machine, warn: Warn) -> torch.device:
    try:
        name = parse_device(text, setting)
    except StagehandError:
        name = None
    if name is None or name in ("disk", "auto"):
        raise unknown_device(f"{setting} is {text:.80}, which is not a device to compute on", machine)
    return find_device(name, machine, setting, warn)

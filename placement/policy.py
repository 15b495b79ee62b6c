"""What a Policy node asks for. Devices stay as they were typed until there is a machine to find them on."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from .errors import StagehandError
from .units import MIB

DEFAULT_RESERVE_MB = 1024


class Mode(Enum):
    SINGLE = "single"
    AUTO = "auto"
    MANUAL = "manual"
    SPLIT = "split"
    PARALLEL = "parallel"


@dataclass(frozen=True)
class Override:
    subject: str
    device: str

    def __str__(self) -> str:
        return f"{self.subject}={self.device}"


@dataclass(frozen=True)
class Policy:
    mode: Mode = Mode.AUTO
    primary_device: str = "main"
    eligible_devices: tuple[str, ...] = ()  # empty means every visible card
    reserve_bytes: int = DEFAULT_RESERVE_MB * MIB
    require_all: bool = False
    allow_cpu: bool = False
    cpu_bytes: int = 0
    overrides: tuple[Override, ...] = ()

    @classmethod
    def parse(
        cls,
        mode: str = "auto",
        primary_device: str = "main",
        eligible_devices: str = "",
        reserve_mb: int = DEFAULT_RESERVE_MB,
        require_all: bool = False,
        allow_cpu: bool = False,
        cpu_memory_mb: int = 0,
        overrides: str = "",
    ) -> Policy:
        """Reads the inputs of a Policy node."""
        modes = {each.value: each for each in Mode}
        if (chosen := modes.get(_trimmed(mode).lower())) is None:
            raise StagehandError(f"Policy: mode is {mode!r:.40}. Use one of {', '.join(modes)}.")
        for name, size_mb in (("reserve_mb", reserve_mb), ("cpu_memory_mb", cpu_memory_mb)):
            if size_mb < 0:
                raise StagehandError(f"Policy: {name} is {size_mb}. Give a size in MiB, 0 or more.")
        return cls(
            chosen,
            _trimmed(primary_device) or "main",
            tuple(filter(None, map(_trimmed, re.split(r"[,;\s]+", eligible_devices)))),
            reserve_mb * MIB,
            require_all,
            allow_cpu,
            cpu_memory_mb * MIB,
            tuple(_override(line) for line in map(_trimmed, overrides.splitlines()) if line[:1] not in "#"),
        )


def plain(name: str) -> str:
    """One spelling for a role, label, file or component id."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold().replace("\\", "/"))


def _trimmed(text: str) -> str:
    """Pasted text brings quotes and invisible characters along."""
    return str(text).strip(" \t\r\n\"'\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}")


def _override(line: str) -> Override:
    subject, _, device = map(_trimmed, line.rstrip(",;").rpartition("="))
    if not subject or not device or re.search("=.*[,;]", subject):
        raise StagehandError(
            f"Policy: the override {line!r:.120} is not of the form name=device. Write one a line, such as "
            "vae=GPU-1a2b or text_encoder=cpu."
        )
    return Override(subject, device)

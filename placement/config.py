"""What the workflow asks for, as frozen values. Nothing here depends on the machine."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from enum import Enum

import torch

from .errors import StagehandError
from .units import GIB


class Tier(Enum):
    OFFLOAD = "offload"
    ONLOAD = "onload"
    PREPARING = "preparing"
    COMPUTATION = "computation"


class Slicing(Enum):
    """When a sampler works on slices of the tokens."""

    AUTO = "auto"
    NEVER = "never"
    ALWAYS = "always"


class Keyword(Enum):
    """The two choices that devices and dtypes share."""

    DISK = "disk"
    AUTO = "auto"


class Role(Enum):
    DIFFUSION = "diffusion"
    TEXT_ENCODER = "text_encoder"
    VAE = "vae"
    CONTROLNET = "controlnet"
    MODEL_PATCH = "model_patch"
    CLIP_VISION = "clip_vision"
    STYLE_MODEL = "style_model"
    UPSCALER = "upscaler"
    AUDIO_ENCODER = "audio_encoder"
    GEOMETRY = "geometry"
    BACKGROUND_REMOVAL = "background_removal"


MAIN_ROLES = (Role.DIFFUSION, Role.TEXT_ENCODER, Role.VAE)
COMPANION_ROLES = (Role.CONTROLNET, Role.MODEL_PATCH)  # they run inside the diffusion model's steps


class Part(Enum):
    ALL = "all"
    DIFFUSION = "diffusion"
    TEXT_ENCODER = "text_encoder"
    VAE = "vae"
    AUDIO_VAE = "audio_vae"


DEVICE_NAMES = ("cpu", "cuda", "disk", "auto", "second")
DTYPES: Mapping[str, torch.dtype | Keyword] = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "disk": Keyword.DISK,
    "auto": Keyword.AUTO,
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_device(text: object, setting: str) -> str:
    """One spelling for each device: a name from DEVICE_NAMES, `cuda:N` or `GPU-<uuid>`."""
    name = "".join(str(text).lower().split())
    if name in ("main", "gpu"):
        return "cuda"
    if name in DEVICE_NAMES:
        return name
    if index := re.fullmatch(r"(?:cuda|gpu):([0-9]{1,4})|([0-9]{1,2})", name):
        return f"cuda:{int(index[1] or index[2])}"
    if uuid := re.fullmatch(r"(?:gpu-)?([0-9a-f][0-9a-f-]*)", name):
        return f"GPU-{uuid[1]}"
    raise StagehandError(
        f"{setting} is {text!r}, which is not a device. Use {', '.join(DEVICE_NAMES)} or a GPU's UUID.",
        "unknown_device",
    )


@dataclass(frozen=True)
class TierConfig:
    device: str = "auto"
    dtype: torch.dtype | Keyword = Keyword.AUTO


@dataclass(frozen=True)
class VramConfig:
    offload: TierConfig = TierConfig()
    onload: TierConfig = TierConfig()
    preparing: TierConfig = TierConfig()
    computation: TierConfig = TierConfig()

    def __getitem__(self, tier: Tier) -> TierConfig:
        config: TierConfig = getattr(self, tier.value)
        return config

    @classmethod
    def parse(cls, settings: Mapping[str, object]) -> VramConfig:
        """Reads the eight inputs of a VRAM Config node."""
        tiers = {}
        for tier in Tier:
            device_input, dtype_input = f"{tier.value}_device", f"{tier.value}_dtype"
            dtype = DTYPES.get(str(settings[dtype_input]).strip().lower())
            if dtype is None:
                raise StagehandError(
                    f"VRAM Config: {dtype_input} is {settings[dtype_input]!r}, which is not a dtype. "
                    f"Use one of {', '.join(DTYPES)}.",
                    "unsupported_dtype",
                )
            device = parse_device(settings[device_input], f"VRAM Config: {device_input}")
            tiers[tier.value] = TierConfig(device, dtype)
        config = cls(**tiers)
        if config.computation.device == "disk":
            raise StagehandError(
                "VRAM Config: computation_device is disk, but a layer cannot run there. Set it to cuda, cpu "
                "or auto. To stream from the file, put offload, onload and preparing on disk."
            )
        return config


@dataclass(frozen=True)
class ModelConfig:
    name: str  # as the workflow spells it
    folder: str
    path: str
    vram_config: VramConfig = VramConfig()
    part: Part = Part.ALL
    label: str = ""

    @property
    def title(self) -> str:
        return f"{self.label} ({self.name})" if self.label else self.name


@dataclass(frozen=True)
class Limit:
    """None means whatever is available; for page-locked memory it means what ComfyUI allows."""

    vram_bytes: int | None = None
    ram_bytes: int | None = None
    pinned_bytes: int | None = None

    @classmethod
    def from_gib(cls, vram_gb: float, ram_gb: float, pinned_gb: float) -> Limit:
        for name, size in (("vram_gb", vram_gb), ("ram_gb", ram_gb)):
            if not 0 <= size < float("inf"):
                raise StagehandError(f"VRAM Limit: {name} is {size}. Give a size in GiB, or 0 for no limit.")
        return cls(
            int(vram_gb * GIB) if vram_gb else None,
            int(ram_gb * GIB) if ram_gb else None,
            int(pinned_gb * GIB) if pinned_gb >= 0 else None,
        )

    def on(self, device: torch.device, is_ram: bool) -> int | None:
        """The limit for a device. A card whose memory is the host's has both."""
        return _tighter(None if device.type == "cpu" else self.vram_bytes, self.ram_bytes if is_ram else None)

    def and_also(self, other: Limit) -> Limit:
        return Limit(*map(_tighter, astuple(self), astuple(other)))


def _tighter(first: int | None, second: int | None) -> int | None:
    return min((size for size in (first, second) if size is not None), default=None)

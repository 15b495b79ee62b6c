"""What a VRAM Config means on this machine, for one role."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import comfy.model_management as management
import torch

from ..config import Keyword, Role, Stage, dtype_name
from ..devices.cards import find_device
from ..devices.host import CPU
from ..errors import StagehandError
from ..planning.rounding import FP8_DTYPES
from ..planning.stage_plan import Place, Places
from ..runtime.layer import Component
from .detection import ModelFile

log = logging.getLogger(__name__)

_HOLDING = (Stage.OFFLOAD, Stage.ONLOAD, Stage.PREPARING)
_COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Settings:
    file: ModelFile
    component: Component
    device: torch.device
    holding_dtypes: tuple[torch.dtype, ...]
    compute_dtype: torch.dtype | None  # None leaves it to ComfyUI
    notes: tuple[str, ...]  # what was adjusted, and why

    @property
    def stage_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.holding_dtypes + ((self.compute_dtype,) if self.compute_dtype else ())

    @property
    def model_dtype(self) -> torch.dtype | None:
        """The dtype to have ComfyUI build the model in."""
        return next((each for each in reversed(self.stage_dtypes) if each in FP8_DTYPES), self.compute_dtype)

    def noting(self, note: str) -> Settings:
        return replace(self, notes=(*self.notes, note))

    def limited_to(self, dtypes: Sequence[torch.dtype], because: str) -> Settings:
        """These settings, with a computation dtype outside `dtypes` left to ComfyUI."""
        if self.compute_dtype not in _COMPUTE_DTYPES or self.compute_dtype in dtypes:
            return self
        assert self.compute_dtype is not None
        note = f"{because} {dtype_name(self.compute_dtype)}, so computation_dtype is ComfyUI's choice"
        return replace(self, compute_dtype=None).noting(note)

    def log_notes(self) -> None:
        for note in self.notes:
            log.warning("Stagehand: %s: %s.", self.component.title, note)


def resolve(file: ModelFile, role: Role) -> Settings:
    config, title = file.config.vram_config, file.config.title
    main = management.get_torch_device()
    notes: list[str] = []

    def place(stage: Stage) -> Place:
        name = config[stage].device
        if name in ("disk", "auto"):
            return Keyword(name)
        try:
            return find_device(name, main, f"{stage.value}_device", notes.append)
        except StagehandError as error:
            raise StagehandError(f"in the VRAM Config of {title}, {error}") from None

    places, device = Places(*map(place, _HOLDING)), place(Stage.COMPUTATION)
    if not isinstance(device, torch.device):
        device = management.vae_device() if role is Role.VAE else main
    if main == CPU and any(config[stage].device == "cuda" for stage in Stage):
        notes.append("ComfyUI runs without a GPU, so cuda is the CPU")
    if device == CPU and isinstance(places.preparing, torch.device) and places.preparing != CPU:
        notes.append("it computes on the CPU but is prepared on a GPU, which is slower than preparing on cpu")

    holding = []
    for stage in _HOLDING:
        dtype = config[stage].dtype
        if isinstance(dtype, torch.dtype) and config[stage].device != "disk":
            holding.append(dtype)
        elif isinstance(dtype, torch.dtype) and dtype != _stored_dtype(file):
            notes.append(f"{stage.value} is on disk, so it has the file's dtype and not {dtype_name(dtype)}")

    wanted = config.computation.dtype
    if wanted is Keyword.DISK:
        wanted = _stored_dtype(file)
        if wanted not in _COMPUTE_DTYPES:
            notes.append(f"the file holds {dtype_name(wanted)}, so computation_dtype is ComfyUI's choice")
            wanted = Keyword.AUTO
    compute_dtype = wanted if isinstance(wanted, torch.dtype) else None
    settings = Settings(file, Component(title, places), device, tuple(holding), compute_dtype, tuple(notes))
    return _for_role(_for_device(settings), role)


def _stored_dtype(file: ModelFile) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for entry in file.weights.header.entries.values():
        sizes[entry.dtype] += entry.size_bytes
    return sizes.most_common(1)[0][0]


def _for_device(settings: Settings) -> Settings:
    device, dtype = settings.device, settings.compute_dtype
    if dtype in FP8_DTYPES:
        assert dtype is not None
        has_path = device != CPU and management.supports_fp8_compute(device)
        if not has_path or dtype != torch.float8_e4m3fn:
            cause = (
                "ComfyUI multiplies only in float8_e4m3fn" if has_path else f"{device} cannot multiply in fp8"
            )
            raise StagehandError(
                f"in the VRAM Config of {settings.component.title}, computation_dtype is "
                f"{dtype_name(dtype)}, but {cause}. Set it to auto; fp8 in the other three stages saves "
                "the same memory."
            )
    if device == CPU:
        return settings
    native = [torch.float32]
    if management.should_use_fp16(device, prioritize_performance=False):
        native.append(torch.float16)
    if management.should_use_bf16(device):
        native.append(torch.bfloat16)
    return settings.limited_to(native, f"on {device} ComfyUI does not compute in")


def _for_role(settings: Settings, role: Role) -> Settings:
    fp8 = [dtype for dtype in settings.stage_dtypes if dtype in FP8_DTYPES]
    if role is Role.VAE and fp8:
        holding = tuple(dtype for dtype in settings.holding_dtypes if dtype not in fp8)
        compute_dtype = None if settings.compute_dtype in fp8 else settings.compute_dtype
        adjusted = replace(settings, holding_dtypes=holding, compute_dtype=compute_dtype)
        return adjusted.noting("ComfyUI has no fp8 for VAEs, so those stages have its own choice of dtype")
    if role is Role.TEXT_ENCODER and settings.compute_dtype not in (None, torch.float32):
        return settings.noting("computation_dtype sets its weights only; ComfyUI encodes text in float32")
    return settings

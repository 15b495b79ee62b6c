"""What a VRAM Config means on a machine, for one role."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import astuple, dataclass, replace

import torch

from ..config import Keyword, Role, Stage, dtype_name
from ..devices.machine import CPU
from ..errors import Finding, StagehandError
from ..planning.footprints import Place, Places
from ..planning.rounding import FP8_DTYPES
from ..runtime.layer import Component
from .detection import ModelFile
from .siting import Site, site_of, stage_device
from .target import Target

_HOLDING = (Stage.OFFLOAD, Stage.ONLOAD, Stage.PREPARING)
_COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Settings:
    file: ModelFile
    component: Component
    ids: tuple[str, ...]  # in plans: its own if the role has several files, then the role's
    site: Site
    alike: torch.device  # the first card that ComfyUI builds the same model for
    holding_dtypes: tuple[torch.dtype, ...]
    compute_dtype: torch.dtype | None  # None leaves it to ComfyUI
    notes: tuple[Finding, ...]  # what was adjusted, and why
    holds_fp8: bool
    # On a machine that is only described, ComfyUI cannot be asked. These stand in for its choice.
    native_dtypes: tuple[torch.dtype, ...] | None = None
    has_cudnn: bool | None = None
    expected_dtype: torch.dtype | None = None

    @property
    def device(self) -> torch.device:
        return self.site.device

    @property
    def stage_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.holding_dtypes + ((self.compute_dtype,) if self.compute_dtype else ())

    @property
    def run_dtype(self) -> torch.dtype | None:
        return self.compute_dtype or self.expected_dtype

    @property
    def model_dtype(self) -> torch.dtype | None:
        """The dtype to have ComfyUI build the model in."""
        stored = [_stored_dtype(self.file)] if self.expected_dtype and not self.compute_dtype else []
        dtypes = reversed([*stored, *self.stage_dtypes])
        return next((each for each in dtypes if each in FP8_DTYPES), self.run_dtype)

    @property
    def build_device(self) -> torch.device:
        return self.alike if self.native_dtypes is None else CPU

    @property
    def build(self) -> Hashable:
        """What a built model is tied to. Its card is not: the stages that are on it move along."""
        places = astuple(self.component.places)
        return str(self.alike), *(None if place == self.device else str(place) for place in places)

    def noting(self, note: str, code: str = "adjusted") -> Settings:
        return replace(self, notes=(*self.notes, Finding(code, note)))

    def for_model(self, supported: Sequence[torch.dtype], because: str) -> Settings:
        """These settings, as far as a model that computes in `supported` can follow them."""
        settings = self.limited_to(supported, because)
        if settings.compute_dtype or not self.native_dtypes:
            return settings
        liked = [torch.float16] * (
            _stored_dtype(self.file) == torch.float16 and self.file.role is not Role.VAE
        )
        usable = [each for each in (*liked, *supported) if each in supported and each in self.native_dtypes]
        return replace(
            settings, expected_dtype=min(usable, key=lambda each: each.itemsize, default=torch.float32)
        )

    def limited_to(self, dtypes: Sequence[torch.dtype], because: str) -> Settings:
        """These settings, with a computation dtype outside `dtypes` left to ComfyUI."""
        if self.compute_dtype not in _COMPUTE_DTYPES or self.compute_dtype in dtypes:
            return self
        assert self.compute_dtype is not None
        note = f"{because} {dtype_name(self.compute_dtype)}, so computation_dtype is ComfyUI's choice"
        return replace(self, compute_dtype=None).noting(note)


def resolve(file: ModelFile, role: Role, target: Target, ids: tuple[str, ...]) -> Settings:
    config, title = file.config.vram_config, file.config.title
    machine, main = target.machine, target.machine.main
    warnings: list[Finding] = []
    notes: list[str] = []

    site = site_of(file, role, ids, target, warnings.append)

    def place(stage: Stage) -> Place:
        if (name := config[stage].device) in ("disk", "auto"):
            return Keyword(name)
        return stage_device(file, stage, target, site.cuda, warnings.append)

    places, device = Places(*map(place, _HOLDING)), site.device
    if main == CPU and any(config[stage].device == "cuda" for stage in Stage):
        notes.append("ComfyUI runs without a GPU, so cuda is the CPU")
    if machine.ram != CPU:
        shared = places.moved(CPU if device == machine.ram else machine.ram, device)
        if shared != places:
            notes.append("the GPU's memory is the host's, so stages on cpu and cuda share one copy")
        places = shared
    if device == CPU and isinstance(places.preparing, torch.device) and places.preparing != CPU:
        notes.append("it computes on the CPU but is prepared on a GPU, which is slower than preparing on cpu")

    holding = []
    for stage in _HOLDING:
        dtype = config[stage].dtype
        if isinstance(dtype, torch.dtype) and config[stage].device != "disk":
            holding.append(dtype)
        elif isinstance(dtype, torch.dtype) and dtype != _stored_dtype(file) and not file.is_packed:
            notes.append(f"{stage.value} is on disk, so it has the file's dtype and not {dtype_name(dtype)}")

    wanted = config.computation.dtype
    if wanted is Keyword.DISK:
        wanted = _stored_dtype(file)
        if wanted not in _COMPUTE_DTYPES or file.is_packed:
            held = "quantised weights" if file.is_packed else dtype_name(wanted)
            notes.append(f"the file holds {held}, so computation_dtype is ComfyUI's choice")
            wanted = Keyword.AUTO
    compute_dtype = wanted if isinstance(wanted, torch.dtype) else None
    settings = Settings(
        file,
        Component(title, places),
        ids,
        site,
        target.alike(device),
        tuple(holding),
        compute_dtype,
        (*warnings, *(Finding("adjusted", note) for note in notes)),
        target.holds_fp8(device),
        None if target.is_live else target.compute_dtypes(device),
        target.has_cudnn(device),
    )
    return _for_role(_for_device(settings, target), role)


def _stored_dtype(file: ModelFile) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for entry in file.weights.header.entries.values():
        sizes[entry.dtype] += entry.size_bytes
    return sizes.most_common(1)[0][0]


def _for_device(settings: Settings, target: Target) -> Settings:
    device, dtype = settings.device, settings.compute_dtype
    if dtype in FP8_DTYPES:
        assert dtype is not None
        has_path = device != CPU and target.multiplies_fp8(device)
        if not has_path or dtype != torch.float8_e4m3fn:
            cause = (
                "ComfyUI multiplies only in float8_e4m3fn" if has_path else f"{device} cannot multiply in fp8"
            )
            raise StagehandError(
                f"in the VRAM Config of {settings.component.title}, computation_dtype is "
                f"{dtype_name(dtype)}, but {cause}. Set it to auto; fp8 in the other three stages saves "
                "the same memory.",
                "unsupported_dtype",
            )
    if device == CPU:
        return settings
    return settings.limited_to(target.compute_dtypes(device), f"on {device} ComfyUI does not compute in")


def _for_role(settings: Settings, role: Role) -> Settings:
    fp8 = [dtype for dtype in settings.stage_dtypes if dtype in FP8_DTYPES]
    if fp8 and (role is Role.VAE or settings.file.is_packed):
        holding = tuple(dtype for dtype in settings.holding_dtypes if dtype not in fp8)
        compute_dtype = None if settings.compute_dtype in fp8 else settings.compute_dtype
        adjusted = replace(settings, holding_dtypes=holding, compute_dtype=compute_dtype)
        if settings.file.is_packed:
            return adjusted.noting("its weights are quantised already, so fp8 is not applied")
        return adjusted.noting("ComfyUI has no fp8 for VAEs, so those stages have its own choice of dtype")
    if role is Role.TEXT_ENCODER and settings.compute_dtype not in (None, torch.float32):
        return settings.noting("computation_dtype sets its weights only; ComfyUI encodes text in float32")
    return settings

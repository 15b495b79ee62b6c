"""What a VRAM Config means on a machine, for one file of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import astuple, dataclass, replace

import torch

from ...config import Keyword, Role, Tier, dtype_name
from ...devices.machine import CPU
from ...errors import Finding, StagehandError
from ...planning.footprints import TierDevice, TierDevices
from ...planning.rounding import FP8_DTYPES
from ...runtime.layer import FileTiers
from .detection import ModelFile
from .environment import Environment
from .execution_device import DeviceChoice, choose_device, tier_device
from .kind import ModelKind

_HOLDING = (Tier.OFFLOAD, Tier.ONLOAD, Tier.PREPARING)
_COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class ConfiguredFile(ModelFile):
    tiers: FileTiers
    ids: tuple[str, ...]  # in plans: its own if the role has several files, then the role's
    execution: DeviceChoice
    alike: torch.device  # the first card that ComfyUI builds the same model for
    holding_dtypes: tuple[torch.dtype, ...]
    compute_dtype: torch.dtype | None  # None leaves it to ComfyUI
    notes: tuple[Finding, ...]  # what was adjusted, and why
    holds_fp8: bool
    # On a machine that is only described, ComfyUI cannot be asked. These stand in for its choice.
    native_dtypes: tuple[torch.dtype, ...] | None = None
    has_cudnn: bool | None = None
    expected_dtype: torch.dtype | None = None
    lacking: tuple[str, ...] = ()  # the weights that the built model has and the file does not

    @property
    def device(self) -> torch.device:
        return self.execution.device

    @property
    def tier_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.holding_dtypes + ((self.compute_dtype,) if self.compute_dtype else ())

    @property
    def run_dtype(self) -> torch.dtype | None:
        return self.compute_dtype or self.expected_dtype

    @property
    def model_dtype(self) -> torch.dtype | None:
        """The dtype to have ComfyUI build the model in."""
        stored = [_stored_dtype(self)] if self.expected_dtype and not self.compute_dtype else []
        dtypes = reversed([*stored, *self.tier_dtypes])
        return next((each for each in dtypes if each in FP8_DTYPES), self.run_dtype)

    @property
    def may_be_held_widened(self) -> bool:
        """Whether it computes on the CPU, and the user has left its place and dtype there to Stagehand."""
        devices = self.tiers.devices
        is_automatic = devices.offload is devices.onload is Keyword.AUTO and not self.holding_dtypes
        return self.device == CPU and is_automatic

    @property
    def build_device(self) -> torch.device:
        return self.alike if self.native_dtypes is None else CPU

    @property
    def build_key(self) -> Hashable:
        """What a built model is tied to. Its card is not: the tiers that are on it move along."""
        devices = astuple(self.tiers.devices)
        return str(self.alike), *(None if each == self.device else str(each) for each in devices)

    def noting(self, note: str, code: str = "adjusted") -> ConfiguredFile:
        return replace(self, notes=(*self.notes, Finding(code, note)))

    def for_model(self, supported: Sequence[torch.dtype], because: str) -> ConfiguredFile:
        """These settings, as far as a model that computes in `supported` can follow them."""
        file = self.limited_to(supported, because)
        if file.compute_dtype or not self.native_dtypes:
            return file
        liked = [torch.float16] * (_stored_dtype(self) == torch.float16 and self.role is not Role.VAE)
        usable = [each for each in (*liked, *supported) if each in supported and each in self.native_dtypes]
        narrowest = min(usable, key=lambda each: each.itemsize, default=torch.float32)
        return replace(file, expected_dtype=narrowest)

    def limited_to(self, dtypes: Sequence[torch.dtype], because: str) -> ConfiguredFile:
        """These settings, with a computation dtype outside `dtypes` left to ComfyUI."""
        if self.compute_dtype not in _COMPUTE_DTYPES or self.compute_dtype in dtypes:
            return self
        assert self.compute_dtype is not None
        note = f"{because} {dtype_name(self.compute_dtype)}, so computation_dtype is ComfyUI's choice"
        return replace(self, compute_dtype=None).noting(note)


def configure(
    file: ModelFile, kind: ModelKind, environment: Environment, ids: tuple[str, ...]
) -> ConfiguredFile:
    """Resolves the file's VRAM Config, with a note for each setting that it has to adjust."""
    config = file.config.vram_config
    machine, main = environment.machine, environment.machine.main
    warnings: list[Finding] = []
    notes: list[str] = []

    execution = choose_device(file, kind, ids, environment, warnings.append)
    cuda = execution.device if execution.follows_policy else environment.resolved.primary

    def device_of(tier: Tier) -> TierDevice:
        if (name := config[tier].device) in ("disk", "auto"):
            return Keyword(name)
        return tier_device(file, tier, environment, cuda, warnings.append)

    devices, device = TierDevices(*map(device_of, _HOLDING)), execution.device
    if main == CPU and any(config[tier].device == "cuda" for tier in Tier):
        notes.append("ComfyUI runs without a GPU, so cuda is the CPU")
    if machine.ram != CPU:
        shared = devices.moved(CPU if device == machine.ram else machine.ram, device)
        if shared != devices:
            notes.append("the GPU's memory is the host's, so stages on cpu and cuda share one copy")
        devices = shared
    if device == CPU and isinstance(devices.preparing, torch.device) and devices.preparing != CPU:
        notes.append("it computes on the CPU but is prepared on a GPU, which is slower than preparing on cpu")

    holding = []
    for tier in _HOLDING:
        dtype = config[tier].dtype
        if isinstance(dtype, torch.dtype) and config[tier].device != "disk":
            holding.append(dtype)
        elif isinstance(dtype, torch.dtype) and dtype != _stored_dtype(file) and not file.is_packed:
            notes.append(f"{tier.value} is on disk, so it has the file's dtype and not {dtype_name(dtype)}")

    wanted = config.computation.dtype
    if wanted is Keyword.DISK:
        wanted = _stored_dtype(file)
        if wanted not in _COMPUTE_DTYPES or file.is_packed:
            held = "quantised weights" if file.is_packed else dtype_name(wanted)
            notes.append(f"the file holds {held}, so computation_dtype is ComfyUI's choice")
            wanted = Keyword.AUTO
    compute_dtype = wanted if isinstance(wanted, torch.dtype) else None
    file = ConfiguredFile(
        *(file.config, file.weights, file.role, file.checkpoint, file.supported_dtypes),
        FileTiers(file.title, devices),
        ids,
        execution,
        environment.alike(device),
        tuple(holding),
        compute_dtype,
        (*warnings, *(Finding("adjusted", note) for note in notes)),
        environment.holds_fp8(device),
        None if environment.is_live else environment.compute_dtypes(device),
        environment.has_cudnn(device),
    )
    return _for_kind(_for_device(file, environment), kind)


def _stored_dtype(file: ModelFile) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for entry in file.weights.header.entries.values():
        sizes[entry.dtype] += entry.size_bytes
    return sizes.most_common(1)[0][0]


def _for_device(file: ConfiguredFile, environment: Environment) -> ConfiguredFile:
    device, dtype = file.device, file.compute_dtype
    if dtype in FP8_DTYPES:
        assert dtype is not None
        has_path = device != CPU and environment.multiplies_fp8(device)
        if not has_path or dtype != torch.float8_e4m3fn:
            cause = f"{device} cannot multiply in fp8"
            cause = "ComfyUI multiplies only in float8_e4m3fn" if has_path else cause
            raise StagehandError(
                f"in the VRAM Config of {file.title}, computation_dtype is "
                f"{dtype_name(dtype)}, but {cause}. Set it to auto; fp8 in the other three stages saves "
                "the same memory.",
                "unsupported_dtype",
            ).about(file.config.vram_config)
    if device == CPU:
        return file
    return file.limited_to(environment.compute_dtypes(device), f"on {device} ComfyUI does not compute in")


def _for_kind(file: ConfiguredFile, kind: ModelKind) -> ConfiguredFile:
    fp8 = [dtype for dtype in file.tier_dtypes if dtype in FP8_DTYPES]
    if fp8 and (not kind.has_fp8 or file.is_packed):
        holding = tuple(dtype for dtype in file.holding_dtypes if dtype not in fp8)
        compute_dtype = None if file.compute_dtype in fp8 else file.compute_dtype
        adjusted = replace(file, holding_dtypes=holding, compute_dtype=compute_dtype)
        if file.is_packed:
            return adjusted.noting("its weights are quantised already, so fp8 is not applied")
        note = f"ComfyUI has no fp8 for {kind.noun}s, so those stages have its own choice of dtype"
        return adjusted.noting(note)
    if not kind.takes_compute_dtype and file.compute_dtype:
        note = f"computation_dtype only rounds its weights; ComfyUI chooses what {kind.noun}s compute in"
        return file if file.compute_dtype == torch.float32 else file.noting(note)
    if kind.computes_in_float32 and file.compute_dtype not in (None, torch.float32):
        return file.noting("computation_dtype sets its weights only; ComfyUI encodes text in float32")
    return file

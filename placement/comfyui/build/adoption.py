"""Turning a model that ComfyUI built around placeholders into layers of the residency engine."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.ops
import torch
from comfy.model_patcher import wipe_lowvram_weight

from ...config import dtype_name
from ...devices.machine import CPU
from ...errors import StagehandError
from ...planning.rounding import FP8_DTYPES, dtypes_for_weight, rounding_steps
from ...runtime.forms import leaves
from ...runtime.layer import Layer
from ...runtime.slot import Slot
from ...units import MIB, size_text
from ...weights.placeholder import Placeholder
from ...weights.source import Derived, Held, Source, Unpacked, Zeros, cast, uncast
from ...weights.unpacking import is_fast
from .. import compat
from .settings import ConfiguredFile

# Published files lack these, and no result depends on them.
_OFTEN_ABSENT = re.compile(r"text_projection|logit_scale|lm_head|mask_token|masked_spec_embed")
# On the CPU, a cast for each call takes a tenth of a small model's short pass, and saves little memory.
MAX_WIDENED_BYTES = 512 * MIB


def plain_name(weight: str) -> str:
    """As a file has it."""
    return weight.removeprefix("diffusion_model.").rpartition(".transformer.")[2].lstrip(".")


def own_tensors(module: torch.nn.Module) -> list[tuple[dict[str, Any], str, torch.Tensor]]:
    """A module's parameters and buffers, each with the table and name that it has there."""
    tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
    return [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]


def set_cast_flags(patcher: Any, prefix: str, module: Any) -> None:
    """Leaves the module's flags as a full stock load would."""
    module.comfy_patched_weights = True
    module.comfy_force_cast_weights = patcher.force_cast_weights
    if hasattr(module, "comfy_cast_weights"):
        wipe_lowvram_weight(module)
        if patcher.force_cast_weights:
            module.prev_comfy_cast_weights, module.comfy_cast_weights = module.comfy_cast_weights, True
        module.weight_function = list(patcher.weight_wrapper_patches.get(f"{prefix}.weight", ()))
        module.bias_function = list(patcher.weight_wrapper_patches.get(f"{prefix}.bias", ()))


def settle_dtypes(model: torch.nn.Module) -> None:
    """Gives each weight the dtype that it would have without dynamic VRAM."""
    for module in model.modules():
        for _, name, tensor in own_tensors(module):
            dtype = compat.intended_dtype(module, name)
            if isinstance(tensor, Placeholder) and dtype is not None:
                tensor.data = tensor.to(dtype)


def adopt(
    model: torch.nn.Module, files: Sequence[ConfiguredFile], model_dtype: torch.dtype
) -> tuple[list[Layer], tuple[ConfiguredFile, ...]]:
    """Makes a slot of each placeholder. Returns the layers, and the files with notes on their values."""
    is_small = sum(each.nbytes for each in model.parameters()) <= MAX_WIDENED_BYTES
    adopters = {each.weights: _Adopter(each, model_dtype, is_small) for each in files}
    layers, weights = [], files[0].weights
    for name, module in model.named_modules():
        _realise_tables(module)
        deferred = [each for each in own_tensors(module) if isinstance(leaves(each[2])[0], Placeholder)]
        if deferred:
            origins = (leaves(tensor)[0].source.file for _, _, tensor in deferred)
            # A layer that no file fills belongs with the one before it.
            weights = next(filter(None, origins), weights)
            adopter = adopters[weights]
            slots = [adopter.slot(module, table, attribute) for table, attribute, _ in deferred]
            adopter.note_lacking(name, [slot for slot in slots if slot.table is module._parameters])
            layers.append(Layer(name, module, slots, adopter.file.tiers, _only_casts(module)))
    return layers, tuple(adopter.finish() for adopter in adopters.values())


def _only_casts(module: torch.nn.Module) -> bool:
    """Quantised and fp8 layers look at their weight's dtype."""
    methods = ("forward", "forward_comfy_cast_weights")
    plain = comfy.ops.disable_weight_init.Linear
    return all(getattr(type(module), name, None) is getattr(plain, name, NotImplemented) for name in methods)


def _realise_tables(module: torch.nn.Module) -> None:
    """What a constructor computed, such as a noise schedule, is no weight, and must not be rounded."""
    tables: tuple[dict[str, Any], ...] = (module._buffers, vars(module))
    for table in tables:
        for name, value in table.items():
            if isinstance(value, Placeholder) and value.source.file is None:
                table[name] = value.read(CPU)


class _Adopter:
    """Makes the slots for one file, and remembers what became of its values."""

    def __init__(self, file: ConfiguredFile, model_dtype: torch.dtype, is_small: bool) -> None:
        self.file = file
        self._holds_widened = is_small and file.may_be_held_widened
        self._model_dtype = file.model_dtype or model_dtype
        self._used = False
        self._has_fp8 = False
        self._lacking: list[str] = []
        self._slow: set[str] = set()
        self._rounded: set[tuple[torch.dtype, torch.dtype]] = set()

    def slot(self, module: torch.nn.Module, table: dict[str, Any], name: str) -> Slot:
        built = table[name]
        packed = not isinstance(built, Placeholder) or getattr(module, "scale_weight", None) is not None
        held = [self._held(leaf, packed) for leaf in leaves(built)]
        return Slot(table, name, held, self.file.build_device)

    def note_lacking(self, layer: str, slots: Sequence[Slot]) -> None:
        names = (
            f"{layer}.{each.name}" for each in slots if isinstance(uncast(each.weights[0].held)[0], Zeros)
        )
        self._lacking += [name for name in names if not _OFTEN_ABSENT.search(name)]

    def _held(self, leaf: torch.Tensor, packed: bool) -> Source:
        if not isinstance(leaf, Placeholder):
            return Held(leaf)
        origin, casts = uncast(leaf.source)
        self._used |= origin.file is not None
        self._has_fp8 |= leaf.dtype in FP8_DTYPES
        if isinstance(origin, Unpacked) and leaf.is_contiguous():
            self._slow |= set() if is_fast(origin.packing) else {origin.packing.name}
            return cast(origin, *rounding_steps(origin.dtype, casts))
        if not leaf.is_contiguous():
            strided = origin
            origin = Derived(strided, lambda: strided.read().contiguous(), [strided])

        dtypes = [] if packed else dtypes_for_weight(self.file.tier_dtypes, leaf.dtype, self._model_dtype)
        if origin.file and (steps := rounding_steps(origin.dtype, dtypes)):
            self._rounded.add((origin.dtype, steps[-1]))
        held = cast(origin, *rounding_steps(origin.dtype, dtypes + casts))
        if held.dtype in FP8_DTYPES and not self.file.holds_fp8:
            if leaf.dtype in FP8_DTYPES:
                raise StagehandError(
                    f"{self.file.title} would have {dtype_name(leaf.dtype)} weights, which "
                    f"{self.file.device} cannot use. In its VRAM Config, set computation_device to "
                    "cpu, or use 16-bit dtypes and a 16-bit file.",
                    "unsupported_dtype",
                )
            return cast(held, leaf.dtype)
        return cast(held, leaf.dtype) if self._holds_widened else held

    def finish(self) -> ConfiguredFile:
        file = self.file
        if not self._used:
            cause = f"ComfyUI takes no weights from {file.title} for this model."
            way_out = "Check clip_type and part, and that the files belong together."
            raise StagehandError(f"{cause} {way_out}", "bad_file")
        if lacking := self._lacking:
            more = f" and {len(lacking) - 1} more" if lacking[1:] else ""
            note = f"it lacks the weight {plain_name(lacking[0])}{more}, and zeros take the place"
            file = replace(file, lacking=tuple(lacking)).noting(note, "missing_weight")
        for stored, rounded in sorted(self._rounded, key=str):
            note = f"{dtype_name(rounded)} rounds the file's {dtype_name(stored)} values"
            file = file.noting(note, "rounded")
        if self._slow:
            note = f"{' and '.join(sorted(self._slow))} weights are unpacked on the CPU for every step, which"
            file = file.noting(
                f"{note} is slow. Q8_0, Q4_0 to Q5_1 and the K types are much faster", "slow_type"
            )
        if size_bytes := file.weights.unstreamable_bytes:
            note = f"its format cannot be read piece by piece, so all {size_text(size_bytes)} of it stay in"
            file = file.noting(
                f"{note} RAM until a Release. A safetensors version would stream", "held_in_ram"
            )
        if file.model_dtype in FP8_DTYPES and not self._has_fp8:
            file = file.noting("ComfyUI's fp8 option covers none of its layers, so it stays wider")
        return file

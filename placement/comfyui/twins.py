"""Weightless twins of the Loader's models, to measure and to trace while the real ones may be running."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import comfy.model_management as management
import torch
from comfy_execution.utils import get_executing_context

from ..devices.machine import CPU
from ..recent import Recent
from ..runtime.layer import Layer
from ..tracing.kernels import Kernels
from ..tracing.tracer import Trace, Tracer
from ..tracing.weightless import NoRandomness, apart
from ..weights.file import identity_of, raising_read_faults
from ..weights.placeholder import Cell, Placeholder
from ..weights.source import Zeros
from .patcher import set_cast_flags
from .queue import running_prompts
from .recipes import Built, Recipe, build

log = logging.getLogger(__name__)

T = TypeVar("T")

_TWINS: Recent[Built | None] = Recent(12)  # few, because a text encoder's holds a tokenizer
_TRACES: Recent[Trace | None] = Recent(256)
_CANCEL_TRIES = 20


def twin_key(recipe: Recipe, held: bool = True) -> Hashable:
    """Leaves out the weights' values, where they wait and, without `held`, in which dtypes."""
    return (
        recipe.role,
        recipe.clip_type,
        *(
            (
                (part.file.weights.layout, part.file.config.part),
                (part.build_device, part.model_dtype, part.compute_dtype, part.native_dtypes, part.holds_fp8),
                part.holding_dtypes if held else (),
            )
            for part in recipe.parts
        ),
        # ComfyUI's own choice of dtype follows its flags and the card.
        management.unet_dtype(recipe.parts[0].build_device),
    )


def twin_of(recipe: Recipe) -> Built | None:
    """Finetunes of one model share it, for as long as the files that it was built from stay as they are."""
    key = twin_key(recipe)
    twin = _TWINS.get(key)
    if twin and any(identity_of(part.file.weights.path) != part.file.weights.identity for part in twin.parts):
        _TWINS.pop(key)
    return _TWINS.get_or_make(key, lambda: _build_twin(recipe))


def kernels_of(recipe: Recipe, device: torch.device) -> Kernels:
    if device == CPU:
        return Kernels.CPU
    described = recipe.parts[0].has_cudnn
    has_cudnn = torch.backends.cudnn.enabled if described is None else described
    return Kernels.GPU if has_cudnn or device.type != "cuda" else Kernels.GPU_WITHOUT_CUDNN


def trace(
    recipe: Recipe, device: torch.device, key: Hashable, one_pass: Callable[[Any, Tracer], Any]
) -> Trace | None:
    """`one_pass` gets the twin's patcher, CLIP or VAE. None if the model cannot be traced."""
    kernels = kernels_of(recipe, device)

    def study(twin: Built) -> Trace:
        tracer = Tracer(kernels)
        modules = {layer.name: module for layer in twin.layers if (module := layer.module()) is not None}
        with _without_casts([] if recipe.is_stock else twin.layers, tracer.on_gpu):
            return tracer.run(modules, lambda: one_pass(twin.stock, tracer))

    return studied(_TRACES, recipe, (kernels, recipe.is_stock, key), study)


@contextmanager
def _without_casts(layers: list[Layer], on_gpu: bool) -> Iterator[None]:
    """The binder spares ComfyUI these casts of whole weights, so the trace must not count them."""
    tables = (layer.table() for layer in layers)
    slots = [slot for slot in tables if slot and slot.weights[0].source.dtype.itemsize == 1]
    slots += [] if on_gpu else filter(None, map(Layer.narrow_weight, layers))
    try:
        for slot in slots:
            slot.bind(Placeholder(Cell(Zeros(slot.weights[0].source.shape, torch.float32))))
        yield
    finally:
        for slot in slots:
            slot.unbind()


def studied(cache: Recent[T | None], recipe: Recipe, key: Hashable, study: Callable[[Built], T]) -> T | None:
    """What `study` finds by running the twin, or None if it fails."""

    def attempt() -> T:
        twin = twin_of(recipe)
        assert twin is not None
        with apart():
            return study(twin)

    @raising_read_faults()  # and does not remember that as a model that cannot be traced
    def make() -> T | None:
        try:
            return _sparing_cancels(attempt)
        except management.InterruptProcessingException:
            raise
        except Exception:
            log.debug("Stagehand: %s cannot be traced.", recipe.parts[0].component.title, exc_info=True)
            return None

    try:
        return cache.get_or_make((twin_key(recipe, held=False), key), make)
    except management.InterruptProcessingException:
        if get_executing_context() is not None:
            raise
        return None


def _sparing_cancels(attempt: Callable[[], T]) -> T:
    """ComfyUI's layers take the cancel flag down as they raise it. Beside a job, it is the job's."""
    for _ in range(_CANCEL_TRIES):
        try:
            return attempt()
        except management.InterruptProcessingException:
            if get_executing_context() is not None:
                raise
            if running_prompts():
                management.interrupt_current_processing()
                time.sleep(0.1)
    raise management.InterruptProcessingException


def _build_twin(recipe: Recipe) -> Built | None:
    with apart(), NoRandomness():
        # Its notes are then only those of the building, which hold for every Loader that shares it.
        parts = tuple(replace(part, notes=()) for part in recipe.parts)
        twin = build(replace(recipe, parts=parts), to_run=False)
        if twin is None:
            return None
        patcher = getattr(twin.stock, "patcher", twin.stock)
        patcher.patch_model(load_weights=False)
        for prefix, module in twin.model.named_modules():
            set_cast_flags(patcher, prefix, module)
        for layer in twin.layers:
            for slot in layer.all_slots:
                slot.compute_on(CPU)
        return twin

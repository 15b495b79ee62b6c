"""One step of a sampler."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.samplers
import comfy.utils
import torch

from ...config import Slicing
from ...devices.machine import CPU
from ...planning.footprints import Estimate, Way, WorkingMemory
from ...planning.wording import picture_text
from ...tracing.outline import filled, outline, size_bytes
from ...tracing.tracer import Trace, Tracer
from ...units import MIB
from .. import compat
from ..build.twins import Twin
from .controls import control_chain
from .passes import ABSURD_BYTES, PassFootprint, Ways, by_formula, float_bytes, repeated, traced
from .patch_sketches import Sketches, patches_from
from .prefix_cache import PrefixCache, prefix_tokens
from .sliced_calls import prefers_sparse_attention
from .sliced_ways import Around, sliced_ways
from .traces import attention_override, attention_traced, trace
from .windows import Window

MAX_KEPT_CONDITION_BYTES = 32 * MIB  # on a card, through a run

# Around the model's call: the noise, the start, the present and last step, and four sums.
_SAMPLER_LATENTS = 9
_SURE_LATENTS = 3  # whatever the sampler: the noise, the start and the result
# For a ControlNet that cannot be traced. It is a copy of up to half the model, whose results stay.
_CONTROL_RESULTS = 0.5
_NOT_THE_MODELS = ("control", "gligen", "hooks", "uuid", "model_conds")
_NEVER_ADVICE = "Set slicing to auto on its sampler, choose a smaller size or batch"


@dataclass(frozen=True)
class Sampling:
    shapes: tuple[tuple[int, ...], ...]  # more than one for a latent with picture and sound
    conds: tuple[Hashable, ...]  # the outlines of those that run
    conds_known: bool = True
    control: bool = False  # by a ControlNet that has no twin
    altered: bool = False  # by a patch whose effect on memory is not known
    has_built_dtype: bool = True  # so that the twin computes as the model does
    slicing: Slicing = Slicing.AUTO
    has_foreign_attention: bool = False
    window: Window | None = None
    companions: tuple[Twin, ...] = ()
    controls: tuple[Twin, ...] = ()  # those of them that are ControlNets, in turn
    patches: Sketches = ()  # which call the others
    prefix_tokens: int = 0  # of all conditions
    prefix_store: str = "auto"

    @classmethod
    def of(
        cls, shapes: Sequence[Sequence[int]], conds: Sequence[dict[str, Any]], altered: bool
    ) -> "Sampling":
        """Outlines a run. `conds` are as `convert_cond` leaves them."""
        return cls(
            tuple(tuple(shape) for shape in shapes),
            tuple(outline({k: v for k, v in cond.items() if k not in _NOT_THE_MODELS}) for cond in conds),
            altered=altered or any("area" in cond or "mask" in cond for cond in conds),
            prefix_tokens=sum(map(prefix_tokens, conds)),
        )

    @property
    def is_plain(self) -> bool:
        return not self.control and not self.altered

    @property
    def runs_only_the_model(self) -> bool:
        return self.is_plain and not (self.companions or self.window)

    @property
    def parallel_obstacle(self) -> str:
        if len(self.conds) != 2:
            return (
                "it has one condition, as with cfg 1" if len(self.conds) < 2 else "it has over two conditions"
            )
        if self.runs_only_the_model:
            return ""
        return "a ControlNet or a patch, which only one card has, takes part in its steps"

    def accompanied(
        self, companions: Sequence[Twin], controls: Sequence[Twin | None], patches: Sketches
    ) -> "Sampling":
        """A chain of ControlNets is traced only if each has a twin."""
        traceable = tuple(filter(None, controls)) if all(controls) else ()
        is_untraced = bool(controls) and not traceable
        return replace(
            self, companions=tuple(companions), controls=traceable, patches=patches, control=is_untraced
        )

    def prefix_cache(self, twin: Twin) -> PrefixCache | None:
        blocks, width = compat.prefix_cache_shape(twin.built.module.diffusion_model)
        if not blocks or self.prefix_store == "off":
            return None
        tokens = self.shapes[0][0] * self.prefix_tokens
        return PrefixCache.of(blocks, width * twin.built.compute_dtype.itemsize, tokens, self.prefix_store)

    def one_window(self) -> "Sampling":
        """What the model is given in one call."""
        window, shape = self.window, self.shapes[0]
        if window is None or not window.cuts(shape):
            return self
        conds = tuple(window.cut_cond(cond, shape) for cond in self.conds)
        return replace(self, shapes=(window.cut(shape), *self.shapes[1:]), conds=conds)


def describe_sampling(twin: Twin, device: torch.device, work: Sampling) -> PassFootprint:
    seen, latent_bytes = work.one_window(), sum(map(float_bytes, work.shapes))
    traceable = work.has_built_dtype and work.conds_known and latent_bytes < ABSURD_BYTES
    # The sampler's latents keep their whole length, and so do the conditions that windows are cut from.
    latents = _SAMPLER_LATENTS - 1 + len(work.conds)
    around_bytes = latents * latent_bytes + (0 if seen is work else sum(map(size_bytes, work.conds)))
    sure_bytes = _SURE_LATENTS * latent_bytes

    def measured(way: Way, manner: Hashable = None, around: Around = _as_it_is) -> Trace | None:
        together = way is Way.WHOLE
        key = ("sample", seen.shapes, seen.conds, around_bytes, together, manner)
        beside = tuple(each.prefix for each in work.controls), work.patches
        step = partial(_step, seen, around_bytes, together, around)
        return trace(twin, device, (*key, *beside), step, work.companions) if traceable else None

    if (work.controls or work.patches) and measured(Way.WHOLE) is None:
        alone = replace(work, controls=(), patches=(), control=work.control or bool(work.controls))
        return describe_sampling(twin, device, alone)

    def working(way: Way, found: Trace | None) -> WorkingMemory:
        if found:
            models_bytes = 0 if work.altered else max(0, found.held_bytes - around_bytes)
            return traced(found, way, sure_bytes + models_bytes, latent_bytes, 3 * latent_bytes)
        batch, *sizes = seen.shapes[0]
        batch *= len(work.conds) if way is Way.WHOLE else 1
        formula_bytes = twin.built.module.memory_required([batch, *sizes])
        return replace(by_formula(formula_bytes, way, latent_bytes, 3 * latent_bytes), least_bytes=sure_bytes)

    def with_control(way: WorkingMemory, uncut: WorkingMemory) -> WorkingMemory:
        if not work.control or way.estimate is not Estimate.TRACED:
            return way
        results_bytes = int(uncut.peak.tensor_bytes * _CONTROL_RESULTS)
        return repeated(
            replace(way, peak=way.peak.plus(results_bytes).or_more(uncut.peak)), 1 + _CONTROL_RESULTS
        )

    def with_kept_conditions(way: WorkingMemory) -> WorkingMemory:
        """Each step has a copy of them too."""
        if device.type != "cuda" or not work.runs_only_the_model:
            return way
        return way.holding(2 * min(sum(map(size_bytes, work.conds)), MAX_KEPT_CONDITION_BYTES))

    def ways() -> Iterator[WorkingMemory]:
        uncut_ways = (Way.WHOLE, Way.SPLIT)[: 1 + (len(work.conds) > 1)]
        is_asked_for = work.slicing is Slicing.ALWAYS
        for way in uncut_ways[-1:] if is_asked_for else uncut_ways:
            uncut = working(way, measured(way))
            if not is_asked_for:
                controlled, cache = with_kept_conditions(with_control(uncut, uncut)), work.prefix_cache(twin)
                yield cache.added_to(controlled, device == CPU) if cache else controlled
        if not work.conds_known and is_asked_for:  # the run will know them, and plans again
            yield uncut
        elif work.conds_known and work.slicing is not Slicing.NEVER:
            foreign = work.has_foreign_attention or prefers_sparse_attention(twin.built.module.modules())
            for each in sliced_ways(
                (twin, *work.companions), device, uncut, foreign, partial(measured, Way.SPLIT), working
            ):
                yield replace(with_control(each, uncut), is_asked_for=is_asked_for)

    advice = _NEVER_ADVICE if work.slicing is Slicing.NEVER else ""
    title = f"Sampling {_size_text(work.shapes[0], twin.built.module.latent_format)}"
    windows = work.window.count(work.shapes[0]) if work.window and seen is not work else 1
    return PassFootprint(
        "sample", title, Ways(ways), advice, windows=windows, parallel_obstacle=work.parallel_obstacle
    )


def _as_it_is(patcher: Any, tracer: Tracer) -> AbstractContextManager[Any]:
    return nullcontext()


def _size_text(shape: Sequence[int], latent_format: Any) -> str:
    batch, name = f"{shape[0]} of " if shape[0] > 1 else "", type(latent_format).__name__
    if len(shape) < 4 or "Audio" in name:
        return batch + ("sound" if "Audio" in name or "Music" in name else "a 3D shape")
    in_time, in_space = compat.latent_ratios(latent_format)
    frames = (math.prod(shape[2:-2]) - 1) * in_time + 1
    return batch + picture_text(frames, shape[-2] * in_space, shape[-1] * in_space)


def _step(
    work: Sampling, around_bytes: int, together: bool, around: Around, patcher: Any, tracer: Tracer
) -> Any:
    """What `comfy.samplers` does around the model, less the parts that touch the running job's state."""
    model = patcher.model
    given = [{**filled(cond), "model_conds": {}} for cond in work.conds]
    patches = {"patches": patches_from(work.patches)} if work.patches else {}
    tracer.mode.count_from_here()
    x = torch.zeros(work.shapes[0])
    if len(work.shapes) > 1:
        x = comfy.utils.pack_latents([torch.zeros(shape) for shape in work.shapes])[0]
    held = [torch.empty_like(x)]
    held.append(torch.empty(around_bytes - float_bytes(x.shape), dtype=torch.uint8))
    model.latent_shapes = shapes = [torch.Size(shape) for shape in work.shapes]
    extras = {"latent_image": held[0], "denoise_mask": None, "seed": 0, "latent_shapes": shapes}
    encoded = comfy.samplers.encode_model_conds(model.extra_conds, given, x, CPU, "positive", **extras)
    encoded = [cond["model_conds"] for cond in encoded]

    batches: list[list[dict[str, Any]]] = []
    for cond in encoded:
        ready = {name: each.process_cond(batch_size=x.shape[0], area=None) for name, each in cond.items()}
        fitting = (batch for batch in batches if together and comfy.samplers.cond_equal_size(batch[0], ready))
        if batch := next(fitting, None):
            batch.append(ready)
        else:
            batches.append([ready])

    sigma, control = torch.ones(x.shape[0]), control_chain(work.controls, model, x)
    distinct = {outline([[cond.cond for cond in each.values()] for each in b]): b for b in batches}
    tracer.passes = len(batches) / len(distinct)
    with ExitStack() as stack:
        for companion in {each.prefix: each for each in work.companions}.values():
            stack.enter_context(attention_traced(companion.built.module, tracer))
        findings = stack.enter_context(around(patcher, tracer))
        for batch in distinct.values():
            options = {
                **attention_override(tracer),
                **patches,
                "cond_or_uncond": list(range(len(batch))),
                "sigmas": sigma,
                "sample_sigmas": torch.tensor([1.0, 0.0]),
            }
            stacked, sigmas = torch.cat([x] * len(batch)), torch.cat([sigma] * len(batch))
            inputs = {**comfy.samplers.cond_cat(batch), "transformer_options": options}
            if control:
                inputs["control"] = control.get_control(stacked, sigmas, inputs, len(batch), options)
            model.apply_model(stacked, sigmas, **inputs)
            del inputs
    return findings

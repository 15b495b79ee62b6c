"""Samplers, and the guiders and ControlNets that they are given."""

import math
from dataclasses import replace
from typing import Any

import comfy.sampler_helpers

from ...config import Slicing
from .. import compat
from ..estimate.passes import describe_pass
from ..estimate.patch_sketches import sketches_of
from ..estimate.sampling import Sampling
from ..estimate.traces import deaf_to_cancel
from ..estimate.windows import Window
from ..redirecting import without_loading
from .prompt import Node
from .step_counts import model_calls
from .values import UNKNOWN, AuxiliaryModel, Guider, Model, controls_of, unknown_conditioning
from .weightless_nodes import weightless_inputs
from .workload_builder import WorkloadBuilder

_MAX_CONDS = 64


def guider(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    return [_guider_of(node, inputs)]


def sampler(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    """Reads any node that turns a latent into another with a model. Another pack's may do more."""
    given = inputs["guider"] if "guider" in inputs else _guider_of(node, inputs)
    given = given if isinstance(given, Guider) else Guider(UNKNOWN, ())
    model, latent = given.model, inputs["latent_image"]
    auxiliaries = [auxiliary for conditioning in given.conds for auxiliary in controls_of(conditioning)]
    auxiliaries += model.companions if isinstance(model, Model) else ()
    if not isinstance(model, Model) or not isinstance(latent, dict):
        cause = ("the size of its latent" if isinstance(model, Model) else "its model") + " is not known"
        builder.add_unknown_stage(node, "sample", model, cause, auxiliaries)
        return [UNKNOWN] * len(node.outputs)

    with builder.weightless(node):
        samples = compat.latent_for(model.twin.built.stock, latent)
    conds = (each if isinstance(each, list) else unknown_conditioning() for each in given.conds)
    entries = [entry for each in conds for entry in each]
    entries = entries[:_MAX_CONDS] or unknown_conditioning()
    shapes = [each.shape for each in samples.unbind()] if samples.is_nested else [samples.shape]
    work = Sampling.of(
        shapes,
        comfy.sampler_helpers.convert_cond(entries),
        bool(model.patched_by or model.companions) or given.altered,
    )
    chain = max(map(controls_of, given.conds), key=len, default=())
    twins = {each: each.twin for each in auxiliaries if isinstance(each, Model) and each.footprint.managed}
    work = work.accompanied(list(twins.values()), [twins.get(each) for each in chain], model.patches)  # type: ignore[arg-type]
    work = replace(work, conds_known=all(entry[0] is not None for entry in entries), window=model.window)
    if node.class_type.startswith("Stagehand"):
        work = replace(
            work,
            slicing=next((each for each in Slicing if each.value == inputs.get("slicing")), Slicing.AUTO),
        )
    for patch in model.patched_by:
        builder.warn(
            patch, "untraced_patch", f"The plan does not know what {patch.name} does to memory and time."
        )
    footprint = describe_pass(model.twin, model.footprint.device, work)
    builder.add_stage(node, footprint, model, auxiliaries, steps=model_calls(inputs))
    result = {**{key: value for key, value in latent.items() if "ratio" not in key}, "samples": samples}
    return [result if kind == "LATENT" else UNKNOWN for kind in node.outputs]


def context_windows(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """The node works on a clone of the twin's patcher, and so says itself how many latent frames it means."""
    model = inputs["model"]
    if not isinstance(model, Model) or any(each is UNKNOWN for each in inputs.values()):
        return None
    (patched,) = node.run({**inputs, "model": model.twin.built.stock})
    return [replace(model, window=Window.of(patched.model_options))]


def apply_control(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    models = (each for each in inputs.values() if isinstance(each, Model | AuxiliaryModel))
    added = tuple(each for each in models if each.footprint.role == "controlnet")
    results = []
    for name in ("conditioning",) if "conditioning" in inputs else ("positive", "negative"):
        given = inputs[name] if isinstance(inputs[name], list) else unknown_conditioning()
        control = {"control": (*controls_of(given), *added)} if inputs.get("strength") != 0 else {}
        results.append([[tensor, {**options, **control}] for tensor, options in given])
    return results


def apply_patch(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any] | None:
    """The node attaches the patch's twin to a clone of the model's, as it will the real ones."""
    model, patch = inputs["model"], inputs["model_patch"]
    if not isinstance(model, Model) or not isinstance(patch, Model):
        return None
    given, _ = weightless_inputs(builder, node, {**inputs, "model": None, "model_patch": None})
    given |= {"model": model.twin.built.stock, "model_patch": patch.twin.built.stock}
    with builder.weightless(node), deaf_to_cancel([patch.twin.built.module]):
        (patched,) = node.run(given, without_loading)
    twin = patch.twin if patch.footprint.managed else None
    patches = sketches_of(patched.model_options, lambda each: twin if each is given["model_patch"] else None)
    model = replace(model, companions=(*model.companions, patch), patches=(*model.patches, *patches))
    return [model if patches else replace(model, patched_by=(*model.patched_by, node))]


def _guider_of(node: Node, inputs: dict[str, Any]) -> Guider:
    names = (name for name, spec in node.specs.items() if spec.type == "CONDITIONING")
    conds = {name: inputs[name] for name in names if name in inputs}
    cfg = inputs.get("cfg")
    if isinstance(cfg, int | float) and math.isclose(cfg, 1.0) and len(conds) == 2:
        conds.pop("negative", None)
    is_own = node.is_stock or node.class_type.startswith("Stagehand")
    # With a guidance that is not known, the negative prompt may not run.
    return Guider(inputs.get("model", UNKNOWN), tuple(conds.values()), altered=not is_own or cfg is UNKNOWN)

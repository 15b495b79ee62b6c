"""A run's conditions cross the bus once, and the picture stays stock's."""

import comfy.conds as stock_conds
import comfy.samplers as stock_samplers
import pytest
from comfy.ldm.wan.model import WanModel

from harness import call
from jobs import RAM, STOCK, Job
from plans import plan, report, stage
from testbed.memory import MIB


def prompted(settings, steps=3, tokens=512, change_first=None):
    """Each condition takes 16 KiB a token."""
    job = Job("wan", settings)
    first, second = (job.graph.add("TestbedConditioning", seed=n, tokens=tokens, width=4096) for n in (1, 2))
    if change_first:
        first = call(job.graph, first[0], change_first)
    return job.latent(steps=steps, conditioning=[first[0], second[0]])


def uploaded_mb_a_step(comfy, machine, tokens):
    totals = []
    for steps in (1, 2, 3):  # the first loads the model
        machine.pageable_upload_bytes = 0
        comfy.run(*prompted(RAM, steps, tokens))
        totals.append(machine.pageable_upload_bytes)
    return round((totals[2] - totals[1]) / MIB)


def test_later_steps_upload_no_conditions_unless_those_are_large(comfy, machine):
    assert [uploaded_mb_a_step(comfy, machine, tokens) for tokens in (1024, 1056)] == [0, 33]


def test_the_plan_has_room_for_them(comfy, machine, card):
    expected = comfy.reference(*prompted(STOCK))
    parts = stage(plan(*prompted(RAM)), "sample")["parts_mb"][card.uuid]
    assert comfy.digest(*prompted(RAM)) == expected
    planned_mb = sum(parts["weights"].values()) + parts["working"]
    assert planned_mb - 8 < stage(report(comfy), "sample")["measured_mb"][card.uuid] <= planned_mb + 1


def test_a_condition_that_a_node_edits_between_steps_is_followed(comfy, machine, monkeypatch):
    def editing(model, x, timestep, uncond, cond, *args, **kwargs):
        result = predict(model, x, timestep, uncond, cond, *args, **kwargs)
        cond[0]["model_conds"]["c_crossattn"].cond.mul_(0.5)
        return result

    def digest(settings):
        return comfy.digest(
            *prompted(settings, tokens=8, change_first=lambda c: [[c[0][0].clone(), c[0][1]]])
        )

    unedited, predict = digest(STOCK), stock_samplers.sampling_function
    monkeypatch.setattr(stock_samplers, "sampling_function", editing)
    assert digest(RAM) == digest(STOCK) != unedited


def test_a_models_edit_of_its_context_does_not_reach_the_next_step(comfy, machine, monkeypatch):
    """After 0.33 a lone condition reaches the model with no copy."""

    def editing(model, x, timestep, context, *args, **kwargs):
        return forward(model, x, timestep, context.mul_(0.5), *args, **kwargs)

    forward = WanModel.forward
    monkeypatch.setattr(WanModel, "forward", editing)
    monkeypatch.setattr(stock_conds.CONDRegular, "can_concat", lambda own, other: False)
    monkeypatch.setattr(stock_conds.CONDRegular, "concat", lambda own, others: own.cond)
    monkeypatch.setattr("comfy.cli_args.args.fp32_unet", True)
    assert comfy.digest(*prompted(RAM, tokens=8)) == comfy.digest(*prompted(STOCK, tokens=8))


@pytest.mark.parametrize("settings", [STOCK, RAM], ids=["stock", "staged"])
def test_conditions_from_two_devices_are_not_batched(comfy, machine, card, monkeypatch, settings):
    def counting(model, x, *args, **kwargs):
        batches.extend([len(x)] * x.is_cuda)
        return forward(model, x, *args, **kwargs)

    batches, forward = [], WanModel.forward
    monkeypatch.setattr(WanModel, "forward", counting)
    comfy.run(*prompted(settings, 1, 8, lambda c: [[c[0][0].to(card.device), c[0][1]]]))
    assert batches == [1, 1]

"""Only what is certain is refused, and any refusal for memory can be overridden."""

import pytest

from harness import Failed, Refused, call
from jobs import DISK, RAM, STOCK, Job, add_loader
from plans import codes, described, plan
from testbed import models

TOO_LITTLE = {"ram_gb": 0.1}


def too_large(job):
    """A second sampler, whose model must be in RAM that its limit does not allow."""
    sound, job.model = job.model, add_loader(job.graph, [models.WAN_MEDIUM], RAM, TOO_LITTLE)[0]
    sampler, job.model = job.sample(), sound
    return sampler


def missing_lora(job):
    sound = job.model
    sampler = job.patched("LoraLoaderModelOnly", lora_name="gone.safetensors", strength_model=1).sample()
    job.model = sound
    return sampler


def missing_model(job):
    job.model = add_loader(job.graph, ["gone.safetensors"])[0]
    return job.sample()


def unconnected(job):
    return job.graph.add("VAEDecode", samples=too_large(job))


def not_in_a_list(job):
    return job.graph.add("LatentUpscaleBy", samples=too_large(job), upscale_method="no such", scale_by=1.0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "branch",
    [missing_lora, missing_model, unconnected, pytest.param(not_in_a_list, marks=pytest.mark.falls_back)],
)
def test_a_branch_that_comfyui_drops_does_not_stop_the_sound_one(comfy, branch):
    job = Job("wan", DISK)
    sound = job.sample()
    job.graph.add("TestbedDigest", value=branch(job))
    if branch is not not_in_a_list:  # which only ComfyUI's own validation finds
        found = plan(job.graph, sound)
        assert found["valid"] and len(found["stages"]) == 1
        assert "ComfyUI leaves out the outputs that need it" in found["warnings"][0]["message"]
    with pytest.raises(Refused):  # ComfyUI still reports the fault
        comfy.run(job.graph, sound)
    expected = comfy.run(*Job("wan", STOCK).latent())
    assert comfy.run(job.graph, sound, partly=True)["samples"].equal(expected["samples"])


@pytest.mark.cpu_only
def test_a_plan_whose_only_sound_output_uses_no_model_is_blocked(comfy):
    job = Job("wan", DISK)
    job.graph.add("TestbedDigest", value=job.empty_latent())
    found = plan(job.graph, missing_model(job))
    assert (found["verdict"], codes(found["blockers"])) == ("blocked", ["missing_file"])


@pytest.mark.cpu_only
def test_a_sound_branch_that_cannot_fit_still_refuses_the_whole_run(comfy):
    job = Job("wan", DISK)
    sound = job.sample()
    job.graph.add("TestbedDigest", value=too_large(job))
    with pytest.raises(Refused, match="needs at least"):
        comfy.run(job.graph, sound, partly=True)


@pytest.mark.cpu_only
@pytest.mark.parametrize("known", [True, False], ids=["at the queue", "at the stage"])
def test_force_overrides_a_refusal_for_memory_for_that_run_alone(comfy, known):
    job = Job("wan", RAM, models.WAN_MEDIUM, TOO_LITTLE)
    if not known:
        limit = next(each["inputs"] for each in job.graph.prompt.values() if "ram_gb" in each["inputs"])
        limit["ram_gb"] = list(call(job.graph, job.empty_latent(), lambda _: TOO_LITTLE["ram_gb"])[0])
    latent = job.sample()
    with pytest.raises(Refused if known else Failed, match="Run anyway"):
        comfy.run(job.graph, latent)
    forced = comfy.run(job.graph, latent, force=True)
    with pytest.raises(Refused if known else Failed, match="Run anyway"):
        comfy.run(*job.latent(seed=2))
    assert forced["samples"].equal(comfy.run(*Job("wan", DISK, models.WAN_MEDIUM).latent())["samples"])


@pytest.mark.cpu_only
def test_force_overrides_nothing_else(comfy):
    with pytest.raises(Refused, match="GPU-0123") as refusal:
        comfy.run(*Job("wan", {**DISK, "computation_device": "GPU-0123abcd"}).latent(), force=True)
    assert "Run anyway" not in refusal.value.message


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("host", "card"), [({}, {"free_mb": 100}), ({"available_mb": 100}, {})], ids=["card", "RAM"]
)
def test_what_other_programs_hold_is_a_warning_and_no_refusal(comfy, host, card):
    settings = RAM if host else {**RAM, "onload_device": "cuda"}
    found = plan(
        *Job("wan", settings, models.WAN_MEDIUM).latent(), machine=described("one-24gb", host, **card)
    )
    assert (found["valid"], found["verdict"]) == (True, "unlikely") and "busy" in codes(found["warnings"])


def test_what_another_program_holds_is_checked_again_at_the_stage(comfy, card):
    job = Job("wan", {**RAM, "onload_device": "cuda"}, models.WAN_MEDIUM)
    taken = card.capacity - (100 << 20)
    card.used, card.used_outside_torch = card.used + taken, card.used_outside_torch + taken
    try:
        with pytest.raises(Failed, match="needs at least"):
            comfy.run(*job.latent())
    finally:
        card.used, card.used_outside_torch = card.used - taken, card.used_outside_torch - taken


def test_what_a_stock_model_left_on_the_card_is_given_back_as_the_plan_counts(comfy, card):
    card.capacity = 200 << 20
    job = Job("sd15", STOCK)
    comfy.run(job.graph, job.conditioning()[0])
    job = Job("wan", None)
    latent = job.graph.add("EmptyHunyuanLatentVideo", width=256, height=256, length=1, batch_size=4)
    comfy.run(*job.latent(latent=latent, steps=1))
    comfy.run(job.graph, job.graph.add("StagehandRelease", value=latent, scope="all"))
    assert card.used < 1 << 20

"""A plan says whether it fits, how long it takes and what to change."""

import copy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from comfyui_stagehand.placement.planning.verdict import Verdict
from harness import call
from jobs import DISK, RESIDENT, STOCK, Job
from plans import advised_plan, codes, described, plan, stage
from testbed import full_size, models

pytestmark = pytest.mark.cpu_only

BY = "\N{MULTIPLICATION SIGN}"
PROPERTY = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


def card(size_mb, ram_mb=32768, **others):
    host = {"total_mb": ram_mb, "available_mb": ram_mb * 0.9}
    return described("one-24gb", host, **{"total_mb": size_mb, "free_mb": size_mb, **others})


def video(width=256, length=5, batch=1, slicing="never", settings=None, **job):
    """The small Wan, to its latent."""
    job = Job("wan", settings, **job)
    latent = job.graph.add(
        "EmptyHunyuanLatentVideo", width=width, height=width, length=length, batch_size=batch
    )
    sampler = job.sample(latent=latent)
    job.graph.prompt[sampler.id]["inputs"]["slicing"] = slicing
    job.graph.add("TestbedDigest", value=sampler)
    return job.graph


def applied(graph, advice):
    graph = copy.deepcopy(graph)
    for change in advice["changes"]:
        graph.prompt[change["node_id"]]["inputs"][change["input"]] = change["value"]
    return graph


def inputs_of(graph, class_type):
    return next(node["inputs"] for node in graph.prompt.values() if node["class_type"] == class_type)


def rank(found):
    return Verdict(found["verdict"]).rank


SIZES = st.tuples(st.sampled_from([256, 1024, 4096]), st.sampled_from([1, 33]), st.sampled_from([1, 8]))
MACHINES = st.builds(card, st.integers(200, 8000), st.integers(1500, 16000))


@settings(PROPERTY, max_examples=60)
@given(first=SIZES, second=SIZES, machine=MACHINES, slicing=st.sampled_from(["never", "auto"]))
def test_a_larger_size_batch_or_length_never_gets_a_milder_verdict(comfy, first, second, machine, slicing):
    smaller, larger = (video(*map(pick, first, second), slicing) for pick in (min, max))
    assert rank(plan(smaller, machine=machine)) <= rank(plan(larger, machine=machine))


@settings(PROPERTY, max_examples=8)
@given(width=st.sampled_from([2048, 4096]), length=st.sampled_from([17, 33]), machine=MACHINES)
def test_the_first_advice_makes_a_plan_fit(comfy, width, length, machine):
    graph = video(width, length)
    found = advised_plan(graph, machine)
    if found["verdict"] != "fits":
        assert plan(applied(graph, found["advice"][0]), machine=machine)["verdict"] in ("fits", "tight")


def test_every_verdict_comes_in_turn_as_the_card_shrinks(comfy):
    graph = video(2048, 17)
    found = [plan(graph, machine=card(size_mb)) for size_mb in range(3000, 100, -100)]
    assert list(dict.fromkeys(each["verdict"] for each in found)) == ["fits", "tight", "unlikely", "blocked"]
    assert all(
        each["valid"] == (each["status"] == "ready") == (each["verdict"] != "blocked") for each in found
    )
    assert all(each["verdict"] == stage(each, "sample")["verdict"] for each in found)


def test_flux_is_no_milder_at_sizes_far_past_the_card(comfy, full_flux):
    def verdict(side, batch):
        graph = full_size.graph(full_flux, side, side, holding=None)
        inputs_of(graph, "EmptyLatentImage")["batch_size"] = batch
        inputs_of(graph, "StagehandSampler")["slicing"] = "never"
        return stage(plan(graph, machine=card(8192)), "sample")["verdict"]

    sizes = [(1024, 1), (6144, 1), (16384, 1), (2048, 64), (1024, 256)]
    assert [verdict(*each) for each in sizes] == ["fits", *["blocked"] * 4]


def test_an_unknown_stage_is_never_said_to_fit(comfy):
    job = Job("wan", DISK)
    found = plan(*job.picture(latent=call(job.graph, job.empty_latent(), dict)), machine=card(24000))
    assert (found["verdict"], found["status"], found["seconds"]) == ("unknown", "ready", None)


def test_stock_models_that_overfill_ram_are_unlikely_to_fit(comfy):
    found = plan(*Job("flux", STOCK).picture(), machine=card(24000, ram_mb=1500))
    assert found["verdict"] == "unlikely" and "tight" in codes(found["warnings"])


def test_advice_keeps_the_picture_first_and_gives_the_largest_that_fits(comfy):
    graph, machine = video(1024, 17, batch=12), card(2400)
    advice = advised_plan(graph, machine)["advice"]
    assert [each["changes"][0]["input"] for each in advice] == ["slicing", "batch_size", "length", "width"]
    for each, step in zip(advice[1:], (1, 4, 16), strict=True):
        assert plan(applied(graph, each), machine=machine)["verdict"] == "fits"
        larger = {"changes": [{**change, "value": change["value"] + step} for change in each["changes"]]}
        assert plan(applied(graph, larger), machine=machine)["verdict"] != "fits"
    side = advice[3]["changes"][0]["value"]
    assert advice[3]["message"].startswith(
        f"Lower the size from 1024{BY}1024 to {side}{BY}{side}, the largest"
    )


def test_advice_changes_the_primitive_that_gives_a_size(comfy):
    graph = video(1024, 17, batch=12)
    primitive = graph.add("PrimitiveInt", value=12)
    inputs_of(graph, "EmptyHunyuanLatentVideo")["batch_size"] = [primitive.id, 0]
    (change,) = advised_plan(graph, card(2400))["advice"][1]["changes"]
    assert (change["node_id"], change["input"]) == (primitive.id, "value")


def test_advice_frees_named_tiers_and_raises_a_limit(comfy):
    graph = video(64, settings=RESIDENT, file=models.WAN_MEDIUM, limit={"vram_gb": 0.25})
    found = advised_plan(graph, card(8192))
    assert found["verdict"] == "blocked"
    first = [each["changes"][0] for each in found["advice"]]
    assert [(each["input"], each["value"]) for each in first][:2] == [
        ("offload_device", "auto"),
        ("vram_gb", 0.5),
    ]
    assert all(
        plan(applied(graph, each), machine=card(8192))["verdict"] == "fits" for each in found["advice"]
    )


def test_fp8_comes_last_and_says_what_it_costs(comfy):
    found = advised_plan(video(16, 1, settings=RESIDENT, file=models.WAN_MEDIUM), card(1300))
    first, last = (each["message"] for each in found["advice"])
    assert "to auto" in first and "fp8" in last and "changes the picture" in last


def test_remedies_are_joined_where_none_is_enough(comfy):
    graph = video(128, 1, batch=3, settings=RESIDENT, file=models.WAN_MEDIUM, limit={"vram_gb": 0.05})
    (advice,) = advised_plan(graph, card(1200))["advice"]
    assert {each["input"] for each in advice["changes"]} >= {"onload_device", "vram_gb"}
    assert plan(applied(graph, advice), machine=card(1200))["verdict"] == "fits"


def test_a_plan_that_waits_for_the_disk_is_told_what_is_faster(comfy, full_flux):
    graph, machine = full_size.graph(full_flux, 1024, 1024), card(12288, 65536, name="RTX 4070")
    slow = advised_plan(graph, machine)
    assert (slow["verdict"], slow["bound"], slow["rates"]) == ("fits", "disk", "published")
    (fast,) = (plan(applied(graph, each), machine=machine) for each in slow["advice"])
    assert fast["bound"] == "compute" and fast["seconds"] < slow["seconds"] / 2
    assert f"saves about {(slow['seconds'] - fast['seconds']) / 60:.0f} min" in slow["advice"][0]["message"]
    assert advised_plan(applied(graph, slow["advice"][0]), machine)["advice"] == []


@pytest.mark.parametrize(
    ("changes", "factor"),
    [({"steps": 40}, 2), ({"cfg": 1.0}, 0.5), ({"sampler_name": "heun"}, 39 / 20)],
    ids=str,
)
def test_time_follows_the_steps_and_conditions(comfy, changes, factor):
    def seconds(**inputs):
        graph = video(2048, 17)
        inputs_of(graph, "StagehandSampler").update({"steps": 20, **inputs})
        return plan(graph, machine=card(24000, name="RTX 3060"))["seconds"]

    assert seconds(**changes) == pytest.approx(factor * seconds(), rel=0.02)


def test_a_custom_sampler_has_the_steps_of_its_sigmas(comfy):
    job = Job("wan", None)
    add, (positive, negative) = job.graph.add, job.conditioning()
    sigmas = add("BasicScheduler", model=job.model, scheduler="simple", steps=30, denoise=1.0)
    sampled = add(
        "StagehandSamplerCustomAdvanced", noise=add("DisableNoise"),
        sampler=add("KSamplerSelect", sampler_name="euler"),
        guider=add("CFGGuider", model=job.model, positive=positive, negative=negative, cfg=3.0),
        sigmas=add("SplitSigmas", sigmas=sigmas, step=28)[1],
        latent_image=add("EmptyHunyuanLatentVideo", width=2048, height=2048, length=17, batch_size=1),
    )  # fmt: skip
    machine = card(24000, name="RTX 3060")
    assert (
        plan(job.graph, sampled, machine=machine)["seconds"]
        == plan(video(2048, 17), machine=machine)["seconds"]
        > 0
    )


def test_messages_have_pixels_frames_titles_and_sizes_that_make_sense(comfy):
    graph = video(64, 9)
    found = plan(graph, machine=card(200))
    (warning,) = found["warnings"]
    left = 200 - stage(found, "sample")["peak_mb"][card(200)["gpus"][0]["uuid"]]
    assert warning["message"].startswith(f"Sampling 64{BY}64{BY}9 leaves {left:.0f} MiB free on")
    assert "Close" not in warning["message"]
    assert "where nothing can be had" in plan(graph, machine=card(8192, free_mb=0))["warnings"][0]["message"]

    next(each for each in graph.prompt.values() if "steps" in each["inputs"])["_meta"] = {
        "title": "Base pass"
    }
    inputs_of(graph, "StagehandSampler")["steps"] = -1
    assert plan(graph)["blockers"][0]["message"].startswith("Base pass: steps is -1")


def test_an_automatic_model_is_shown_to_rest_where_the_run_leaves_it(comfy, full_flux):
    found = plan(full_size.graph(full_flux, 1024, 1024, holding=None), machine=card(12288, 65536))
    resting = {each["title"]: each["stages"]["offload"]["device"] for each in found["components"]}
    assert resting["full_t5xxl.safetensors"] == "cpu" and resting["full_flux_vae.safetensors"].startswith(
        "GPU-"
    )

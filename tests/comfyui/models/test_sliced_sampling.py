"""Samplers in slices, through the queue."""

import collections

import pytest
import torch

from comfyui_stagehand.placement.comfyui.estimate import sampling
from comfyui_stagehand.placement.runtime.slot import Slot
from comfyui_stagehand.placement.slices.evaluator import Slices
from comfyui_stagehand.placement.units import GIB, MIB
from harness import Failed
from jobs import DISK, PLACEMENTS, RAM, RESIDENT, STOCK, Job, bytes_read, held_bytes
from plans import codes, plan, report, stage
from testbed import architectures, gguf_files, models
from testbed.transformer_families import decibels

LATENT = "1 16 3 10 14"  # 105 tokens
LONG, HALF = "wan_long.safetensors", "wan_14b_at_half_width.safetensors"
SLICED, SPILLED, BY_HEADS = Slices(32), Slices(32, True), Slices(32, True, 8)


@pytest.fixture
def only(monkeypatch):
    """Leaves one of the sliced ways, which for a model this small no limit could single out."""
    ways = sampling.sliced_ways

    def keep(slices):
        monkeypatch.setattr(
            sampling, "sliced_ways", lambda *args: (w for w in ways(*args) if w.piece == slices)
        )

    return keep


def sampled(job, slicing, shape=LATENT, **options):
    latent = job.graph.add("TestbedLatent", shape=shape)
    sampler = job.sample(latent=latent, **options)
    if slicing:
        job.graph.prompt[sampler.id]["inputs"]["slicing"] = slicing
    return job.graph, sampler


def samples(comfy, job, slicing, shape=LATENT, **options):
    return comfy.run(*sampled(job, slicing, shape, **options))["samples"]


def assert_close(cards, found, expected):
    assert decibels(found, expected) >= (35 if cards else 90)  # the cards compute in 16 bits


def way(comfy):
    return stage(report(comfy), "sample")["way"]


@pytest.mark.parametrize("file", [models.WAN, models.WAN_FP8, models.WAN_FP8_SCALED, "wan.gguf"])
def test_each_format_with_a_lora_gives_the_whole_result_wherever_it_waits(comfy, cards, file):
    if file.endswith("gguf"):
        gguf_files.write_gguf(
            comfy.scratch("diffusion_models", file), "wan", architectures.wan(128, 256, 2), "Q8_0"
        )
    whole = samples(comfy, Job("wan", RESIDENT, file).with_lora(), "never")
    found = [samples(comfy, Job("wan", each, file).with_lora(), "always") for each in PLACEMENTS.values()]
    assert way(comfy) == "sliced" and stage(report(comfy), "sample")["unsliced"] is None
    assert all(torch.equal(each, found[0]) for each in found)
    assert_close(cards, found[0], whole)
    assert (
        decibels(samples(comfy, Job("wan", RESIDENT, file), "always"), whole) < decibels(found[0], whole) - 6
    )


def test_auto_leaves_a_pass_that_fits_as_stock_has_it(comfy):
    assert comfy.digest(*sampled(Job("wan", RAM), "auto")) == comfy.reference(
        *sampled(Job("wan", STOCK), None)
    )


def test_a_streamed_layer_is_read_and_merged_once_for_all_slices(comfy, only, monkeypatch):
    only(SLICED)
    prepared, value = collections.Counter(), Slot.value
    monkeypatch.setattr(Slot, "value", lambda slot, *args: prepared.update([slot]) or value(slot, *args))
    counts = []
    for slicing in ("never", "always"):
        prepared.clear()
        graph, sampler = sampled(Job("wan", DISK).with_lora(), slicing, steps=1)
        graph.prompt[sampler.id]["inputs"]["cfg"] = 1.0
        before = bytes_read()
        comfy.run(graph, sampler)
        counts.append((bytes_read() - before, max(count for slot, count in prepared.items() if slot.patch)))
    assert counts[1][1] == 1 and counts[1][0] <= counts[0][0]


def long_job(comfy, settings=RESIDENT, **options):
    """So thin that its tokens outweigh its weights."""
    if not (path := comfy.scratch("diffusion_models", LONG)).exists():
        models.write_wan(path, 512, 1408, 2)
    return Job("wan", settings, LONG, **options)


def working_bytes(comfy, card, slicing):
    """By the card's own count, for one prompt."""
    graph, sampler = sampled(
        Job("wan", RESIDENT, HALF).each_step(card.reset_peak), slicing, "1 16 3 32 48", steps=1
    )
    graph.prompt[sampler.id]["inputs"]["cfg"] = 1.0
    result = comfy.run(graph, sampler)["samples"]
    return card.peak - held_bytes()["cuda:0"], result


def test_the_card_counts_at_most_40_percent_sliced_and_25_spilled(comfy, machine, card, only):
    models.write_wan(comfy.scratch("diffusion_models", HALF), 2560, 6912, 2, dtype=torch.float16)
    whole_bytes, whole = working_bytes(comfy, card, "never")
    for slices, name, most in ((SLICED, "sliced", 0.4), (BY_HEADS, "spilled", 0.25)):
        only(slices)
        found_bytes, found = working_bytes(comfy, card, "always")
        assert way(comfy) == name and found_bytes <= most * whole_bytes
        assert_close(machine, found, whole)


@pytest.mark.parametrize(("slices", "can_lock"), [(SPILLED, False), (Slices(32, True, 2), True)], ids=str)
def test_a_spilled_batch_waits_in_locked_pages_that_go_afterwards(comfy, machine, only, slices, can_lock):
    whole = samples(comfy, long_job(comfy), "never", "2 16 3 10 14", steps=1)
    only(slices)
    machine.refuse_pinning, locked = not can_lock, []
    job = long_job(comfy).each_step(lambda: locked.append(machine.pinned_bytes))
    assert_close(machine, samples(comfy, job, "always", "2 16 3 10 14", steps=1), whole)
    assert (locked[1] > locked[0]) == can_lock and machine.pinned_bytes == locked[0]


def test_every_budget_holds_and_slices_never_shrink_as_it_grows(comfy, machine, card):
    def limited(size_mb):
        graph, sampler = sampled(
            long_job(comfy, limit={"vram_gb": size_mb * MIB / GIB}), "auto", "1 16 4 64 64", steps=1
        )
        graph.prompt[sampler.id]["inputs"]["cfg"] = 1.0
        return graph, sampler

    (most_mb,) = (
        size for at, size in stage(plan(*limited(4096)), "sample")["peak_mb"].items() if at != "cpu"
    )
    by_way = {}
    for size_mb in range(int(most_mb) + 2, int(most_mb) - 60, -1):
        found = plan(*limited(size_mb))
        if "tight" not in codes(found["warnings"]) and found["valid"]:
            by_way[size_mb] = stage(found, "sample")["way"], stage(found, "sample")["slice_tokens"] or 4096
    tokens = [count for _, count in by_way.values()]
    assert tokens == sorted(tokens, reverse=True)
    assert list(dict.fromkeys(name for name, _ in by_way.values())) == ["whole", "sliced", "spilled"]
    tightest = {chosen: size_mb for size_mb, chosen in by_way.items()}
    for (name, _), size_mb in list(tightest.items())[::-2]:
        comfy.run(*limited(size_mb))
        ran = stage(report(comfy), "sample")
        assert ran["way"] == name and ran["overrun_mb"] == {} and ran["out_of_memory"] == 0


def run_out(times):
    left = [times]

    def fail():
        if left[0]:
            left[0] -= 1
            raise torch.cuda.OutOfMemoryError("out of memory")

    return fail


@pytest.mark.parametrize(("times", "name"), [(1, "split"), (2, "sliced"), (3, "spilled")])
def test_running_out_of_memory_repeats_the_step_one_rung_down(comfy, machine, caplog, times, name):
    whole = samples(comfy, long_job(comfy, RAM), "never", "1 16 2 32 32", steps=1)
    job = long_job(comfy, RAM, staged_nodes=False).each_step(run_out(times))
    found = samples(comfy, job, None, "1 16 2 32 32", steps=1)
    assert_close(machine, found, whole)
    assert way(comfy) == name and stage(report(comfy), "sample")["out_of_memory"] == times
    assert f"ran out of memory, so the step is repeated {name}" in caplog.text


def test_memory_that_runs_out_within_a_slice_loses_nothing(comfy, machine, card, monkeypatch):
    whole, calls = samples(comfy, Job("wan", DISK), "never", "1 16 3 32 32"), iter(range(1 << 30))
    gelu, fail = torch.nn.functional.gelu, run_out(1)

    def failing(x, **options):
        if x.is_cuda and next(calls) == 3:
            fail()
        return gelu(x, **options)

    monkeypatch.setattr(torch.nn.functional, "gelu", failing)
    assert_close(machine, samples(comfy, Job("wan", DISK), "always", "1 16 3 32 32"), whole)


def test_never_stops_at_split(comfy):
    with pytest.raises(Failed, match="out of memory"):
        samples(comfy, Job("wan", RAM).each_step(run_out(2)), "never")
    assert way(comfy) == "split"


def test_a_block_patch_of_another_node_is_followed(comfy, cards):
    kept = []

    def cached(args, extra):
        before = args["img"].clone()
        out = extra["original_block"](args)
        out["img"][:, 10:50] *= 1.5
        kept.append(out["img"] - before)
        return {"img": out["img"] + (0.1 * kept[-2][-1:] if len(kept) > 2 else 0)}

    def run(slicing):
        kept.clear()
        job = Job("wan", RAM).changed(lambda m: m.set_model_patch_replace(cached, "dit", "double_block", 0))
        graph, sampler = sampled(job, slicing, steps=4)
        graph.prompt[sampler.id]["inputs"]["cfg"] = 1.0
        return comfy.run(graph, sampler)["samples"]

    assert_close(cards, run("always"), run("never"))
    kept.clear()


def test_attention_that_goes_by_position_gets_all_queries(comfy, cards):
    def banded(back_end, q, k, v, *args, **kwargs):
        near = (torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])).abs() < 20
        mask = torch.where(near, 0.0, -30.0)[None].to(q)
        return back_end(q, k, v, *args, **kwargs | {"mask": mask})

    def job():
        def change(model):
            model.model_options["transformer_options"]["optimized_attention_override"] = banded

        return Job("wan", RAM).changed(change)

    whole = samples(comfy, job(), "never")
    assert_close(cards, samples(comfy, job(), "always"), whole)
    assert "another node's attention" in stage(report(comfy), "sample")["unsliced"]


@pytest.mark.falls_back
def test_a_patch_with_a_kernel_of_its_own_runs_whole_and_says_so(comfy, caplog):
    def raw(args, extra):
        args["img"].data_ptr()
        return extra["original_block"](args)

    def job():
        return Job("wan", DISK).changed(lambda m: m.set_model_patch_replace(raw, "dit", "double_block", 1))

    whole = samples(comfy, job(), "never", steps=1)
    assert decibels(samples(comfy, job(), "always", steps=1), whole) > 35
    assert stage(report(comfy), "sample")["unsliced"] == "a kernel of its own reads a tensor's memory"
    assert caplog.text.count("cannot be sliced throughout") == 1


def test_context_windows_are_sliced_each(comfy, cards):
    def job():
        windows = {"context_length": 3, "context_overlap": 1, "context_schedule": "standard_static", "dim": 2}
        more = {"context_stride": 1, "closed_loop": False, "fuse_method": "pyramid"}
        import nodes

        required = nodes.NODE_CLASS_MAPPINGS["ContextWindowsManual"].INPUT_TYPES()["required"]
        defaults = {name: spec[1]["default"] for name, spec in required.items() if "default" in spec[1]}
        return Job("wan", RAM).patched("ContextWindowsManual", **defaults | windows | more)

    whole = samples(comfy, job(), "never", "1 16 6 10 14")
    assert_close(cards, samples(comfy, job(), "always", "1 16 6 10 14"), whole)
    assert way(comfy) == "sliced" and stage(report(comfy), "sample")["unsliced"] is None


@pytest.mark.cpu_only
def test_a_controlnets_results_are_added_to_the_slices(comfy):
    def run(slicing, strength):
        def with_control(apply_model, inputs):
            residual = strength * torch.randn(1, 15, 3072, generator=torch.Generator().manual_seed(0))
            return apply_model(
                inputs["input"], inputs["timestep"], **inputs["c"] | {"control": {"input": [residual]}}
            )

        job = Job("flux", RAM).changed(lambda model: model.set_model_unet_function_wrapper(with_control))
        return samples(comfy, job, slicing, "1 16 6 10")

    whole = run("never", 1)
    assert decibels(run("always", 1), whole) >= 90 > decibels(run("always", 0), whole)


@pytest.mark.cpu_only
def test_a_unet_with_a_controlnet_is_right_and_the_plan_says_what_runs_whole(comfy):
    def graph(slicing):
        job = Job("sd15", RAM)
        return sampled(job, slicing, "1 4 8 8", conditioning=job.controlled())

    (said,) = (each["message"] for each in plan(*graph("always"))["warnings"] if each["code"] == "unsliced")
    assert "after input_blocks." in said and said.endswith("needs all tokens at once.")
    assert decibels(*(comfy.run(*graph(slicing))["samples"] for slicing in ("always", "never"))) >= 90


def test_a_stock_loaders_model_is_not_sliced_and_the_plan_says_so(comfy):
    graph, sampler = sampled(Job("wan", STOCK, staged_nodes=True), "always")
    found = plan(graph, sampler)
    (said,) = (each["message"] for each in found["warnings"] if each["code"] == "unsliced")
    assert "not from a Stagehand Loader" in said and stage(found, "sample")["slice_tokens"] is None
    assert comfy.digest(graph, sampler) == comfy.reference(*sampled(Job("wan", STOCK), None))

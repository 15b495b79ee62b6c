"""What the plan says of a machine, and that the run keeps to it."""

import gc

import pytest

from cgroup_trees import V2, enter_container, v2
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.units import GIB, MIB
from comfyui_stagehand.placement.weights.file import WeightFile
from harness import Failed, Refused, call
from jobs import DISK, RAM, RESIDENT, STOCK, Job, add_loader, bytes_read, held_bytes, staged_models, vram
from plans import codes, described, plan, report, stage
from testbed import full_size, models, workflows

APPLE = {"device": "mps", "name": "Apple GPU", "unified_memory": True, "compute_capability": None}


def medium(settings, limit=None, **arguments):
    return Job("wan", settings, models.WAN_MEDIUM, limit, **arguments)


@pytest.mark.cpu_only
def test_full_flux_in_a_container_is_blocked_in_ram_and_valid_from_disk(full_flux, monkeypatch):
    files, make = [], WeightFile.__init__
    monkeypatch.setattr(WeightFile, "__init__", lambda file, *args: files.append(file) or make(file, *args))
    machine = described("container-8gb")
    in_ram, on_disk, automatic = (
        plan(full_size.graph(full_flux, 1024, 1024, holding=holding), machine=machine)
        for holding in ("cpu", "disk", None)
    )
    assert (in_ram["status"], set(codes(in_ram["blockers"]))) == ("blocked", {"host_ram"})
    assert (
        "full_flux.safetensors needs at least 22.1 GiB in RAM, where 8.0 GiB"
        in in_ram["blockers"][-1]["message"]
    )
    assert on_disk["valid"] and stage(on_disk, "sample")["streamed_mb"] > 22 * 1024
    assert automatic["valid"] and 0 < stage(automatic, "sample")["streamed_mb"] < 3 * 1024
    for each in automatic["stages"]:
        assert each["peak_mb"]["cpu"] <= 7000 and each["peak_mb"][machine["gpus"][0]["uuid"]] <= 22500 - 1024
    assert len(files) == 4 and sum(file.bytes_read for file in files) < MIB


@pytest.mark.cpu_only
def test_automatic_placement_gives_its_reason_and_says_who_gives_way(full_flux):
    graph = full_size.graph(full_flux, 1024, 1024, holding=None)
    roomy = plan(graph, machine=described("one-24gb", total_mb=81920, free_mb=81000))
    assert all("all that the stage needs of it fits on" in each["reason"] for each in roomy["components"])
    assert not any(each["evicts"] or each["streamed_mb"] for each in roomy["stages"])
    laptop = plan(graph, machine=described("laptop-12gb-shared"))
    assert "because no more fits on" in laptop["components"][0]["reason"]
    assert stage(laptop, "sample")["evicts"][0]["component"].endswith(":text_encoder:1")
    assert "foreign_process" in codes(laptop["warnings"])


@pytest.mark.cpu_only
def test_a_hidden_card_needs_a_restart(comfy):
    machine = described("24gb-and-12gb")
    machine["gpus"][1]["device"] = None
    found = plan(
        *Job("wan", {**DISK, "computation_device": machine["gpus"][1]["uuid"]}).latent(), machine=machine
    )
    assert found["status"] == "restart-required" and "--cuda-device all" in found["blockers"][0]["message"]


@pytest.mark.cpu_only
def test_unified_memory_is_planned_as_one_pool_with_one_copy(comfy):
    machine = described("one-24gb", **APPLE)
    sampling = stage(plan(*medium(vram("cpu cpu cuda cuda")).latent(), machine=machine), "sample")
    ((pool, parts),) = sampling["parts_mb"].items()
    assert pool == machine["gpus"][0]["uuid"] and sum(parts["weights"].values()) == pytest.approx(281, abs=1)


def test_unified_memory_holds_one_copy(comfy, machine, monkeypatch):
    machine.cards[0].capacity, machine.cards[0].integrated = 4 * GIB, True
    monkeypatch.setitem(vars(SESSION.ledger.backend), "ram", machine.cards[0].device)
    seen = []
    comfy.run(*medium(vram("cpu cpu cuda cuda")).each_step(lambda: seen.append(held_bytes())).latent())
    assert seen[-1] == held_bytes() == {"cuda:0": pytest.approx(281 * MIB, abs=MIB)}
    assert list(stage(report(comfy), "sample")["measured_mb"]) == [machine.cards[0].uuid]


@pytest.mark.cpu_only
def test_output_frames_count_against_ram_before_sampling(comfy):
    def video(frames, ram_gb):
        job = Job("wan", DISK, limit={"ram_gb": ram_gb})
        return job.picture(latent=workflows.add_empty_latent(job.graph, 2560, 1440, frames))

    machine, frames_mib = described("one-24gb"), 29 * 2560 * 1440 * 3 * 4 / MIB
    assert stage(plan(*video(29, 0), machine=machine), "decode")["peak_mb"]["cpu"] > frames_mib
    (warning,) = plan(*video(29, 2), machine=machine)["warnings"]
    assert warning["code"] == "tight" and "Make fewer or smaller frames" in warning["message"]
    with pytest.raises(
        Refused, match=r"needs at least 1.2 GiB in RAM, where 1.0 GiB can be had, to hold its result"
    ):
        comfy.run(*video(29, 1))
    assert not staged_models()


def test_a_failed_decode_is_queued_again_without_sampling(comfy):
    steps, faults = [], iter([ValueError])

    def fail_once(*_):
        for fault in faults:
            raise fault

    def plant(vae):
        vae.first_stage_model.decoder.register_forward_pre_hook(fail_once)
        return vae

    job = Job("wan", DISK).each_step(lambda: steps.append(1))
    latent, vae = job.sample(), call(job.graph, job.vae, plant)
    with pytest.raises(Failed, match="VAE"):
        comfy.run(job.graph, job.graph.add("StagehandVAEDecode", samples=latent, vae=vae))
    sampled = len(steps)
    comfy.digest(job.graph, job.graph.add("StagehandVAEDecode", samples=latent, vae=vae, tiling="always"))
    assert len(steps) == sampled > 0


@pytest.mark.parametrize(("bound", "staged_nodes"), [("reserve", False), ("limit", True)])
def test_every_run_stays_in_budget(comfy, machine, bound, staged_nodes):
    gc.collect()
    card, budget = machine.cards[0], 300 * MIB
    if bound == "reserve":
        card.capacity = GIB + budget
    for seed, size in enumerate([32, 128, 32]):
        job = medium(None, {"vram_gb": budget / GIB} if bound == "limit" else None, staged_nodes=staged_nodes)
        comfy.digest(
            *job.picture(seed=seed, steps=1, latent=workflows.add_empty_latent(job.graph, size, size, 5))
        )
        assert (
            budget / 2
            < max(each["measured_mb"][card.uuid] for each in report(comfy)["stages"]) * MIB
            <= budget
        )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("file", "dtypes"),
    [(models.WAN_FP8_SCALED, "auto auto auto auto"), (models.WAN, "float8_e4m3fn auto auto auto")],
)
def test_fp8_on_an_apple_gpu_is_refused_up_front(comfy, file, dtypes):
    found = plan(
        *Job("wan", vram("cpu cpu cuda cuda", dtypes), file).latent(), machine=described("one-24gb", **APPLE)
    )
    (blocker,) = found["blockers"]
    assert blocker["code"] == "unsupported_dtype" and "which mps cannot use" in blocker["message"]


@pytest.mark.parametrize("settings", [RESIDENT, DISK], ids=["resident", "disk"])
@pytest.mark.parametrize(
    ("family", "size"), [("sd15", (128, 128, 1)), ("flux", (64, 64, 1)), ("wan", (128, 96, 9))]
)
def test_weights_and_traced_tensors_agree_with_the_cards_own_count(comfy, machine, family, size, settings):
    gc.collect()
    card = machine.cards[0]
    idle_mib = card.used / MIB
    job = Job(family, {**settings, "offload_device": "disk"}, models.WAN_MEDIUM if family == "wan" else None)
    picture = job.picture(steps=1, latent=workflows.add_empty_latent(job.graph, *size))
    planned = plan(*picture)["stages"]
    comfy.run(*picture)
    for expected, found in zip(planned, report(comfy)["stages"], strict=True):
        parts = expected["parts_mb"][card.uuid]
        tensors_mib = sum(parts["weights"].values()) + parts["working"]
        assert tensors_mib == pytest.approx(found["measured_mb"][card.uuid] - idle_mib, rel=0.02), found[
            "kind"
        ]


@pytest.mark.cpu_only
def test_the_tightest_of_several_limits_holds(comfy):
    job = medium(None, {"ram_gb": 64})
    job.vae = add_loader(job.graph, [models.WAN_VAE], limit={"ram_gb": 0.25})[2]
    held = []
    comfy.run(*job.each_step(lambda: held.append(held_bytes().get("cpu", 0))).picture())
    assert max(held) < 0.25 * GIB
    comfy.run(*job.latent(seed=2))  # the other Loader is not part of this run
    assert held[-1] > 280 * MIB


def test_a_warm_rerun_is_not_blocked_by_its_own_weights(comfy, machine):
    machine.cards[0].capacity = machine.cards[0].used + 400 * MIB
    for seed in (1, 2):
        comfy.digest(*medium(RESIDENT).latent(seed=seed))
    assert stage(report(comfy), "sample")["read_mb"] == 0


def test_a_stage_checks_again_when_it_starts(comfy, machine):
    def take_the_card(latent):
        machine.cards[0].capacity = machine.cards[0].used + 100 * MIB
        return latent

    job = medium(RESIDENT)
    with pytest.raises(Failed, match="needs at least 281 MiB"):
        comfy.run(*job.latent(latent=call(job.graph, job.empty_latent(), take_the_card)))
    assert bytes_read() < MIB


@pytest.mark.cpu_only
@pytest.mark.falls_back
@pytest.mark.parametrize(
    "part", ["analysis.card_uses.plan_run", "analysis.analyzer.walk", "models.diffusion.describe_pass"]
)
def test_a_fault_in_the_analyzer_never_blocks_a_run(comfy, monkeypatch, caplog, part):
    expected = comfy.reference(*Job("wan", STOCK).picture())
    monkeypatch.setattr(f"comfyui_stagehand.placement.comfyui.{part}", None)
    assert comfy.digest(*Job("wan", DISK).picture()) == expected
    assert "not callable" in caplog.text


@pytest.mark.cpu_only
def test_a_graph_without_stagehand_nodes_is_not_analyzed(comfy, monkeypatch):
    graphs = []
    monkeypatch.setattr("comfyui_stagehand.placement.comfyui.analysis.reuse.analyze", graphs.append)
    comfy.run(*Job("wan", STOCK).picture())
    assert graphs == []


@pytest.mark.cpu_only
def test_a_run_is_planned_for_the_container_and_not_its_host(comfy, monkeypatch, tmp_path):
    job = medium(RAM).latent()
    assert plan(*job)["valid"]
    enter_container(monkeypatch, tmp_path, V2 | v2("cg/pod/box", 0.25))
    assert codes(plan(*job)["blockers"]) == ["host_ram"]

"""The main job over HTTP, on a real ComfyUI server with the pack in custom_nodes."""

import time
from pathlib import Path

import pytest

import virtual_gpu
from comfyui_stagehand.placement.units import MIB
from jobs import DISK, RAM, STOCK, Job, vram
from testbed import comfyui, models
from testbed.server import ComfyServer, Refused


@pytest.fixture(scope="module")
def server(request, tmp_path_factory, models_dir):
    flags, launcher = ["--preview-method", "latent2rgb"], None
    if request.config.option.machine == "cpu":
        flags.append("--cpu")
    else:
        dynamic = ["--dynamic-vram"] * request.config.option.dynamic_vram
        script = Path(virtual_gpu.__file__).with_name("serve.py")
        launcher = [script, "--cards-mb", "8192", *dynamic, "--comfyui", comfyui.locate(), "--"]
    with ComfyServer(tmp_path_factory.mktemp("server"), flags, launcher, models_dir) as server:
        assert ("DynamicVRAM support detected" in server.log) == ("--dynamic-vram" in (launcher or ()))
        yield server
    assert "STREAM RACE" not in server.log


def with_digest(graph, *outputs):
    return graph.prompt, graph.add("TestbedDigest", value=outputs[-1])


def sha256(server, job):
    prompt, digest = with_digest(*job)
    found = server.run(prompt).digest(digest)
    assert found["finite"]
    return found["sha256"]


def test_the_main_job_gives_stocks_picture_with_progress_and_previews(server, comfy):
    # From this process, where the stock model is fully loaded even if the server has dynamic VRAM.
    graph, _, picture = Job("sd15", STOCK).with_lora().picture()
    expected = comfy.reference(graph, picture)
    graph, sampler, picture = Job("sd15", DISK).with_lora().picture()
    prompt, digest = with_digest(graph, picture)
    run = server.run(prompt)
    assert run.digest(digest)["sha256"] == expected
    assert [each["value"] for each in run.seen("progress") if each["node"] == sampler.id] == [1, 2]
    assert run.seen("preview")
    assert "streamed from disk" in server.log


def test_cancel_then_run_again(server):
    expected = sha256(server, Job("wan", DISK).picture())
    prompt_id = server.queue(with_digest(*Job("wan", DISK).picture(steps=5000))[0])
    server.wait_for_event(prompt_id, "progress")
    server.post("/interrupt")
    assert server.wait(prompt_id).seen("execution_interrupted")
    assert sha256(server, Job("wan", DISK).picture()) == expected


@pytest.mark.parametrize(
    ("settings", "request_body"),
    [(vram("disk cpu cuda cuda"), {"unload_models": True}), (RAM, {"free_memory": True})],
    ids=["unload_models", "free_memory"],
)
def test_free_returns_the_memory_of_a_model_under_stock_nodes(server, settings, request_body):
    job = Job("wan", settings, models.WAN_MEDIUM, staged_nodes=False)
    expected = sha256(server, job.latent())
    loaded = server.memory.resident_bytes()
    server.post("/free", request_body)
    deadline = time.monotonic() + 60
    while loaded - server.memory.resident_bytes() < 250 * MIB:
        assert time.monotonic() < deadline, "the memory did not come back"
        time.sleep(0.1)
    assert sha256(server, job.patched("ModelComputeDtype", dtype="default").latent()) == expected


def test_the_editor_gets_every_node_and_the_model_list(server):
    described = server.get("/object_info")
    assert sum(name.startswith("Stagehand") for name in described) == 13
    assert models.FLUX in described["StagehandModelConfig"]["input"]["required"]["file"][1]["options"]


def test_an_invalid_plan_is_refused_at_the_queue(server):
    prompt, _ = with_digest(*Job("wan", RAM, models.WAN_MEDIUM, {"ram_gb": 0.1}).latent())
    with pytest.raises(Refused) as refusal:
        server.queue(prompt)
    ((node_id, errors),) = refusal.value.body["node_errors"].items()
    assert refusal.value.status == 400 and prompt[node_id]["class_type"] == "StagehandLoader"
    assert "wan_medium.safetensors needs at least 281 MiB in RAM" in errors["errors"][0]["details"]

"""The main job over HTTP, on a real ComfyUI server with the pack in custom_nodes."""

import pytest

from comfyui_stagehand.placement.units import MIB
from jobs import DISK, RAM, STOCK, Job, vram
from plans import codes
from servers import serving, sha256, with_digest
from testbed import models
from testbed.server import Refused
from testbed.soaking import soak


@pytest.fixture(scope="module")
def server(request, tmp_path_factory, models_dir):
    with serving(request.config, tmp_path_factory.mktemp("server"), models_dir, "--nvml") as server:
        yield server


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
    assert "read from disk as needed" in server.log


@pytest.mark.mainly("gpu")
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
    server.free(request_body, done=lambda: loaded - server.memory.resident_bytes() >= 250 * MIB)
    assert sha256(server, job.patched("ModelComputeDtype", dtype="default").latent()) == expected


@pytest.mark.mainly("gpu")
def test_a_short_soak(server):
    outcome = soak(server, prompts=16, seed=16, families=("wan",), warm_up=4)
    assert outcome.faults == []
    kinds = (
        "finished",
        "cancelled",
        "read error",
        "out of memory",
        "host refusal",
        "driver error",
        "full card",
    )
    assert [kind for kind in kinds if not any(end.endswith(kind) for end in outcome.ends)] == []


def test_the_editor_gets_every_node_and_the_model_list(server):
    described = server.get("/object_info")
    assert sum(name.startswith("Stagehand") for name in described) == 25
    assert models.FLUX in described["StagehandModelConfig"]["input"]["required"]["file"][1]["options"]


def test_an_invalid_plan_is_refused_at_the_queue(server):
    prompt, _ = with_digest(*Job("wan", RAM, models.WAN_MEDIUM, {"ram_gb": 0.1}).latent())
    with pytest.raises(Refused) as refusal:
        server.queue(prompt)
    ((node_id, errors),) = refusal.value.body["node_errors"].items()
    assert refusal.value.status == 400 and prompt[node_id]["class_type"] == "StagehandSampler"
    assert "wan_medium.safetensors needs at least 281 MiB in RAM" in errors["errors"][0]["details"]


def test_each_mode_holds_on_each_card_what_the_plan_says(server, machine):
    large, small = (card["uuid"] for card in server.get("/stagehand/devices")["gpus"])
    one_card = sha256(server, freshly_encoded_picture())
    for policy, (diffusion, text_encoder, vae) in (
        ({"mode": "single", "primary_device": small}, (small, small, small)),
        ({"mode": "auto"}, (large, small, small)),
        ({"mode": "manual", "overrides": f"diffusion={small}\nvae=main"}, (small, large, large)),
    ):
        placed = {"diffusion": diffusion, "text_encoder": text_encoder, "vae": vae}
        assert run_as_planned(server, policy) == (one_card, placed)


def test_a_uuid_picks_the_same_card_after_renumbering(server, machine, request, tmp_path, models_dir):
    cards = server.get("/stagehand/devices")["gpus"]
    policy = {"overrides": f"vae={cards[0]['uuid'].removeprefix('GPU-')}"}
    expected = run_as_planned(server, policy)
    with serving(request.config, tmp_path, models_dir, "--backwards") as renumbered:
        after = renumbered.get("/stagehand/devices")["gpus"]
        assert [card["uuid"] for card in after] == [card["uuid"] for card in reversed(cards)]
        assert run_as_planned(renumbered, policy) == expected
        renumbered.free({"unload_models": True}, done=lambda: not any(held_mb(renumbered).values()))
    assert len(set(expected[1].values())) == 2


def held_mb(server):
    """By each card's own count."""
    return {card["uuid"]: card["reclaimable_mb"] for card in server.get("/stagehand/devices")["gpus"]}


def freshly_encoded_picture(policy=None):
    """With the CLIP straight from the Loader, the last run's encodings would spare the encoder its card."""
    job = Job("sd15", None, policy=policy)
    job.clip = job.graph.add("CLIPSetLastLayer", clip=job.clip, stop_at_clip_layer=-1)[0]
    return job.picture()


def run_as_planned(server, policy):
    """The picture, and the card of each role."""
    prompt, digest = with_digest(*freshly_encoded_picture(policy))
    plan = server.post("/stagehand/analyze", {"prompt": prompt})["placement_plan"]
    components, at_the_end = plan["components"], plan["stages"][-1]["parts_mb"]
    picture = server.run(prompt).digest(digest)["sha256"]
    for uuid, held in held_mb(server).items():
        planned = at_the_end[uuid]["weights"] if uuid in at_the_end else {}
        assert planned.keys() == {each["id"] for each in components if each["device"] == uuid}
        assert held == pytest.approx(sum(planned.values()), abs=1.5)
    return picture, {each["role"]: each["device"] for each in components}


def test_the_routes_give_the_machine_the_plan_and_the_report(server):
    machine = server.get("/stagehand/devices")
    prompt, _ = with_digest(*Job("wan", RAM).picture(seed=5))
    live, described = (
        server.post("/stagehand/analyze", {"prompt": prompt, **more}) for more in ({}, {"machine": machine})
    )
    assert live["ready_to_run"] and described["ready_to_run"]
    ran = server.get(f"/stagehand/runs/{server.run(prompt).prompt_id}")["stages"]
    devices = {"cpu", *(card["uuid"] for card in machine["gpus"] if card["main"])}
    for stages, key in ((live["placement_plan"]["stages"], "peak_mb"), (ran, "measured_mb")):
        assert [(each["kind"], set(each[key])) for each in stages] == [
            ("sample", devices),
            ("decode", devices),
        ]
    with pytest.raises(Refused, match="404"):
        server.get("/stagehand/runs/none")


@pytest.mark.mainly("cpu")
def test_an_analysis_beside_a_running_job_changes_nothing(server):
    expected = sha256(server, Job("wan", DISK).latent(steps=30))
    prompt, digest = with_digest(*Job("wan", RAM).latent(steps=30))
    prompt_id = server.queue(prompt)
    server.wait_for_event(prompt_id, "progress")
    other = Job("sd15", RAM).picture()
    assert server.post("/stagehand/analyze", {"prompt": with_digest(*other)[0]})["ready_to_run"]
    assert server.wait(prompt_id).digest(digest)["sha256"] == expected


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "must be JSON"),
        (b"\xff{", "must be JSON"),
        (b"[" * 100_000, "must be JSON"),
        (b" " * (17 * MIB), "larger than 16 MiB"),
        ({"graph": {}}, "must be JSON"),
        ({"prompt": "workflow.json"}, "must be an object of nodes"),
        ({"prompt": {"nodes": [], "links": []}}, "Export (API)"),
        ({"prompt": {"1": {"class_type": 7}}}, "Node 1 must be an object"),
        ({"prompt": dict.fromkeys(map(str, range(5001)))}, "reads up to 5,000"),
        ({"prompt": {}, "machine": "machine.json"}, "machine must be an object"),
    ],
    ids=range(10),
)
def test_a_malformed_request_gets_400(server, body, words):
    with pytest.raises(Refused) as refusal:
        server.post("/stagehand/analyze", body)
    assert refusal.value.status == 400 and words in refusal.value.body["error"]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("node_type", "change", "code"),
    [
        ("StagehandSampler", {"latent_image": ["10", 0]}, "cycle"),
        ("StagehandSampler", {"model": ["99", 0]}, "bad_link"),
        ("StagehandSampler", {"model": ["6", 7]}, "bad_link"),
        ("StagehandSampler", {"steps": "many"}, "bad_value"),
        ("EmptyHunyuanLatentVideo", {"class_type": "Absent"}, "unknown_node"),
        ("EmptyHunyuanLatentVideo", {"width": 10**30}, "bad_value"),
        (
            "EmptyHunyuanLatentVideo",
            dict.fromkeys(("width", "height", "length"), 16384) | {"batch_size": 4096},
            "host_ram",
        ),
        ("StagehandModelConfig", {"file": "../../server.log"}, "missing_file"),
    ],
)
def test_a_faulty_graph_gets_a_blocker(server, node_type, change, code):
    prompt, _ = with_digest(*Job("wan", DISK).picture())
    node = next(each for each in prompt.values() if each["class_type"] == node_type)
    (node if "class_type" in change else node["inputs"]).update(change)
    answer = server.post("/stagehand/analyze", {"prompt": prompt, "advice": False})
    assert not answer["ready_to_run"] and code in codes(answer["placement_plan"]["blockers"])

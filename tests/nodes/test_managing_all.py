"""Stock graphs that are converted as they are queued, on a real server with virtual cards."""

import json

import pytest
from PIL import Image

from jobs import STOCK, Job, add_auxiliary
from servers import serving
from testbed import models
from testbed.server import Refused

pytestmark = pytest.mark.cpu_only

SETTING = "Stagehand.ManageAllWorkflows"
WORKFLOW = {"nodes": [], "extra": {"note": "as the user drew it"}}


@pytest.fixture
def managing(studio):
    studio.post("/settings", {SETTING: True})
    yield studio
    studio.post("/settings", {SETTING: False})


def stock(seed):
    """A graph, and the ids of its sampler and its output."""
    graph, sampler, picture = Job("sd15", STOCK).with_lora().picture(seed=seed)
    return graph.prompt, sampler.id, graph.add("SaveImage", images=picture, filename_prefix="managed").id


def run(server, prompt, **asked):
    extra = {"extra_pnginfo": {"workflow": WORKFLOW}, **({"stagehand": asked} if asked else {})}
    found = server.wait(server.queue(prompt, extra))
    assert found.ok, found.error
    return found


def saved(server, finished, output):
    return Image.open(server.base_dir / "output" / finished.output(output)["images"][0]["filename"])


def peaks(server, finished):
    """On the cards, by node. None if no Stagehand stage ran."""
    try:
        stages = server.get(f"/stagehand/runs/{finished.prompt_id}")["stages"]
    except Refused:
        return None
    return {e["node_id"]: sum(mb for name, mb in e["measured_mb"].items() if name != "cpu") for e in stages}


def empty(server):
    cards = lambda: server.get("/stagehand/devices")["gpus"]  # noqa: E731
    server.free({"free_memory": True}, done=lambda: not any(each["reclaimable_mb"] for each in cards()))


def from_cold(server, prompt, **asked):
    empty(server)
    return run(server, prompt, **asked)


def test_with_the_setting_on_a_stock_graph_gives_its_picture_at_the_staged_graphs_peak(managing):
    prompt, sampler, output = stock(seed=21)
    plain = from_cold(managing, prompt, convert=False)
    staged = from_cold(managing, managing.post("/stagehand/convert", {"prompt": prompt})["prompt"])
    managed = from_cold(managing, prompt)
    assert peaks(managing, plain) is None and sampler in peaks(managing, staged)
    assert peaks(managing, managed) == pytest.approx(peaks(managing, staged), abs=1)
    picture = saved(managing, managed, output)
    assert picture.tobytes() == saved(managing, plain, output).tobytes()
    assert [json.loads(picture.text[key]) for key in ("prompt", "workflow")] == [prompt, WORKFLOW]
    assert [each["value"] for each in managed.seen("progress") if each["node"] == sampler] == [1, 2]
    assert managed.seen("preview") and managed.nodes.keys() >= prompt.keys()

    run(managing, prompt)  # ComfyUI may act on a repeated /free only after the next run
    reseeded = run(managing, stock(seed=22)[0])
    assert [prompt[each]["class_type"] for each in reseeded.nodes] == ["KSampler", "VAEDecode", "SaveImage"]


def test_with_it_off_a_run_is_that_of_comfyui_without_the_pack(studio, request, tmp_path, models_dir):
    def observed(server):
        finished = run(server, prompt)
        picture = saved(server, finished, output)
        return picture.tobytes(), picture.text, finished.history["prompt"][2], finished.nodes.keys(), finished

    prompt, _, output = stock(seed=23)
    (tmp_path / "custom_nodes" / "comfyui-stagehand").mkdir(parents=True)
    (tmp_path / "custom_nodes" / "comfyui-stagehand" / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}")
    with serving(request.config, tmp_path, models_dir, machine="gpu") as bare:
        assert "StagehandLoader" not in bare.get("/object_info")
        *expected, _ = observed(bare)
    empty(studio)
    *found, finished = observed(studio)
    assert found == expected and peaks(studio, finished) is None


def test_a_script_asks_for_it_in_one_request(studio):
    prompt, sampler, _ = stock(seed=24)
    assert sampler in peaks(studio, run(studio, prompt, convert=True))
    assert peaks(studio, run(studio, stock(seed=25)[0])) is None


def test_the_plan_speaks_of_the_users_nodes_and_lists_what_runs_as_stock(studio):
    job = Job("sd15", STOCK)
    unread = studio.base_dir / "models" / "upscale_models" / "torchscript.pt"
    unread.parent.mkdir(exist_ok=True)
    unread.write_bytes(b"a format that only the stock loader may know")
    stays = add_auxiliary(job.graph, "StagehandUpscaleModelLoader", unread.name, STOCK)
    job.graph.add("TestbedDigest", value=job.picture()[2])
    answer = studio.post("/stagehand/analyze", {"prompt": job.graph.prompt, "convert": True})
    unread.unlink()
    planned = answer["placement_plan"]
    assert planned["verdict"] == "fits" and planned["summary"]["staged"]
    assert {each["node_id"] for each in planned["stages"]} <= job.graph.prompt.keys()
    assert [(each["node_id"], unread.name in each["reason"]) for each in answer["skipped"]] == [
        (stays.id, True)
    ]


def test_a_missing_file_is_reported_by_the_stock_loader_that_names_it(managing):
    prompt, _, _ = stock(seed=26)
    loader = next(key for key, node in prompt.items() if node["inputs"].get("ckpt_name") == models.SD15)
    prompt[loader]["inputs"]["ckpt_name"] = "absent.safetensors"
    with pytest.raises(Refused) as refusal:
        managing.queue(prompt)
    assert refusal.value.body["node_errors"][loader]["class_type"] == "CheckpointLoaderSimple"

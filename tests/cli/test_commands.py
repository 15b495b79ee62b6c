"""The `stagehand` command, against a real server."""

import _thread
import io
import json
import signal
import sys
import threading

import pytest
from PIL import Image

from comfyui_stagehand.cli.main import main
from example_files import EXAMPLES
from jobs import DISK, RAM, STOCK, Job
from plans import described
from servers import held_queue
from testbed import models

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def stagehand(studio, tmp_path, capsys):
    """Gives the exit status, output and errors. A dict or bytes stands for a file that holds it."""

    def as_argument(index, value):
        if not isinstance(value, dict | bytes):
            return str(value)
        path = tmp_path / f"ünï {index}.json"
        path.write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
        return str(path)

    def run(command, *arguments):
        capsys.readouterr()
        given = [as_argument(*each) for each in enumerate(arguments)]
        return main([command, "--server", studio.url, *given]), *capsys.readouterr()

    return run


def saving(job, **sampling):
    graph, _, picture = job.picture(**sampling)
    graph.add("SaveImage", images=picture, filename_prefix="from/cli")
    return graph.prompt


def test_devices_gives_a_table_and_a_machine_file(stagehand, studio):
    status, out, _ = stagehand("devices", "--server", studio.url.removeprefix("http://") + "/#tab")
    assert status == 0 and "cuda:1  NVIDIA Virtual GPU 1" in out and "RAM" in out
    machine = stagehand("devices", "--json")[1].encode("utf-16")
    assert stagehand("analyze", saving(Job("wan", RAM)), "--machine", machine)[0] == 0
    assert "3090" in stagehand("devices", "--machine", described("24gb-and-12gb"))[1]


def test_convert_runs_and_plans_a_stock_workflow_as_a_staged_one(stagehand):
    prompt = saving(Job("sd15", STOCK), seed=41)
    status, out, _ = stagehand("run", prompt, "--convert", "--json")
    assert status == 0 and "sample" in [each["kind"] for each in json.loads(out)["stages"]]
    plans = [json.loads(stagehand("analyze", prompt, "--json", *flag)[1]) for flag in (["--convert"], [])]
    assert [each["placement_plan"]["summary"]["staged"] for each in plans] == [True, False]


def test_every_form_of_a_workflow_gives_the_same_plan(stagehand, studio, monkeypatch):
    prompt = saving(Job("wan", DISK))
    status, out, err = stagehand("run", prompt)
    assert status == 0 and "StagehandSampler 2/2" in err and "decode" in out
    picture = next(
        line.removeprefix("saved ") for line in out.splitlines() if line.startswith("saved output/from")
    )
    text = json.dumps(prompt, indent=1)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    forms = [
        studio.base_dir / picture,
        {"prompt": prompt, "client_id": "a"},
        {"prompt": text},
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        "-",
    ]
    machine = described("one-24gb")
    expected = stagehand("analyze", prompt, "--machine", machine)
    assert expected[0] == 0 and "wan.safetensors" in expected[1] and expected[1].endswith("ready\n")
    assert [stagehand("analyze", form, "--machine", machine) for form in forms] == [expected] * len(forms)


def test_editor_format_needs_the_extra_except_to_convert(stagehand, monkeypatch):
    status, out, _ = stagehand("analyze", EXAMPLES["SD 1.5"], "--json")
    assert status == 0 and len(json.loads(out)["placement_plan"]["stages"]) == 3
    monkeypatch.setitem(sys.modules, "comfy_cli.workflow_to_api", None)
    status, _, err = stagehand("analyze", EXAMPLES["SD 1.5"])
    assert status == 2 and "needs comfy-cli" in err
    assert json.loads(stagehand("convert", EXAMPLES["SD 1.5"])[1]) == EXAMPLES["SD 1.5"]


def test_a_converted_workflow_runs_and_no_file_is_overwritten(stagehand, tmp_path):
    prompt = saving(Job("wan", STOCK)) | {
        "99": {"class_type": "VAELoader", "inputs": {"vae_name": "pixel_space"}}
    }
    status, _, err = stagehand("convert", prompt, "-o", path := tmp_path / "staged.json")
    assert status == 0 and "Node 99 stays" in err
    written = path.read_bytes()
    assert json.loads(stagehand("convert", json.loads(written), "--to-stock")[1]) == prompt
    assert stagehand("convert", {}, "-o", path)[0] == 2 and path.read_bytes() == written
    status, out, _ = stagehand("run", path, "--json")
    assert status == 0 and [each["kind"] for each in json.loads(out)["stages"]] == ["sample", "decode"]


def test_an_invalid_plan_exits_with_1_and_runs_nothing(stagehand, studio):
    prompt = saving(Job("wan", RAM, models.WAN_MEDIUM, {"ram_gb": 0.1, "vram_gb": 0.001}))
    prompt["98"] = {"class_type": "TestbedLatent", "inputs": {"shape": "1 2"}}
    prompt["99"] = {"class_type": "TestbedDigest", "inputs": {"value": ["98", 0]}}
    next(each for each in prompt.values() if "file" in each["inputs"])["inputs"]["label"] = "\x1b[2Jmine"
    before = studio.get("/history")
    for command in ("analyze", "run"):
        status, out, _ = stagehand(command, prompt)
        assert status == 1 and "blocker (host_ram)" in out and "mine" in out and "\x1b" not in out
    assert studio.get("/history").keys() == before.keys()


def test_the_verdict_leads_advice_follows_and_force_runs_all_the_same(stagehand):
    prompt = saving(Job("wan", RAM, models.WAN_MEDIUM, {"vram_gb": 0.001}))
    status, out, _ = stagehand("run", prompt)
    assert status == 1 and out.startswith("blocked\n") and "advice: Raise vram_gb to 0.25" in out
    status, out, _ = stagehand("run", prompt, "--force")
    assert status == 0 and out.endswith("success\n")
    out = stagehand("analyze", saving(Job("wan", RAM)), "--machine", described("one-24gb"))[1]
    assert out.startswith("fits: about 1 s by the card's published figures, mostly ")


def test_a_run_that_comfyui_refuses_or_that_fails_exits_with_1(stagehand):
    prompt = {"1": {"class_type": "TestbedLatent", "inputs": {"shape": "wide"}}}
    prompt["2"] = {"class_type": "TestbedDigest", "inputs": {"value": ["1", 0]}}
    status, out, _ = stagehand("run", prompt)
    assert status == 1 and "TestbedLatent (node 1): invalid literal" in out
    prompt["1"]["inputs"] = {}
    status, out, _ = stagehand("run", prompt)
    assert status == 1 and "Required input is missing" in out


def test_ctrl_c_withdraws_its_own_run_and_no_other(stagehand, studio, request):
    # A shell starts background jobs with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt_when_queued():
        while not studio.get("/queue")["queue_pending"]:
            pass
        threading.Timer(0.3, _thread.interrupt_main).start()

    with held_queue(studio):
        threading.Thread(target=interrupt_when_queued, daemon=True).start()
        assert stagehand("run", saving(Job("wan", DISK), seed=9))[0] == 130
        queue = studio.get("/queue")
        assert (len(queue["queue_running"]), queue["queue_pending"]) == (1, [])


def bare_png():
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (b"", "cannot be read as JSON"),
        (b"[1]", "holds no workflow"),
        ({"gpus": []}, "holds no workflow"),
        (b'{"\xe9\xe9": 1}', "not UTF-8"),
        (bare_png(), "has no workflow in it"),
        (bare_png()[:20], "damaged PNG"),
        ("absent.json", "No such file"),
    ],
    ids=range(7),
)
def test_bad_input_exits_with_2_and_says_why(stagehand, given, words):
    status, out, err = stagehand("analyze", given)
    assert (status, out) == (2, "") and words in err


def test_an_address_that_is_no_stagehand_server_is_named(stagehand, studio):
    for address, words in ((f"{studio.url}/elsewhere", "status 404"), ("http://", "does not answer")):
        status, _, err = stagehand("devices", "--server", address)
        assert status == 2 and words in err

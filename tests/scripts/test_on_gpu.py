"""The offline GPU command: its deadline, its results, its verdicts and its bundle."""

import json
import os
import subprocess
import sys
import tarfile
import time
import zipfile
from dataclasses import replace

import psutil
import pytest

import gpu_bundle
import on_gpu
from testbed import bundle, parts
from testbed.comfyui import ROOT, SetupError
from testbed.results import VIRTUAL, Result, Status

pytestmark = pytest.mark.cpu_only

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PRELUDE = f"""
import os, subprocess, sys, time
from pathlib import Path
sys.path.insert(0, {str(ROOT / "scripts")!r})
from testbed.results import Result
result = Result.load(Path(os.environ[{parts.RESULT_VARIABLE!r}]))
scratch = Path(os.environ[{parts.SCRATCH_VARIABLE!r}])
"""
FINISHES = "result.add('a figure', figure=1); result.judge('a target', True)"
STARTS_A_SERVER = """
(scratch / "server.log").write_text("last words")
server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
result.add("started", pids=[os.getpid(), server.pid])
"""


def run(tmp_path, programs, seconds=600, virtual=False):
    for name in ("out", "scratch"):
        (tmp_path / name).mkdir(exist_ok=True)
    chosen = [parts.Part(name, [sys.executable, "-c", PRELUDE + code], 1) for name, code in programs.items()]
    deadline = parts.time.monotonic() + seconds
    return parts.run_parts(chosen, deadline, tmp_path / "out", tmp_path / "scratch", {"card": "L4"}, virtual)


def survivors(result):
    pids = filter(psutil.pid_exists, result.rows[0]["pids"])
    return [pid for pid in pids if parts.is_alive(psutil.Process(pid))]


def test_a_part_that_overruns_is_ended_with_its_server_and_the_next_one_runs(tmp_path, monkeypatch):
    class Clock:
        """Jumps past the first part's half of the time, once that part has saved its row."""

        sleep = staticmethod(time.sleep)

        @staticmethod
        def monotonic():
            saved = tmp_path / "out" / "slow.json"
            return time.monotonic() + (400 if saved.exists() and Result.load(saved).rows else 0)

    monkeypatch.setattr(parts, "time", Clock)
    slow, after = run(tmp_path, {"slow": STARTS_A_SERVER + "time.sleep(600)", "after": FINISHES})
    assert (slow.status, after.status) == (Status.OUT_OF_TIME, Status.FINISHED)
    assert Result.load(slow.path) == slow and not slow.ok
    assert survivors(slow) == []
    assert list((tmp_path / "scratch").iterdir()) == []
    assert "last words" in (tmp_path / "out" / parts.SERVER_LOGS).read_text()


def test_a_part_that_crashes_keeps_its_rows_and_leaves_no_server(tmp_path):
    crashes = STARTS_A_SERVER + "time.sleep(2); print('the cause'); os._exit(3)"
    crashed, after = run(tmp_path, {"crashes": crashes, "after": FINISHES})
    assert (crashed.status, crashed.ok, after.ok) == (Status.FAILED, False, True)
    assert survivors(crashed) == []
    assert "the cause" in (tmp_path / "out" / parts.REPORT).read_text()


def test_a_result_is_saved_with_the_machine_before_the_next_part_starts(tmp_path):
    reads = "result.add('read', saved=result.path.with_name('first.json').read_text())"
    _, second = run(tmp_path, {"first": FINISHES, "second": reads})
    saved = json.loads(second.rows[0]["saved"])
    assert (saved["status"], saved["machine"], saved["rows"]) == ("finished", {"card": "L4"}, [{"figure": 1}])


def test_with_no_time_left_nothing_starts_and_no_old_result_remains(tmp_path):
    assert run(tmp_path, {"part": FINISHES})[0].ok
    (late,) = run(tmp_path, {"part": FINISHES}, seconds=0)
    assert (late.ok, Result.load(late.path).status, Result.load(late.path).rows) == (False, "not started", [])


@pytest.mark.parametrize("virtual", [False, True])
def test_every_file_says_whether_the_cards_are_virtual_and_then_no_time_is_judged(tmp_path, virtual):
    (result,) = run(tmp_path, {"part": "result.judge('fast', False, timed=True)"}, virtual=virtual)
    labelled = {path.name: VIRTUAL in path.read_text() for path in (tmp_path / "out").iterdir()}
    assert labelled == dict.fromkeys(["part.json", parts.REPORT, parts.SERVER_LOGS], virtual)
    assert result.ok == virtual


@pytest.mark.parametrize(
    ("entry", "change", "missed"),
    [
        ("STREAMED", {}, []),
        ("STREAMED", {"streamed_bytes": 0}, ["1.500x the larger of compute"]),
        ("STREAMED", {"sha256": "other"}, ["Stagehand, capped gives the bits"]),
        ("STREAMED_LORA", {"step_s": 1.56}, ["1.040x the step without"]),
        ("STREAMED_LORA", {"sha256": "plain"}, ["capped, LoRA gives the bits"]),
        ("STOCK_CAPPED", {"step_s": 1.49}, ["1.007x stock's step"]),
        ("STREAMED", {"peak_bytes": 101}, ["Stagehand, capped peaks"]),
        ("STOCK_CAPPED", {"peak_bytes": 101}, ["stock, capped peaks"]),
        ("RESIDENT", {"streamed_bytes": 1}, ["streams nothing"]),
    ],
)
def test_each_missed_target_of_the_steps_is_named(entry, change, missed):
    from card_parts import steps

    resident, capped = steps.Timing(1.0, "plain", True, 200, 0), steps.Timing(1.5, "plain", True, 100, 15)
    timings = dict.fromkeys((steps.STOCK, steps.RESIDENT), resident)
    timings |= dict.fromkeys((steps.STREAMED, steps.STOCK_CAPPED), capped)
    timings[steps.STOCK_LORA] = replace(resident, sha256="lora")
    timings[steps.STREAMED_LORA] = replace(capped, sha256="lora")
    timings[getattr(steps, entry)] = replace(timings[getattr(steps, entry)], **change)
    found = [
        target for target, met, _ in steps.verdicts(timings, cap_bytes=100, bus_bytes_per_s=10) if not met
    ]
    assert len(found) == len(missed) and all(words in found[0] for words in missed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--minutes nan", "needs a number above 0"),
        ("--depth 2", "at most 1"),
        ("--part everything", "invalid choice"),
        ("--rounds 0", "needs a whole number"),
        ("--outt x", "unrecognized arguments"),
        ("--part rates --cap-gb 2", "add --part streaming"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, words, capsys):
    with pytest.raises(SystemExit):
        on_gpu.parse_arguments(arguments.split())
    assert words in capsys.readouterr().err


def test_a_file_is_refused_as_the_folder_for_results():
    with pytest.raises(SystemExit, match="--out needs a folder"):
        on_gpu.main(["--out", __file__])


def test_the_streaming_benchmark_still_gets_its_arguments():
    arguments = ["--only", "capped", "--cap", "3", "--rounds=2", "--m", "kept"]
    options = on_gpu.parse_arguments(["--out", "results", *arguments])
    assert on_gpu.chosen_parts(options) == ["tests", "streaming"]
    assert on_gpu.command_of("streaming", options)[2:] == arguments


def test_the_default_parts_get_the_time_that_they_take_and_a_rehearsal_has_the_rest_too():
    options = on_gpu.parse_arguments([])
    options.bundled = True
    chosen = on_gpu.chosen_parts(options)
    assert chosen[0] == "tests" and sum(map(on_gpu.SHARES.get, chosen)) < 60 * options.minutes < 600
    assert on_gpu.chosen_parts(on_gpu.parse_arguments(["--rehearse"])) == [*chosen, "times", "loop"]


def write_wheel(folder, name, *needs):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "print('from the bundle')")
        lines = [f"Name: {name}", *(f"Requires-Dist: {each}" for each in needs)]
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(lines))


def write_bundle(tmp_path, **manifest):
    for name in ("main.py", "comfy/models/a.py", "models/b.ckpt", "user/c.json", "env/pyvenv.cfg", ".git/d"):
        (tmp_path / "ComfyUI" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ComfyUI" / name).touch()
    (folder := tmp_path / "bundle").mkdir()
    gpu_bundle.archive_comfyui(tmp_path / "ComfyUI", folder / bundle.COMFYUI_ARCHIVE)
    write_wheel(folder, "carried")
    hashes = {path.name: bundle.sha256_of(path) for path in folder.iterdir()}
    usual = {"python": PYTHON, "platform": bundle.this_platform(), "expects": ["torch"], "sha256": hashes}
    bundle.Manifest(**usual | manifest).save(folder)
    return folder


def test_a_bundle_carries_comfyuis_code_alone_and_its_wheels_import(tmp_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    folder = write_bundle(tmp_path)
    with tarfile.open(folder / bundle.COMFYUI_ARCHIVE) as archive:
        assert archive.getnames() == ["comfy/models/a.py", "main.py"]
    variables = bundle.variables(folder, tmp_path / "cache")
    assert os.path.isfile(os.path.join(variables["COMFYUI_PATH"], "main.py"))
    printed = subprocess.check_output([sys.executable, "-c", "import carried"], env=os.environ | variables)
    assert printed.strip() == b"from the bundle"


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"python": "3.99"}, f"is for Python 3.99.* --python {PYTHON}"),
        ({"platform": "Plan9 mips"}, "is for Plan9 mips.* --no-bundle"),
        ({"expects": ["torch", "absent-package"]}, "lacks absent-package,.* --add"),
        ({"sha256": {bundle.COMFYUI_ARCHIVE: "0"}}, "is missing or damaged"),
    ],
)
def test_a_bundle_that_cannot_work_is_refused_with_the_way_out(tmp_path, manifest, words):
    with pytest.raises(SetupError, match=words):
        bundle.variables(write_bundle(tmp_path, **manifest), tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_wheels_are_followed_for_the_other_machine_and_not_into_torch(tmp_path, monkeypatch):
    needs = {
        "first": ["torch", "second; python_version == '3.13'", "windows; os_name == 'nt'", "kornia"],
        "second": ["first", "documentation; extra == 'docs'"],
    }

    def download(wanted, python, platforms, folder):
        for each in wanted:
            write_wheel(folder, each.name, *needs[each.name])

    monkeypatch.setattr(gpu_bundle, "pip_download", download)
    left = gpu_bundle.download_wheels([gpu_bundle.requirement("first")], {"torch", "scipy"}, "3.13", tmp_path)
    assert left == {"torch"}
    assert sorted(path.name.partition("-")[0] for path in tmp_path.iterdir()) == ["first", "second"]


@pytest.mark.parametrize(("most_mib", "repository_mib"), [(60, 2), (54, 10)])
def test_a_bundle_a_byte_too_large_is_refused(tmp_path, most_mib, repository_mib):
    with (tmp_path / "large.whl").open("wb") as wheel:
        wheel.truncate(most_mib << 20)
        gpu_bundle.check_size(tmp_path, repository_mib << 20)
        wheel.truncate((most_mib << 20) + 1)
    with pytest.raises(SetupError, match=r"largest files are large\.whl"):
        gpu_bundle.check_size(tmp_path, repository_mib << 20)

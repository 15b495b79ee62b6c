"""A run teaches this machine's rates, which outlive the server."""

import json

import folder_paths
import pytest

from comfyui_stagehand.placement.comfyui.session.rate_file import RateFile
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.planning import timing
from comfyui_stagehand.placement.planning.rates import Sample
from jobs import DISK, Job
from plans import codes, described, plan

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def any_run_is_long_enough(monkeypatch):
    monkeypatch.setattr(timing, "_LEAST_SECONDS", 0)


def test_the_first_run_gives_later_plans_a_time_also_after_a_restart(comfy):
    job = Job("wan", DISK)
    graph, latent = job.latent(steps=3)
    assert plan(graph, latent)["seconds"] is None
    comfy.run(graph, latent)
    SESSION.rates = RateFile(folder_paths.get_user_directory)
    found = plan(graph, latent)
    assert (found["rates"], found["bound"]) == ("measured", "compute") and found["seconds"] is not None
    assert plan(graph, latent, machine=described("one-24gb"))["rates"] == "published"


def test_a_patched_model_teaches_nothing(comfy):
    comfy.run(*Job("wan", DISK).each_step(int).latent())
    assert SESSION.rates.book.samples == {}


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", "\x00" * 64, "[" * 100_000]
    + [
        json.dumps({"version": 1, "samples": {"disk": each}}) for each in ([1, 0], [1], "x", [1e999, 1], None)
    ],
    ids=range(10),
)
def test_a_damaged_file_is_set_aside_with_a_warning(comfy, text):
    path = SESSION.rates.path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    assert codes(plan(*Job("wan", None).latent())["warnings"]) == ["bad_rates"]
    assert path.with_suffix(".damaged").read_text() == text and not path.exists()


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "__stagehand").touch()
    rates = RateFile(lambda: str(tmp_path))
    rates.add({"disk": Sample(1, 1)})
    rates.save()
    assert rates.book.samples == {"disk": (1, 1)} and "last only until" in caplog.text

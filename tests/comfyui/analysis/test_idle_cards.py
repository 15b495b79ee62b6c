"""What the plan makes of a second card, for full-size models on described machines."""

import pytest

from comfyui_stagehand.placement.comfyui.analysis.advice import changed
from comfyui_stagehand.placement.planning.plan import Change
from plans import advised_plan, codes, described, plan, stage
from testbed import full_size
from testbed.graphs import Graph

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def wan(comfy):
    files = full_size.write_wan(comfy.base_dir / "models")
    return lambda mode=None, frames=33: full_size.graph(
        files, 832, 480, frames, mode and {"mode": mode}, holding=None
    )


def two_3090s(host=None):
    return described("24gb-and-12gb", host, name="NVIDIA GeForce RTX 3090", total_mb=24576, free_mb=24200)


def idle(found):
    return [each["message"] for each in found["warnings"] if each["code"] == "idle_device"]


def test_without_a_policy_the_main_card_computes_and_the_plan_offers_the_other(wan):
    machine = described("24gb-and-12gb")
    found = advised_plan(wan(), machine)
    assert {each["device"] for each in found["components"]} == {machine["gpus"][0]["uuid"]}
    (message,) = idle(found)
    assert "Connect a Policy with mode auto" in message and "That saves about" in message
    applied = Graph()
    applied.prompt = changed(wan().prompt, [Change(**each) for each in found["advice"][0]["changes"]])
    after = advised_plan(applied, machine)
    assert after["seconds"] < 0.5 * found["seconds"] and after["verdict"] == "fits" and not idle(after)


def test_a_hidden_card_that_would_help_gets_the_flag(wan):
    machine = described("24gb-and-12gb")
    machine["gpus"][1]["device"] = None
    found = advised_plan(wan(), machine)
    (message,) = idle(found)
    assert "RTX 3090 is hidden" in message and "--cuda-device all" in message and "saves about" in message
    assert found["advice"] == []


def test_a_card_that_would_not_help_is_not_mentioned(wan):
    machine = two_3090s()
    machine["gpus"][1] |= {"name": "NVIDIA GeForce GTX 1650", "total_mb": 4096, "free_mb": 4000}
    assert not idle(advised_plan(wan(), machine))


def test_on_equal_cards_both_conditions_at_once_take_little_over_half_the_time(wan):
    alone, both = (stage(plan(wan(mode), machine=two_3090s()), "sample") for mode in ("auto", "parallel"))
    assert (alone["card_use"], both["card_use"]) == (None, "parallel")
    assert 0.5 <= both["seconds"] / alone["seconds"] <= 0.55
    assert advised_plan(wan("auto"), two_3090s())["advice"][0]["changes"][0]["value"] == "parallel"


def test_auto_splits_a_model_that_one_card_would_wait_for(comfy):
    graph = full_size.graph(
        full_size.write_flux(comfy.base_dir / "models"), 512, 512, 1, {"mode": "auto"}, holding=None
    )
    machine = described("24gb-and-12gb", name="NVIDIA GeForce RTX 4080", total_mb=16384, free_mb=16000)
    machine["gpus"][1] |= {"name": "NVIDIA GeForce RTX 4080", "total_mb": 16384, "free_mb": 16000}
    found = plan(graph, machine=machine)
    sample, alone = stage(found, "sample"), plan(graph, machine={**machine, "gpus": machine["gpus"][:1]})
    assert (sample["card_use"], sample["streamed_mb"], codes(found["warnings"])) == ("split", 0, [])
    assert sample["seconds"] < 0.95 * stage(alone, "sample")["seconds"]
    assert all("devices" not in each for each in alone["components"])

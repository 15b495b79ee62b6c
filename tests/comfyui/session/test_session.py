"""A run begins and ends once, the caches can be emptied, and ComfyUI is left as it was found."""

import gc
import threading
import weakref

import comfy.model_management as management
import pytest
import torch
from aiohttp.test_utils import make_mocked_request

from comfyui_stagehand.placement.comfyui.build import twins
from comfyui_stagehand.placement.comfyui.estimate import traces
from comfyui_stagehand.placement.comfyui.session.proxies import EvictionProxy
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from harness import call
from jobs import DISK, RESIDENT, Job, held_bytes, vram
from plans import plan, stage


@pytest.fixture
def own_caches(monkeypatch):
    """Empty ones, and the suite's are spared."""
    monkeypatch.setattr(SESSION.caches, "_caches", {})
    return SESSION.caches._caches


def cached(cache_id):
    return list(SESSION.caches[cache_id]._values.values())


def listed_proxies():
    listed = (loaded.model for loaded in management.current_loaded_models)
    return sorted(str(each.load_device) for each in listed if isinstance(each, EvictionProxy))


@pytest.mark.cpu_only
def test_a_run_begins_before_its_first_node_and_has_ended_when_the_queue_is_empty(comfy, caplog):
    job, seen = Job("wan", DISK, limit={"ram_gb": 20}), []
    latent = call(job.graph, job.empty_latent(), lambda latent: seen.append(SESSION.run) or latent)
    comfy.run(*job.each_step(lambda: seen.append(SESSION.run)).latent(latent=latent))
    first, *others = seen
    assert first.prompt_id == comfy.prompt_id and first.limit.ram_bytes == 20 << 30
    assert others and all(run is first for run in others)
    assert SESSION.run is None and caplog.text.count(f"peak memory of run {comfy.prompt_id}") == 1


@pytest.mark.cpu_only
def test_planning_another_graph_in_the_middle_of_a_run_changes_neither_the_run_nor_its_limit(comfy):
    def plan_another():
        before = SESSION.run, SESSION.ledger.limit
        thread = threading.Thread(target=plan, args=Job("wan", DISK, limit={"ram_gb": 1}).latent())
        thread.start()
        thread.join()
        unchanged.append((SESSION.run, SESSION.ledger.limit) == before)

    unchanged = []
    comfy.run(*Job("wan", DISK, limit={"ram_gb": 20}).each_step(plan_another).latent(steps=1))
    assert unchanged == [True]


@pytest.mark.cpu_only
@pytest.mark.parametrize("scope", ["upstream", "all"])
def test_a_release_frees_the_twins_and_with_all_empties_every_cache(comfy, own_caches, scope):
    job = Job("wan", RESIDENT)
    latent = job.sample()
    expected = comfy.digest(job.graph, latent)
    modules = [weakref.ref(built.module) for built in cached(twins._TWINS)]
    assert comfy.digest(job.graph, job.graph.add("StagehandRelease", value=latent, scope=scope)) == expected
    assert (own_caches == {}) == (scope == "all")
    gc.collect()
    assert modules and [each() for each in modules] == [None] * len(modules)
    assert comfy.digest(*job.each_step(int).latent()) == expected


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("request_line", "empties"), [("POST /free", True), ("POST /api/free", True), ("POST /prompt", False)]
)
def test_free_empties_the_caches_though_no_model_is_loaded(comfy, own_caches, request_line, empties):
    plan(*Job("wan", DISK).latent())
    assert cached(twins._TWINS) and cached(traces._TRACES)
    for handler in comfy._server.app.on_response_prepare:
        comfy.wait_for(handler(make_mocked_request(*request_line.split()), None))
    assert (own_caches == {}) == empties


@pytest.mark.parametrize("devices", ["disk second disk cuda", "disk disk disk second", "disk disk disk cpu"])
def test_a_model_that_holds_nothing_after_its_run_leaves_no_proxy_in_comfyuis_list(comfy, machine, devices):
    during = []
    comfy.run(*Job("wan", vram(devices)).each_step(lambda: during.append(listed_proxies())).latent())
    assert during and all(during) and listed_proxies() == []


def test_a_proxy_stays_while_its_model_holds_a_second_card_and_goes_with_that_memory(comfy, machine):
    comfy.run(*Job("wan", vram("second second disk cuda")).latent())
    assert held_bytes()["cuda:1"] and listed_proxies() == ["cuda:0", "cuda:1"]
    with torch.inference_mode():
        management.free_memory(machine.cards[1].capacity, torch.device("cuda:1"))
    assert "cuda:1" not in held_bytes() and "cuda:1" not in listed_proxies()
    with torch.inference_mode():
        SESSION.release(None)
    assert listed_proxies() == []


@pytest.mark.cpu_only
def test_an_analysis_neither_takes_nor_hides_a_cancel(comfy, own_caches):
    def watch():
        while not done.wait(0.0005):
            seen.add(management.processing_interrupted())

    seen, done = set(), threading.Event()
    management.interrupt_current_processing()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        found = plan(*Job("wan", DISK).picture())
    finally:
        done.set()
        watcher.join()
        seen.add(management.processing_interrupted())
        management.interrupt_current_processing(False)
    assert seen == {True}
    assert [stage(found, kind)["estimate"] for kind in ("sample", "decode")] == ["traced", "traced"]

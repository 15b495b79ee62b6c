"""An analysis ends in time, stops when it is not wanted, and gives way to a run."""

import asyncio
import itertools
import json
import threading
import time
from types import SimpleNamespace

import pytest
from aiohttp import ClientSession, web

from comfyui_stagehand.nodes import routes
from comfyui_stagehand.placement import pacing
from comfyui_stagehand.placement.comfyui.estimate import traces
from comfyui_stagehand.placement.comfyui.session.analyzer_thread import AnalyzerThread
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.pacing import Pace, current_pace
from comfyui_stagehand.placement.tracing.weightless import apart
from jobs import DISK, Job
from plans import advised_plan, codes, described, plan, stage

pytestmark = pytest.mark.cpu_only

SMALL_CARD = described("one-24gb", total_mb=1400, free_mb=1400)


def long_video():
    job = Job("wan", DISK)
    latent = job.graph.add("EmptyHunyuanLatentVideo", width=2048, height=2048, length=17, batch_size=1)
    job.graph.add("TestbedDigest", value=job.sample(latent=latent))
    return job.graph


def test_past_the_deadline_a_stage_has_a_formula_and_asking_again_goes_on(comfy, monkeypatch):
    SESSION.caches._caches.pop(traces._TRACES, None)
    answers = []
    while not answers or "out_of_time" in codes(answers[-1]["warnings"]):
        ticks = itertools.count()  # one for each operation of a trace
        monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=ticks.__next__))
        with Pace(deadline=2500 * len(answers)).kept():
            answers.append(plan(long_video(), machine=SMALL_CARD))
    *late, last = answers
    assert stage(late[0], "sample")["estimate"] == "formula" and len(late) >= 2
    assert {(each["verdict"], each["valid"]) for each in late} == {("unknown", True)}
    assert last == plan(long_video(), machine=SMALL_CARD) and stage(last, "sample")["way"] == "sliced"


def test_advice_that_there_is_no_time_for_is_said_to_be_missing(comfy):
    graph = long_video()
    next(each for each in graph.prompt.values() if "steps" in each["inputs"])["inputs"]["slicing"] = "never"
    verdict = plan(graph, machine=SMALL_CARD)["verdict"]
    with Pace(deadline=0).kept():
        found = advised_plan(graph, SMALL_CARD)
    assert (found["verdict"], found["advice"]) == (verdict, []) and "out_of_time" in codes(found["warnings"])


def test_a_late_plan_never_stops_the_run(comfy, monkeypatch):
    monkeypatch.setattr(SESSION.analyzer, "seconds", 0)
    job = Job("wan", DISK)
    latent = job.graph.add("EmptyHunyuanLatentVideo", width=16, height=176, length=1, batch_size=1)
    assert comfy.run(*job.latent(latent=latent))["samples"].isfinite().all()


class Endless:
    """An analysis that holds the traces' lock until it is let finish."""

    def __init__(self):
        self.begun, self.ended, self.may_finish = threading.Event(), threading.Event(), False

    def __call__(self, *args):
        try:
            with apart():
                self.begun.set()
                give_up = time.monotonic() + 60
                while not self.may_finish:
                    current_pace().check()
                    assert time.monotonic() < give_up
                    time.sleep(0.005)
            return {"done": True}
        finally:
            self.ended.set()


def take_the_lock():
    with apart():
        return "run"


@pytest.mark.parametrize("needs", ["the thread", "a trace"])
def test_a_run_goes_before_the_editors_analyses_which_then_finish(comfy, needs):
    async def scene():
        thread, endless = AnalyzerThread(), Endless()
        editors = [asyncio.ensure_future(thread.for_client(endless, bool)) for _ in range(5)]
        await asyncio.to_thread(endless.begun.wait)
        run = await (thread.for_run if needs == "the thread" else asyncio.to_thread)(take_the_lock)
        assert run == "run" and not any(each.done() for each in editors)
        endless.may_finish = True
        return await asyncio.gather(*editors)

    assert comfy.wait_for(scene()) == [{"done": True}] * 5


def test_an_analysis_leaves_no_thread_that_could_keep_openmp_workers(comfy):
    thread = AnalyzerThread()
    assert not comfy.wait_for(thread.for_run(threading.current_thread)).is_alive()
    assert not comfy.wait_for(thread.for_client(threading.current_thread, bool)).is_alive()


async def served(scene):
    app = web.Application()
    app.router.add_post("/", routes._analyze)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as session:
            return await scene(session)
    finally:
        await runner.cleanup()


def test_an_analysis_stops_when_its_client_leaves(comfy, monkeypatch):
    monkeypatch.setattr(routes, "_analysis", endless := Endless())

    async def scene(session):
        request = asyncio.ensure_future(session.post("/", data="{}"))
        await asyncio.to_thread(endless.begun.wait)
        request.cancel()
        return await asyncio.to_thread(endless.ended.wait, 30)

    assert comfy.wait_for(served(scene))


@pytest.mark.falls_back
def test_an_internal_error_answers_500_and_bad_input_400(comfy, monkeypatch):
    monkeypatch.setattr(routes, "analyze", lambda *args: 1 / 0)

    async def scene(session):
        answers = [await session.post("/", data=body) for body in (json.dumps({"prompt": {}}), "{")]
        return [(each.status, "ZeroDivisionError" in (await each.json())["error"]) for each in answers]

    assert comfy.wait_for(served(scene)) == [(500, True), (400, False)]

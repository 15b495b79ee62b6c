"""The host refuses memory, as Windows does at its commit limit. Weights fall back to their file."""

import threading

import pytest
import torch

from comfyui_stagehand.placement.comfyui.session import learning, run, stages
from comfyui_stagehand.placement.devices import commit_limit
from comfyui_stagehand.placement.runtime import host_memory
from comfyui_stagehand.placement.runtime.residency import Residency
from comfyui_stagehand.placement.units import MIB
from harness import Failed, call
from jobs import DISK, RAM, STOCK, Job, held_bytes, vram
from testbed import models

ERRORS = {
    "torch": lambda: RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 1 bytes."),
    "python": MemoryError,
    "c++": lambda: RuntimeError("bad allocation"),
}


class Host:
    """Refuses the pack's next `refusals` buffers, once it has given `grants`."""

    def __init__(self, monkeypatch):
        self.grants, self.refusals, self.refused, self.error = 0, 0, 0, ERRORS["torch"]
        for name in ("_map", "allocate_briefly"):
            monkeypatch.setattr(host_memory, name, self._guarded(getattr(host_memory, name)))

    def refuse(self, refusals, grants=0):
        self.refusals, self.grants = refusals, grants

    def _guarded(self, allocate):
        def guarded(size_bytes):
            self.grants -= 1
            if self.grants < 0 < self.refusals:
                self.refusals, self.refused = self.refusals - 1, self.refused + 1
                raise self.error()
            return allocate(size_bytes)

        return guarded


@pytest.fixture
def host(monkeypatch):
    return Host(monkeypatch)


def when_sampled(job, function):
    def add_callback(model):
        model = model.clone()
        model.add_callback("on_cleanup", lambda _: function())
        return model

    job.model = call(job.graph, job.model, add_callback)[0]
    return job


@pytest.mark.parametrize("error", ERRORS)
def test_a_refusal_while_offloading_keeps_the_finished_sample(comfy, host, caplog, error):
    expected, host.error = comfy.reference(*Job("wan", STOCK).latent()), ERRORS[error]
    job = when_sampled(Job("wan", vram("cpu disk disk cuda")), lambda: host.refuse(1000, grants=5))
    assert comfy.digest(*job.latent()) == expected
    assert host.refused and held_bytes() == {} and "the system refused memory" in caplog.text


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.usefixtures("merging_order")
def test_a_refusal_while_loading_streams_the_rest_from_the_file(comfy, host, has_lora):
    expected, held = comfy.reference(*Job("wan", STOCK).with_lora(has_lora).latent()), []
    host.refuse(1, grants=20)
    job = Job("wan", RAM).with_lora(has_lora).each_step(lambda: held.append(held_bytes().get("cpu", 0)))
    assert comfy.digest(*job.latent()) == expected
    assert host.refused and held[0] < MIB


@pytest.mark.parametrize("stage", ["encode", "sample", "decode"])
def test_a_pass_that_is_refused_memory_is_repeated_with_the_weights_out_of_ram(comfy, stage):
    expected, refused = comfy.reference(*Job("sd15", STOCK).picture()), []
    name = {"encode": "CLIPMLP", "sample": "ResBlock", "decode": "ResnetBlock"}[stage]

    def refuse_once(module, args):
        if type(module).__name__ == name and type(args[0]) is torch.Tensor and args[0].isfinite().all():
            refused.append(held_bytes().get("cpu", 0))
            if len(refused) == 1:
                raise ERRORS["torch"]()

    with torch.nn.modules.module.register_module_forward_pre_hook(refuse_once):
        assert comfy.digest(*Job("sd15", RAM).picture()) == expected
    assert refused[1] < refused[0]


def test_a_host_that_gives_nothing_is_named_with_the_way_out_and_the_next_run_works(comfy, host):
    expected = comfy.reference(*Job("wan", STOCK).latent())
    host.refuse(1 << 30)
    with pytest.raises(Failed, match=r"The system refused memory for .* enlarge the page file"):
        comfy.run(*Job("wan", DISK).latent())
    host.refuse(0)
    assert comfy.digest(*Job("wan", DISK).latent()) == expected


def test_a_card_that_gives_way_drops_what_ram_refuses(comfy, card, host):
    comfy.run(*Job("wan", vram("cuda cpu cuda cuda")).latent())
    (model,) = (each for each in stages.SESSION.ledger.models if models.WAN in each.title)
    host.refuse(1000)
    assert model.give_way(card.device, float("inf")) and host.refused and held_bytes() == {}


def test_threads_that_only_watch_may_be_refused(comfy, monkeypatch):
    expected, start, refused = comfy.reference(*Job("wan", STOCK).picture()), threading.Thread.start, set()

    def start_unless_optional(thread):
        if thread.name in ("stagehand-meter", "stagehand-read-ahead"):
            refused.add(thread.name)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_optional)
    assert comfy.digest(*Job("wan", RAM).picture()) == expected and len(refused) == 2


@pytest.mark.falls_back
@pytest.mark.mainly("gpu")
@pytest.mark.parametrize(
    ("owner", "name"),
    [(Residency, "offload"), (Residency, "end_pass"), (run.OpenStage, "close"), (learning, "samples_of")],
)
def test_nothing_that_fails_after_a_stages_work_costs_its_result(comfy, monkeypatch, caplog, owner, name):
    expected, sound = comfy.reference(*Job("wan", STOCK).latent()), getattr(owner, name)

    def fail(*args, **kwargs):
        sound(*args, **kwargs)
        raise ValueError("planted")

    with monkeypatch.context() as patches:
        patches.setattr(owner, name, fail)
        assert comfy.digest(*Job("wan", RAM).latent()) == expected
    assert "failed, and the run goes on" in caplog.text and "planted" in caplog.text


@pytest.mark.cpu_only
def test_the_commit_limit_keeps_weights_in_their_file_and_is_named_in_a_refusal(comfy, monkeypatch):
    held = []
    monkeypatch.setattr(commit_limit, "free_bytes", lambda: 200 * MIB)
    job = Job("wan", vram("disk disk cpu cuda"), models.WAN_MEDIUM)
    comfy.run(*job.each_step(lambda: held.append(held_bytes()["cpu"])).latent())
    assert held[0] < 16 * MIB
    with pytest.raises(Failed, match="enlarge the page file"):
        comfy.run(*Job("wan", vram("cpu cpu cpu cuda"), models.WAN_MEDIUM).latent())

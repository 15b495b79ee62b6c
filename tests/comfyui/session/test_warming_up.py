"""A card loads its kernels during their first use, and that time is no part of its rates."""

from types import SimpleNamespace

import pytest
from comfy.ldm.wan.model import WanModel
from comfy.ldm.wan.vae import WanVAE

from comfyui_stagehand.placement.comfyui.session import learning
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from jobs import RESIDENT, Job


@pytest.fixture
def slow_calls(monkeypatch):
    """Makes a method's calls on the card take those seconds, by a clock that otherwise stands still."""
    now = [0.0]
    monkeypatch.setattr(learning, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def slow(owner, name, seconds):
        method, left = getattr(owner, name), iter(seconds)

        def timed(model, x, *args, **kwargs):
            now[0] += next(left) if x.is_cuda and x.shape[-1] > 1 else 0  # not a trace or a probe
            return method(model, x, *args, **kwargs)

        monkeypatch.setattr(owner, name, timed)

    return slow


def learnt_seconds(kind):
    return [each.seconds for key, each in SESSION.rates.book.samples.items() if key.endswith(f"/{kind}")]


def test_a_samplers_first_step_is_left_out(comfy, machine, slow_calls):
    slow_calls(WanModel, "forward", [100, 1, 1])
    comfy.run(*Job("wan", RESIDENT).latent(steps=3))
    assert learnt_seconds("sample") == [pytest.approx(2, abs=0.1)]


@pytest.mark.parametrize(("first_s", "learnt_s"), [(2, 1), (8, 8 / 2 + 1)])
def test_a_first_decode_counts_only_if_it_is_long(comfy, machine, slow_calls, first_s, learnt_s):
    settings = {**RESIDENT, "computation_dtype": "float32"}  # so that the sampler's rate serves meanwhile
    slow_calls(WanModel, "forward", [1] * 4)
    slow_calls(WanVAE, "decode", [first_s, 1])
    for seed in (1, 2):
        comfy.run(*Job("wan", settings).picture(seed=seed))
    assert learnt_seconds("decode") == [pytest.approx(learnt_s, abs=0.1)]

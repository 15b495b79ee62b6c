"""A trace that leaves out repeated blocks or most of a video says what the full one does."""

from dataclasses import replace

import pytest
import torch

from comfyui_stagehand.placement.comfyui.analysis import stand_ins
from comfyui_stagehand.placement.comfyui.analysis.analyzer import analyze
from comfyui_stagehand.placement.comfyui.estimate import traces, vae_ways
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.devices import machine_json
from comfyui_stagehand.placement.tracing import repeated_blocks
from comfyui_stagehand.placement.tracing.kernels import Kernels
from comfyui_stagehand.placement.tracing.tracer import Tracer
from jobs import Job
from plans import described
from testbed import architectures, models
from testbed.random_weights import write_sparse

pytestmark = pytest.mark.cpu_only


def ways_of(job, output):
    """Those of the last stage, traced anew."""
    SESSION.caches._caches.pop(traces._TRACES, None)
    job.graph.add("TestbedDigest", value=output)
    found = analyze(job.graph.prompt, machine_json.from_json(described("one-24gb"))).plan
    return list(found.stages[-1].footprint.ways)


@pytest.mark.parametrize("family", ["wan", "flux"])
def test_every_way_to_sample_is_the_same_without_the_repeated_blocks(comfy, monkeypatch, family):
    shapes = architectures.wan(128, 256, 7) if family == "wan" else architectures.flux(1, 7)
    write_sparse(
        comfy.scratch("diffusion_models", "deep.safetensors"), models.in_dtype(shapes, torch.bfloat16)
    )
    job = Job(family, None, "deep.safetensors")
    latent = job.sample(latent=job.graph.add("EmptyLatentImage", width=512, height=512, batch_size=1))
    repeats, repeat = [], Tracer.repeat
    monkeypatch.setattr(Tracer, "repeat", lambda *args: repeats.append(repeat(*args)))
    shortened = ways_of(job, latent)
    assert len(repeats) >= 3 * 6

    monkeypatch.setattr(repeated_blocks, "_LEAST_BLOCKS", 1000)
    assert len(shortened) > 10
    for short, full in zip(shortened, ways_of(job, latent), strict=True):
        assert replace(short, layers=full.layers, spills=full.spills) == full
        # The last block may have taken a little less than the others.
        assert short.layers == {name: peak.or_more(short.layers[name]) for name, peak in full.layers.items()}
        assert [x for each in short.spills for x in each] == pytest.approx(
            [x for each in full.spills for x in each]
        )


class Row(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(8, 8)) for _ in range(9))
        self.side, self.between = torch.nn.Linear(8, 8), between

    def forward(self, x):
        kept = []
        for number, block in enumerate(self.blocks):
            x = block(x)
            if number == 6 and (x := self.between(self, x, kept)) is None:
                break


@pytest.mark.parametrize(
    "between",
    [
        lambda model, x, kept: model.side(x),
        lambda model, x, kept: kept.append(x.clone()) or x,
        lambda model, x, kept: x.view(2, -1, 8),
        lambda model, x, kept: None,
    ],
    ids=["a layer", "a kept tensor", "another shape", "an early end"],
)
def test_whatever_happens_between_blocks_that_were_left_out_is_noticed(between):
    model = Row(between)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    with pytest.raises(repeated_blocks.NotRepeating):
        Tracer(Kernels.GPU).run(layers, lambda: model(torch.zeros(10_000, 8)), model)


@pytest.mark.parametrize("node", ["StagehandVAEDecode", "StagehandVAEEncode"])
def test_a_long_video_is_planned_from_its_first_frames(comfy, monkeypatch, node):
    job = Job("wan", None)
    if node == "StagehandVAEDecode":
        given = {"samples": job.graph.add("TestbedLatent", shape="1 16 17 16 16")}
    else:
        given = {"pixels": job.graph.add("EmptyImage", width=128, height=128, batch_size=65, color=0)}
    output = job.graph.add(node, vae=job.vae, **given)
    shortened = ways_of(job, output)
    exact = lambda *args, will_run: replace(vae_ways.VaePass(*args), will_run=True)  # noqa: E731
    monkeypatch.setattr(stand_ins, "VaePass", exact)
    full = ways_of(job, output)
    assert len(shortened[0].calls) < len(full[0].calls) / 2
    for short, whole in zip(shortened, full, strict=True):
        assert (short.way, short.piece_size, short.result_bytes) == (
            whole.way,
            whole.piece_size,
            whole.result_bytes,
        )
        assert short.peak.padded_bytes == pytest.approx(whole.peak.padded_bytes, rel=0.05)
        assert short.operations == pytest.approx(whole.operations, rel=0.2)

"""The staged VAE nodes and their inputs."""

import pytest
import torch

from comfyui_stagehand.placement.units import GIB
from harness import Failed, Refused, call
from jobs import DISK, RESIDENT, STOCK, Job, add_loader, held_bytes, staged_models, vram
from testbed import models
from testbed.graphs import Graph
from testbed.testbed_nodes import digest
from vae_passes import decoding, last, losing, on_card


@pytest.mark.parametrize("tiling", ["auto", "never", "always"])
@pytest.mark.mainly("cpu")
def test_vae_encode_and_decode(comfy, tiling):
    def build(settings):
        job = Job("wan", settings)
        pixels = job.graph.add("EmptyImage", width=48, height=32, batch_size=5, color=0x336699)
        names, extra = ("StagehandVAEEncode", "StagehandVAEDecode"), {"tiling": tiling}
        if settings == STOCK:
            tiles = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
            suffix, extra = ("Tiled", tiles) if tiling == "always" else ("", {})
            names = (f"VAEEncode{suffix}", f"VAEDecode{suffix}")
        latent = job.graph.add(names[0], pixels=pixels, vae=job.vae, **extra)
        return job.graph, latent, job.graph.add(names[1], samples=latent, vae=job.vae, **extra)

    expected = comfy.reference(*build(STOCK))
    assert comfy.digest(*build(DISK)) == expected


def test_a_vae_pass_can_move_to_another_card(comfy, machine):
    expected = comfy.reference(*Job("wan", STOCK).picture())
    job = Job("wan", RESIDENT)
    latent = job.sample()
    machine.cards[1].reset_peak()
    decoded = job.graph.add("StagehandVAEDecode", samples=latent, vae=job.vae, device=machine.cards[1].uuid)
    assert comfy.digest(job.graph, latent, decoded) == expected
    assert "cuda:1" not in held_bytes() and machine.cards[1].peak > machine.cards[1].used
    assert (
        comfy.digest(job.graph, latent, job.graph.add("VAEDecode", samples=latent, vae=job.vae)) == expected
    )


@pytest.mark.mainly("cpu")
def test_audio_decode_with_weight_norm(comfy):
    models.write_audio_vae(comfy.scratch("vae", "audio.safetensors"))

    def run(staged):
        graph = Graph()
        noise = {"samples": torch.randn(1, 64, 1, generator=torch.Generator().manual_seed(0))}
        latent = call(graph, graph.add("EmptyLatentAudio", seconds=1.0, batch_size=1), lambda _: noise)
        vae = (
            add_loader(graph, ["audio.safetensors"], DISK)[2]
            if staged
            else graph.add("VAELoader", vae_name="audio.safetensors")
        )
        return comfy.run(
            graph,
            graph.add("StagehandVAEDecodeAudio" if staged else "VAEDecodeAudio", samples=latent, vae=vae),
        )

    stock, staged = run(False), run(True)
    assert digest(staged) == digest(stock) and digest(stock)["finite"] and stock["waveform"].std() > 0
    assert staged["sample_rate"] == stock["sample_rate"]


def test_tiling_never_is_refused_before_sampling_or_named_when_it_fails(comfy, card):
    job = Job("wan", DISK, limit=on_card(0))
    latent = job.sample(
        latent=job.graph.add("EmptyHunyuanLatentVideo", width=2048, height=2048, length=1, batch_size=1)
    )
    with pytest.raises(Refused, match=r"Decoding 2048.2048 needs at least .* Set tiling to auto"):
        comfy.run(job.graph, job.graph.add("StagehandVAEDecode", samples=latent, vae=job.vae, tiling="never"))
    assert not staged_models()
    for file, shape in ((models.FLUX_VAE, "1 16 24 16"), (models.WAN_VAE, "1 16 2 45 23")):
        card.capacity = 4 * GIB
        with pytest.raises(Failed, match="Set tiling to auto"):
            comfy.run(*decoding(file, shape, change=lambda vae: losing(card, 8, vae), tiling="never"))


@pytest.mark.cpu_only
def test_tile_sizes_give_exactly_stocks_tiles(comfy):
    sizes = {"tile_size": 64, "overlap": 16, "temporal_size": 12, "temporal_overlap": 4}
    expected = comfy.reference(
        *decoding(models.WAN_VAE, "1 16 4 11 4", STOCK, node="VAEDecodeTiled", **sizes)
    )
    assert comfy.digest(*decoding(models.WAN_VAE, "1 16 4 11 4", **sizes)) == expected
    assert last(comfy)["way"] == "tiled"
    assert comfy.digest(*decoding(models.WAN_VAE, "1 16 4 11 4")) != expected


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("inputs", "words"),
    [({"tiling": "never", "tile_size": 256}, "tile_size asks for tiles"), ({"tile_size": 8}, "at least 64")],
)
def test_tile_sizes_that_cannot_be_followed(comfy, inputs, words):
    with pytest.raises(Refused, match=words):
        comfy.run(*decoding(models.WAN_VAE, "1 16 1 4 4", **inputs))


@pytest.mark.cpu_only
@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("family", "file", "words"),
    [
        (
            "sd15",
            models.FLUX_VAE,
            "picture latent with 4 channels, but flux_vae.safetensors decodes picture latents with 16",
        ),
        (
            "flux",
            models.WAN_VAE,
            "picture latent with 16 channels, but wan_vae.safetensors decodes video latents",
        ),
    ],
)
def test_a_latent_of_another_model_is_named_before_sampling(comfy, family, file, words):
    job = Job(family, DISK)
    job.vae = add_loader(job.graph, [file])[2]
    with pytest.raises(Refused, match=words):
        comfy.run(*job.picture())
    assert not staged_models()
    hidden = call(job.graph, job.graph.add("TestbedLatent", shape="1 5 4 4"), dict)
    with pytest.raises(Failed, match="Use the VAE that belongs"):
        comfy.run(job.graph, job.graph.add("VAEDecode", samples=hidden, vae=job.vae))


def test_another_device_for_the_decode_does_not_resample(comfy, machine):
    steps = []
    job = Job("wan", vram("disk disk disk cuda", "disk disk disk float32")).each_step(lambda: steps.append(1))
    latent, used = job.sample(), []
    for device in ("auto", "second", "cpu"):
        comfy.digest(
            job.graph, job.graph.add("StagehandVAEDecode", samples=latent, vae=job.vae, device=device)
        )
        used.append(set(last(comfy)["measured_mb"]) - {"cpu"})
    assert used == [{machine.cards[0].uuid}, {machine.cards[1].uuid}, set()] and len(steps) == 2

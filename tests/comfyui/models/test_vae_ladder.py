"""The ladder of a VAE pass: whole, after evicting, by item, in bands, in tiles."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from comfyui_stagehand.placement.comfyui.estimate.vae_ways import Piece
from comfyui_stagehand.placement.comfyui.models.vae_pieces import PieceByPiece
from comfyui_stagehand.placement.planning import budget
from comfyui_stagehand.placement.runtime.stream import Stream
from comfyui_stagehand.placement.units import GIB, MIB
from harness import Failed, call
from jobs import DISK, RESIDENT, STOCK, Job, add_loader, held_bytes
from plans import codes, described, plan, stage
from testbed import models
from testbed.graphs import Graph
from testbed.testbed_nodes import digest, psnr
from vae_passes import FIXED_MIB, decoding, last, losing, on_card, whole_mib

FLOAT32 = {**DISK, "computation_dtype": "float32"}


@pytest.mark.parametrize(
    ("settings", "decode"),
    [(RESIDENT, "VAEDecode"), (STOCK, "StagehandVAEDecode")],
    ids=["own_model", "comfyuis_model"],
)
def test_a_resident_model_gives_way_and_the_decode_is_whole(comfy, card, monkeypatch, settings, decode):
    monkeypatch.setattr(budget, "_LITTLE_BYTES", 0)  # so that this small decode is weighed as a large one is

    def build(settings, vae_settings, seed):
        job = Job("wan", settings, models.WAN_MEDIUM, staged_nodes=False)
        vae = job.load(vae_settings)[2]
        large = call(
            job.graph,
            job.graph.add("TestbedLatent", shape="1 16 1 40 40"),
            dict,
            after=job.sample(seed, steps=1),
        )
        return job.graph, job.graph.add(decode, samples=large, vae=vae), job.sample(seed + 1, steps=1)

    graph, picture, following = build(STOCK, STOCK, 1)
    expected = comfy.reference(graph, picture), comfy.reference(graph, following)
    needed = stage(plan(*decoding(models.WAN_VAE, "1 16 1 40 40")), "decode")["peak_mb"][card.uuid] * MIB
    card.capacity = int(GIB + needed + 140 * MIB)  # half of the model fits beside it

    graph, picture, following = build(settings, DISK, 1)
    assert comfy.digest(graph, picture) == expected[0]
    assert (last(comfy)["way"], last(comfy)["out_of_memory"]) == ("whole", 0)
    if settings != STOCK:
        assert 0 < held_bytes(models.WAN_MEDIUM)["cuda:0"] < 141 * MIB
    card.capacity = 4 * GIB
    assert comfy.digest(graph, following) == expected[1]


def test_a_batch_is_split_before_the_picture_is(comfy, card):
    batch = partial(decoding, models.WAN_VAE, "3 16 1 16 16", FLOAT32)
    expected, job = comfy.run(*batch()), batch(on_card(whole_mib(*batch()) * 0.7))
    assert stage(plan(*job), "decode")["way"] == "split"
    assert psnr(comfy.run(*job), expected) > 90 and last(comfy)["way"] == "split"


@pytest.mark.parametrize(
    ("file", "shape"), [(models.FLUX_VAE, "1 16 27 7"), (models.WAN_VAE, "1 16 2 45 13")]
)
def test_bands_at_half_the_memory_leave_the_picture_as_it_is(comfy, card, file, shape):
    whole = decoding(file, shape, FLOAT32)
    expected, whole_peak = comfy.run(*whole), last(comfy)["measured_mb"][card.uuid]
    job = decoding(file, shape, FLOAT32, on_card(whole_mib(*whole) * 0.4))
    planned, found, ran = stage(plan(*job), "decode"), comfy.run(*job), last(comfy)
    assert planned["way"] == ran["way"] == "banded" and planned["tiled"] and ran["tiled"]
    assert ran["measured_mb"][card.uuid] < whole_peak / 2
    assert psnr(found, expected) > 90 and expected.std() > 0.05


@pytest.mark.parametrize(
    ("file", "shape"), [(models.FLUX_VAE, "1 16 27 7"), (models.WAN_VAE, "1 16 2 45 13")]
)
def test_bands_have_their_streamed_weights_read_ahead(comfy, card, monkeypatch, file, shape):
    whole = decoding(file, shape, FLOAT32)
    expected, ahead, acquire = comfy.run(*whole), [], Stream.acquire
    job = decoding(file, shape, FLOAT32, on_card(whole_mib(*whole) * 0.5))

    def spy(stream, name):
        if name in stream._missing:  # the arena has only what the bands leave of the limit
            ahead.append(name in stream._ahead)
        return acquire(stream, name)

    monkeypatch.setattr(Stream, "acquire", spy)
    assert psnr(comfy.run(*job), expected) > 90 and last(comfy)["way"] == "banded"
    assert len(ahead) > 30 and sum(ahead) > 0.8 * len(ahead)  # the end of a loop of bands is not foreseen


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "least_mib", "most_mib"),
    # InvokeAI measured the first range. Without cuDNN an H100 took 5,871 MiB of tensors, in a pool of 7,808.
    [("NVIDIA GeForce RTX 4090", 3200, 4600), ("AMD Radeon RX 7900 XTX", 7400, 8200)],
)
def test_a_1024_decode_is_planned_as_cards_take_it(comfy, name, least_mib, most_mib):
    job = decoding(models.FLUX_VAE, "1 16 128 128", RESIDENT)
    machine = described("one-24gb", name=name)
    parts = stage(plan(*job, machine=machine), "decode")["parts_mb"][machine["gpus"][0]["uuid"]]
    assert least_mib < parts["working"] + parts["allowance"] < most_mib


def test_this_machines_plan_follows_torchs_switch_for_cudnn(comfy, card):
    job = decoding(models.FLUX_VAE, "1 16 128 128", RESIDENT)
    with_cudnn = whole_mib(*job)
    with torch.backends.cudnn.flags(enabled=False):
        assert whole_mib(*job) > 1.5 * with_cudnn


def encoding(limit=None, change=None):
    graph, decoded = decoding(models.WAN_VAE, "1 16 2 33 9", FLOAT32, limit, change)
    generator = torch.Generator().manual_seed(0)
    frames = graph.add("EmptyImage", width=75, height=267, batch_size=5, color=0)
    noise = call(graph, frames, lambda frames: torch.rand(frames.shape, generator=generator))
    vae = graph.prompt[decoded.id]["inputs"]["vae"]
    return [(graph, graph.add("StagehandVAEEncode", pixels=each, vae=vae)) for each in (frames, noise)]


def test_an_encode_works_in_bands_too(comfy, card):
    blank, noise = encoding()
    expected, found = comfy.run(*noise), comfy.run(*encoding(on_card(whole_mib(*blank) * 0.6))[1])
    assert last(comfy)["way"] == "banded"
    torch.testing.assert_close(found["samples"], expected["samples"], atol=1e-4, rtol=0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_limit_on_ram_brings_bands_too(comfy, dtype):
    settings, shape = {**DISK, "computation_dtype": dtype}, "1 16 1 101 77"
    expected = comfy.run(*decoding(models.WAN_VAE, shape, FLOAT32))
    comfy.reset()
    found = comfy.run(*decoding(models.WAN_VAE, shape, settings, {"ram_gb": 0.25}))
    assert last(comfy)["way"] == "banded" and not last(comfy)["overrun_mb"]
    assert psnr(found, expected) > (90 if dtype == "float32" else 35)


def piece_order(planned):
    """Tiles are worse than any bands, and those than the whole."""
    size = torch.Size((planned["piece"] or {}).values())
    return ["tiled", "banded", "whole"].index(planned["way"]), size.numel()


def test_every_budget_holds_and_pieces_never_shrink_as_it_grows(comfy, card):
    tall, pieces = partial(decoding, models.WAN_VAE, "1 16 1 64 16", FLOAT32), []
    for share in (0.3, 0.5, 0.8, 1.01):
        size = share * whole_mib(*tall())
        planned = stage(plan(*tall(on_card(size))), "decode")
        comfy.digest(*tall(on_card(size)))
        parts, ran = planned["parts_mb"][card.uuid], last(comfy)
        assert (
            ran["measured_mb"][card.uuid] <= sum(parts["weights"].values()) + parts["working"] + 0.2 <= size
        )
        assert ran["way"] == planned["way"]
        pieces.append(piece_order(planned))
    assert pieces == sorted(pieces) and len(set(pieces)) > 2


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("file", "shape"), [(models.FLUX_VAE, "1 16 256 256"), (models.WAN_VAE, "1 16 5 270 480")]
)
def test_the_plan_takes_the_largest_piece_at_every_budget(comfy, file, shape):
    machine, pieces, shares = described("one-24gb"), [], []
    for step in range(30):
        size = 250 * 1.15**step
        found = plan(*decoding(file, shape, limit=on_card(size - FIXED_MIB)), machine=machine)
        decode = stage(found, "decode")
        assert "tight" not in codes(found["warnings"])
        shares.append(decode["peak_mb"][machine["gpus"][0]["uuid"]] / round(size, 1))
        pieces.append(piece_order(decode))
    assert pieces == sorted(pieces) and len(set(pieces)) > 8 and max(shares) <= 1


def test_a_vae_that_has_run_gets_bands_until_a_node_changes_its_layers(comfy, card):
    def make_seamless(vae):
        vae.first_stage_model.decoder.upsamples[3].resample[1].padding_mode = "circular"

    limit, ways = on_card(0.9 * whole_mib(*decoding(models.WAN_VAE, "1 16 1 48 12", FLOAT32))), []
    resident = {**RESIDENT, "computation_dtype": "float32"}
    for rows, change in ((2, None), (48, None), (48, make_seamless)):
        comfy.digest(*decoding(models.WAN_VAE, f"1 16 1 {rows} 12", resident, limit, change))
        ways.append(last(comfy)["way"])
    assert ways == ["whole", "banded", "tiled"]


def test_tensors_wait_in_ram_when_the_card_cannot_hold_them(comfy, card):
    shape = "1 16 48 6"
    expected = comfy.run(*decoding(models.FLUX_VAE, shape, FLOAT32))
    found = comfy.run(*decoding(models.FLUX_VAE, shape, FLOAT32, on_card(38)))
    largest_mib = 256 * 384 * 48 * 4 / MIB
    assert last(comfy)["way"] == "banded" and last(comfy)["measured_mb"][card.uuid] < largest_mib
    assert psnr(found, expected) > 90


@pytest.mark.parametrize("node", ["decode", "encode"])
def test_a_vae_that_bands_cannot_split_gets_one_pass_of_blended_tiles(comfy, card, node):
    areas = []

    def hook(vae):
        """Bands would skip it."""
        model = vae.first_stage_model
        coder = model.decoder if node == "decode" else model.encoder
        coder.register_forward_pre_hook(lambda module, args: areas.append(args[0].shape[2:].numel()))

    def build(limit=None):
        if node == "encode":
            return encoding(limit, hook)
        return [decoding(models.WAN_VAE, "1 16 2 45 13", FLOAT32, limit, hook)] * 2

    def run(job):
        areas.clear()
        made = comfy.run(*job)
        return (
            made if node == "decode" else made["samples"],
            sum(areas),
            last(comfy)["measured_mb"][card.uuid],
        )

    expected, whole_area, whole_peak = run(build()[1])
    found, area, peak = run(build(on_card(whole_mib(*build()[0]) * 0.7))[1])
    assert last(comfy)["way"] == "tiled" and peak < 0.75 * whole_peak
    assert 1 < area / whole_area < 1.6
    assert 0 < (found - expected).std() < expected.std() / 2


@pytest.mark.cpu_only
def test_tiles_in_time_land_on_the_right_frames(comfy):
    from comfyui_stagehand.placement.bands.tiles import Axis

    class Repeats(torch.nn.Module):
        """A causal decoder that looks at no neighbour, so tiles must give exactly its whole result."""

        def decode(self, z):
            return (
                z[:, :3].repeat_interleave(4, 2)[:, :, 3:].repeat_interleave(8, 3).repeat_interleave(8, 4) / 9
            )

    graph = Graph()
    vae = comfy.run(graph, graph.add("VAELoader", vae_name=models.WAN_VAE))
    vae.first_stage_model, z = (
        Repeats(),
        torch.randn(2, 16, 11, 9, 14, generator=torch.Generator().manual_seed(0)),
    )
    expected = vae.process_output(vae.first_stage_model.decode(z))
    grid = (Axis(11, True, 3), Axis(9, False, 2), Axis(14, False, 3))
    found = PieceByPiece(vae, True, Piece(tuple(expected.shape), grid=grid)).make(z, together=False)
    torch.testing.assert_close(found, expected.movedim(1, -1))


def test_frames_go_to_the_output_as_they_are_made(comfy, card):
    def peak_mib(latent_frames):
        comfy.run(*decoding(models.WAN_VAE, f"1 16 {latent_frames} 8 8", FLOAT32))
        return last(comfy)["measured_mb"][card.uuid]

    added_mib = 4 * 8 * 64 * 64 * 3 * 4 / MIB
    assert peak_mib(13) - peak_mib(5) < added_mib / 4


@pytest.mark.cpu_only
def test_a_batch_of_videos_equals_stock(comfy):
    expected = comfy.run(*decoding(models.WAN_VAE, "2 16 3 5 7", STOCK))
    found = comfy.run(*decoding(models.WAN_VAE, "2 16 3 5 7"))
    assert digest(found) == digest(expected) and found.stride() == expected.stride()


def test_running_out_of_memory_moves_one_rung_down(comfy, card, monkeypatch, caplog):
    monkeypatch.setattr(budget, "_GPU_ALLOWANCE", replace(budget.allowance(card.device), fixed_bytes=0))
    file, shape = models.WAN_VAE, "1 16 2 36 9"
    expected = comfy.run(*decoding(file, shape, FLOAT32))
    left = last(comfy)["measured_mb"][card.uuid] * 0.7
    found = comfy.run(*decoding(file, shape, FLOAT32, change=lambda vae: losing(card, left, vae)))
    assert (last(comfy)["way"], last(comfy)["out_of_memory"]) == ("banded", 1)
    assert psnr(found, expected) > 90 and "ran out of memory" in caplog.text


def test_other_models_go_before_the_picture_is_split(comfy, card):
    expected = comfy.reference(*decoding(models.WAN_VAE, "1 16 1 48 48", STOCK))
    graph, picture = decoding(models.WAN_VAE, "1 16 1 48 48", change=lambda vae: losing(card, 2, vae))
    job = Job("wan", STOCK, staged_nodes=True)
    job.graph, job.model = graph, add_loader(graph, [models.WAN_MEDIUM], RESIDENT)[0]
    comfy.run(graph, job.sample(steps=1))
    assert comfy.digest(graph, picture) == expected
    assert (last(comfy)["way"], last(comfy)["out_of_memory"]) == ("whole", 1)


@pytest.mark.parametrize(("error", "words"), [(RuntimeError, "shapes differ"), (ValueError, "out of memory")])
def test_errors_other_than_out_of_memory_pass_through(comfy, error, words):
    calls = []

    def fail(*_):
        calls.append(1)
        raise error(words)

    def plant(vae):
        vae.first_stage_model.decoder.register_forward_pre_hook(fail)

    with pytest.raises(Failed, match=words):
        comfy.run(*decoding(models.WAN_VAE, "1 16 2 24 24", change=plant))
    assert calls == [1]


def test_a_cancel_stops_a_pass_in_bands(comfy, card, monkeypatch):
    import comfy.model_management as management

    tall = partial(decoding, models.WAN_VAE, "1 16 1 64 16", FLOAT32)
    job = tall(on_card(0.8 * whole_mib(*tall())))
    with monkeypatch.context() as patches, pytest.raises(Failed) as caught:
        patches.setattr(
            "comfy.utils.PROGRESS_BAR_HOOK", lambda *_, **__: management.interrupt_current_processing()
        )
        comfy.run(*job)
    assert caught.value.cancelled and held_bytes() == {}
    comfy.digest(*job)
    assert last(comfy)["way"] == "banded"

"""What only a real card can show. `python scripts/on_gpu.py` runs these, and without a card they skip."""

import subprocess
import sys

import pytest
import torch

from jobs import DISK, PLACEMENTS, STOCK, Job, vram
from plans import stage
from servers import sha256, with_digest
from testbed import comfyui, models
from testbed.memory import MIB
from testbed.server import PROBE, ComfyServer, fully_loading_flags, on_virtual_cards

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.cpu_only,  # in the other pass, this process's cards are virtual
    pytest.mark.skipif(
        "not (torch.cuda.is_available() or config.option.rehearse)", reason="needs a CUDA card"
    ),
]

UNDER, OVER = -0.05, 0.25
LISTING = """
import torch
from testbed.comfyui import import_from_pack
cards, host = (import_from_pack(f"placement.devices.{name}") for name in ("cards", "host"))
found = cards.survey(torch.device("cuda", 99), host.survey())  # so that no card is the main one
has_context = map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
print(sum(bool(card.device) for card in found), any(has_context))
"""


def start(config, folder, models_dir, *flags):
    launcher = on_virtual_cards() if config.option.rehearse else None
    return ComfyServer(folder, flags, launcher, models_dir, packs=PROBE)


@pytest.fixture(scope="module")
def server(pytestconfig, tmp_path_factory, models_dir):
    """With ComfyUI's defaults, dynamic VRAM among them."""
    with start(pytestconfig, tmp_path_factory.mktemp("card"), models_dir) as server:
        yield server


@pytest.fixture(scope="module")
def stock(pytestconfig, tmp_path_factory, models_dir):
    """Its models are fully loaded."""
    with start(pytestconfig, tmp_path_factory.mktemp("stock"), models_dir, *fully_loading_flags()) as server:
        yield server


def main_card(server):
    return next(card for card in server.get("/stagehand/devices")["gpus"] if card["main"])


@pytest.mark.parametrize("family", ["sd15", "flux", "wan"])
def test_every_placement_gives_stocks_picture(server, stock, family):
    expected = sha256(stock, Job(family, STOCK).with_lora().picture())
    found = {
        name: sha256(server, Job(family, each).with_lora().picture()) for name, each in PLACEMENTS.items()
    }
    assert found == dict.fromkeys(PLACEMENTS, expected)


@pytest.mark.parametrize("pinned_gb", [-1, 0, 1])
def test_a_cap_is_kept_and_changes_no_bit(server, stock, pinned_gb):
    limit = {"vram_gb": 0.25, "pinned_gb": pinned_gb}
    prompt, digest = with_digest(
        *Job("wan", vram("cpu cpu cuda cuda"), models.WAN_MEDIUM, limit).latent(steps=4)
    )
    run = server.run(prompt)
    assert run.digest(digest)["sha256"] == sha256(stock, Job("wan", STOCK, models.WAN_MEDIUM).latent(steps=4))
    assert stage(server.get(f"/stagehand/runs/{run.prompt_id}"), "sample")["overrun_mb"] == {}


@pytest.mark.parametrize("family", ["sd15", "flux"])
@pytest.mark.parametrize("placement", ["resident", "disk"])
def test_planned_peaks_are_near_the_measured_ones(pytestconfig, server, family, placement):
    job, (uuid, name) = Job(family, PLACEMENTS[placement]), map(main_card(server).get, ("uuid", "name"))
    side = 64 if pytestconfig.option.rehearse else 512
    latent = job.graph.add("EmptyLatentImage", width=side, height=side, batch_size=1)
    prompt, _ = with_digest(*job.picture(latent=latent))
    plan = server.post("/stagehand/analyze", {"prompt": prompt})["placement_plan"]
    report = server.get(f"/stagehand/runs/{server.run(prompt).prompt_id}")
    # A decode's plan covers the workspaces that the allocator keeps, which the report does not count.
    reserved = {"decode": server.post("/testbed/card")["peak_reserved_bytes"] / MIB}
    for kind in ("sample", "decode"):
        planned, measured = stage(plan, kind)["peak_mb"][uuid], stage(report, kind)["measured_mb"][uuid]
        fixed = 64  # of the allowance, which the report does not see because it counts tensors
        print(f"{name}, {family}, {placement}, {kind}: {planned:,.0f} / {measured:,.0f} MiB")
        assert measured * (1 + UNDER) <= planned <= max(measured, reserved.get(kind, 0)) * (1 + OVER) + fixed


def test_the_driver_gets_a_streamed_models_memory_back(server):
    graph, latent = Job("flux", DISK).latent(seed=6)
    sha256(server, (graph, graph.add("StagehandRelease", value=latent, scope="all")))
    idle_mb = main_card(server)["reclaimable_mb"]  # cuBLAS's workspaces stay, 33 MiB on an H100
    sha256(server, Job("flux", DISK).picture(seed=7))
    assert main_card(server)["reclaimable_mb"] - 64 < idle_mb <= 128


@pytest.mark.skipif("config.option.rehearse", reason="virtual cards have no contexts")
def test_listing_cards_opens_no_context():
    listed = subprocess.run(
        [sys.executable, "-c", LISTING], cwd=comfyui.ROOT / "scripts", capture_output=True
    )
    assert listed.stdout.split() == [str(torch.cuda.device_count()).encode(), b"False"], listed.stderr

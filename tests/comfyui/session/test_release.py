"""Memory comes back when a stage ends, stays flat over time, and is kept when the workflow says so."""

import errno
import gc
import mmap
import threading

import comfy.model_management as management
import psutil
import pytest
import torch

from comfyui_stagehand.placement.devices import host
from comfyui_stagehand.placement.units import GIB, MIB
from harness import Failed, call
from jobs import DISK, RAM, RESIDENT, STOCK, Job, add_loader, bytes_read, held_bytes, staged_models, vram
from real_machine import RealMachine
from testbed import models
from testbed.graphs import Graph

RAM_THEN_DISK = vram("disk cpu disk cuda")


def resident_bytes(trim=False):
    """The process's size. Virtual cards keep their tensors in it too."""
    if trim:
        gc.collect()
        host.trim()
    return psutil.Process().memory_info().rss


def beside_the_process(cards):
    return cards.cards[0].used if isinstance(cards, RealMachine) else 0


def medium(settings, **arguments):
    return Job("wan", settings, models.WAN_MEDIUM, **arguments)


@pytest.fixture
def medium_bytes(models_dir):
    return models.model_path(models_dir, models.WAN_MEDIUM).stat().st_size


def cancel():
    management.interrupt_current_processing()


def fail():
    raise ValueError("planted")


@pytest.mark.parametrize(
    ("settings", "limit", "staged_nodes"),
    [(RAM_THEN_DISK, None, True), (RAM, {"ram_gb": 0.37}, True), (RAM, {"ram_gb": 0.37}, False)],
    ids=["offload_on_disk", "no_room_for_both", "no_room_under_stock_samplers"],
)
@pytest.mark.mainly("cpu")
def test_the_first_model_goes_before_the_second_is_read(
    comfy, cards, medium_bytes, settings, limit, staged_nodes
):
    models.write_wan(comfy.scratch("diffusion_models", "second.safetensors"), *models.MEDIUM_WAN, seed=70)
    comfy.run(*Job("wan", settings).latent())  # warms up the libraries
    job = medium(settings, limit=limit, staged_nodes=staged_nodes)
    conditioning = [
        call(job.graph, each, lambda value: made.append(1) or value) for each in job.conditioning()
    ]
    first = job.sample(conditioning=conditioning)
    job.model = job.load(settings, "second.safetensors", limit)[0]
    made, peaks, done = [], [], threading.Event()

    def watch():
        while not done.wait(0.002):
            peaks.append(resident_bytes())

    before = resident_bytes(trim=True)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        comfy.digest(job.graph, job.sample(conditioning=conditioning, latent=first))
    finally:
        done.set()
        watcher.join()
    # The limit, working memory, and a virtual card's arena and staging ring. Two models would not fit.
    assert max(peaks) - before < 0.37 * GIB + 90 * MIB + (128 * MIB if cards else 0)
    # The watcher saw a model. What earlier tests left may be freed meanwhile, and hide a little of it.
    assert max(peaks) - before > 0.8 * medium_bytes
    assert len(made) == 2


def test_the_text_encoder_is_returned_and_reloads_for_a_new_prompt(comfy, cards):
    def encode(text, settings):
        graph = Graph()
        if settings == STOCK:
            clip = graph.add("CLIPLoader", clip_name=models.CLIP_L, type="stable_diffusion")
            return graph, graph.add("CLIPTextEncode", clip=clip, text=text)
        return graph, graph.add(
            "StagehandTextEncode", clip=add_loader(graph, [models.CLIP_L], settings)[1], positive=text
        )

    expected = [comfy.reference(*encode(text, STOCK)) for text in ("a fox", "a hen")]
    before, on_card = resident_bytes(trim=True), beside_the_process(cards)  # such as cuBLAS's workspace
    found = [comfy.digest(*encode(text, vram("disk cpu cuda cuda"))) for text in ("a fox", "a hen")]
    assert found == expected and found[0] != found[1]
    assert bytes_read() > 2 * 230 * MIB
    assert held_bytes() == {}
    assert resident_bytes() - before < 80 * MIB  # the tokenizer stays; the weights are 235 MiB
    assert not cards or cards.cards[0].used < on_card + MIB


@pytest.mark.mainly("cpu")
def test_memory_is_flat_over_50_steps(comfy):
    sizes = []
    job = Job("wan", DISK).with_lora().each_step(lambda: sizes.append(resident_bytes(trim=True)))
    comfy.digest(*job.latent(steps=50))
    assert len(sizes) >= 50
    assert max(sizes[5:]) - sizes[4] < 4 * MIB  # one leaked pass is 3 MiB


@pytest.mark.mainly("gpu")
def test_memory_is_flat_over_30_runs_with_cancels_and_errors(comfy, cards):
    expected = comfy.reference(*Job("wan", STOCK).with_lora().latent())
    process, levels = psutil.Process(), []
    for run in range(30):
        settings = (DISK, RAM, RAM_THEN_DISK)[run % 3]  # each change makes a new model
        fault = {1: cancel, 3: fail}.get(run % 5)
        job = Job("wan", settings).with_lora().each_step(fault or int)
        if fault:
            with pytest.raises(Failed):
                comfy.run(*job.latent())
        else:
            assert comfy.digest(*job.latent()) == expected
        if run % 15 == 14:
            used = cards.cards[0].used + cards.pinned_bytes if cards else 0
            levels.append(
                (resident_bytes(trim=True), threading.active_count(), len(process.open_files()), used)
            )
    assert levels[1][0] - levels[0][0] < 10 * MIB
    assert all(after <= before for before, after in zip(*(level[1:] for level in levels), strict=True))
    assert len(staged_models()) == 2


@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
@pytest.mark.parametrize(
    "settings",
    [RESIDENT, RAM, vram("cpu cpu cuda cuda"), None],
    ids=["resident", "ram", "default", "automatic"],
)
@pytest.mark.mainly("cpu")
def test_a_second_run_reads_no_weights_that_were_kept(comfy, settings, lora):
    comfy.run(*Job("wan", settings).with_lora(lora).picture(seed=1))
    first = bytes_read()
    comfy.run(*Job("wan", settings).with_lora(lora).picture(seed=2))
    assert bytes_read() == first > 0


def test_automatic_models_that_take_turns_on_a_card_wait_in_ram(comfy, machine, medium_bytes):
    machine.cards[0].capacity = machine.cards[0].used + GIB + 400 * MIB

    def run(seed):
        job = medium(None)
        first = job.sample(seed=seed)
        job.model = add_loader(job.graph, [models.WAN_MEDIUM], vram(), {"pinned_gb": 0})[0]
        comfy.run(job.graph, job.sample(latent=first))

    run(seed=1)
    first = bytes_read()
    assert held_bytes()["cpu"] > medium_bytes / 2
    run(seed=2)
    assert bytes_read() == first


def test_a_disk_stage_does_read_again(comfy):
    comfy.run(*Job("wan", DISK).latent(seed=1))
    first = bytes_read()
    comfy.run(*Job("wan", DISK).latent(seed=2))
    assert bytes_read() > 1.5 * first


@pytest.mark.parametrize(
    ("pinned_gb", "least", "most"),
    [(0, 0, 0), (0.01, 8 * MIB, 0.01 * GIB), (-1, 280 * MIB, 282 * MIB), (0.2, 190 * MIB, 0.2 * GIB)],
)
def test_pinned_memory_obeys_its_limit(comfy, machine, pinned_gb, least, most):
    expected = comfy.reference(*medium(STOCK).latent())
    machine.peak_pinned_bytes = 0
    assert comfy.digest(*medium(RAM_THEN_DISK, limit={"pinned_gb": pinned_gb}).latent()) == expected
    assert least <= machine.peak_pinned_bytes <= most
    assert machine.pinned_bytes == 0


def test_comfyuis_flag_turns_pinning_off(comfy, machine, monkeypatch):
    monkeypatch.setattr("comfy.cli_args.args.disable_pinned_memory", True)
    machine.peak_pinned_bytes = 0
    comfy.run(*Job("wan", RAM, limit={"pinned_gb": 1}).latent())
    assert machine.peak_pinned_bytes == 0


@pytest.mark.parametrize("settings", [RAM, DISK], ids=["ram", "disk"])
def test_a_run_carries_on_when_pinning_fails(comfy, machine, settings, caplog):
    expected = comfy.reference(*Job("wan", STOCK).latent())
    machine.refuse_pinning = True
    assert comfy.digest(*Job("wan", settings, limit={"pinned_gb": 1}).latent()) == expected
    assert "refused page-locked memory" in caplog.text


@pytest.mark.parametrize("settings", [RAM, DISK], ids=["ram", "disk"])
@pytest.mark.mainly("cpu")
def test_a_run_works_when_mapping_fails(comfy, settings, monkeypatch):
    expected = comfy.reference(*Job("wan", STOCK).picture())
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError(errno.ENOMEM, "The paging file is too small for this operation to complete")

    def refuse_files(descriptor, *args, real=mmap.mmap, **kwargs):
        return (real if descriptor == -1 else refuse)(descriptor, *args, **kwargs)

    for name in ("safetensors.safe_open", "torch.from_file", "torch.UntypedStorage.from_file"):
        monkeypatch.setattr(name, refuse)
    monkeypatch.setattr("mmap.mmap", refuse_files)
    monkeypatch.setattr("comfyui_stagehand.placement.runtime.host_memory.Pages", refuse)
    assert comfy.digest(*Job("wan", settings).picture()) == expected
    assert attempts


@pytest.mark.mainly("gpu")
def test_streaming_takes_a_fraction_of_the_model(comfy, cards, medium_bytes):
    comfy.run(*Job("wan", DISK).latent())
    sizes = []
    before = resident_bytes(trim=True)
    comfy.run(*medium(DISK).each_step(lambda: sizes.append(resident_bytes(trim=True))).latent(steps=3))
    buffers = 128 * MIB if cards else 64 * MIB
    assert max(sizes) - before < buffers + 60 * MIB < medium_bytes
    assert held_bytes() == {}


@pytest.mark.parametrize("settings", [RESIDENT, RAM, None], ids=["resident", "ram", "automatic"])
@pytest.mark.mainly("cpu")
def test_release_empties_upstream_models_and_they_refill(comfy, cards, medium_bytes, settings):
    job = medium(settings)
    latent = job.sample()
    bystander = add_loader(job.graph, [models.WAN_B], RESIDENT)
    other = Job("wan", STOCK)
    other.graph, other.model = job.graph, bystander[0]
    expected = comfy.digest(job.graph, latent)
    comfy.run(job.graph, latent, other.sample())
    before = resident_bytes(trim=True) + beside_the_process(cards)

    assert comfy.digest(job.graph, job.graph.add("StagehandRelease", value=latent)) == expected
    assert held_bytes(models.WAN_MEDIUM) == {} != held_bytes(models.WAN_B)
    assert before - resident_bytes() - beside_the_process(cards) > 0.9 * medium_bytes
    assert comfy.digest(*job.each_step(int).latent()) == expected


def test_release_all_reaches_stock_models_too(comfy):
    job = Job("wan", RESIDENT)
    stock_latent = Job("wan", STOCK, staged_nodes=False)
    stock_latent.graph = job.graph
    stock_latent.model = stock_latent.load(STOCK)[0]
    latent = stock_latent.sample(latent=job.sample())
    comfy.run(job.graph, job.graph.add("StagehandRelease", value=latent, scope="all"))
    assert held_bytes() == {} and bytes_read() > 0
    assert management.current_loaded_models == []


@pytest.mark.parametrize(
    ("devices", "left_on_gpu_host"),
    [
        ("cuda cuda cuda cuda", {"cpu"}),
        ("disk cpu cuda cuda", set()),
        ("cpu cpu cuda cuda", {"cpu"}),
        ("disk cpu cpu cpu", set()),
        ("disk second disk cuda", set()),
    ],
)
def test_unloading_all_models_sends_each_to_its_offload_stage(comfy, cards, devices, left_on_gpu_host):
    job = Job("wan", vram(devices), staged_nodes=False)
    expected = comfy.digest(*job.latent())
    assert held_bytes()
    with torch.inference_mode():
        management.unload_all_models()
    assert set(held_bytes()) == (left_on_gpu_host if cards else set())
    assert comfy.digest(*job.each_step(int).latent()) == expected


def test_a_resting_model_gives_a_stock_model_its_card(comfy, machine, medium_bytes):
    expected = comfy.reference(*medium(STOCK).latent())
    card = machine.cards[0]
    card.capacity = card.used + int(management.minimum_inference_memory()) + int(1.3 * medium_bytes)
    job = medium(RESIDENT)
    comfy.run(*job.latent())
    resting = held_bytes()["cuda:0"]
    job.model, job.staged_nodes = job.load(STOCK, models.WAN_MEDIUM)[0], False
    assert comfy.digest(*job.latent()) == expected
    assert 0 < held_bytes()["cuda:0"] < resting / 2
    assert not management.current_loaded_models[0].model.model.model_lowvram


def test_a_model_that_leaves_the_workflow_frees_its_memory_without_a_collection(comfy):
    gc.disable()
    try:
        comfy.run(*Job("wan", RESIDENT).with_lora().picture())
        comfy.run(*Job("wan", STOCK).latent())
        assert held_bytes() == {}
    finally:
        gc.enable()

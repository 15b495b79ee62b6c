"""One diffusion model on several virtual cards: lent memory, split blocks, and a condition on each."""

import gc
import threading

import comfy.model_management as management
import pytest
import torch
from torch.utils._pytree import tree_map_only

import virtual_gpu
from comfyui_stagehand.placement.planning.blocks import blocks_of
from comfyui_stagehand.placement.runtime.crossing import Crossing
from comfyui_stagehand.placement.units import MIB
from harness import Failed
from jobs import (
    DISK,
    RAM,
    RESIDENT,
    STOCK,
    Job,
    add_auxiliary,
    add_loader,
    bytes_read,
    held_bytes,
    staged_models,
    vram,
)
from plans import codes, plan, report, stage
from servers import serving, with_digest
from testbed import architectures, gguf_files, models
from testbed.transformer_families import TESTED, call

SPLIT, PARALLEL = {"mode": "split"}, {"mode": "parallel"}
EASY_CACHE = {"reuse_threshold": 0.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
FILE, LORA, SIZES = "blocks.safetensors", "blocks_lora.safetensors", (512, 2048, 12)  # 109 MiB


@pytest.fixture
def blocks(comfy):
    models.write_wan(comfy.scratch("diffusion_models", FILE), *SIZES)
    models.write_wan_lora(comfy.scratch("loras", LORA), architectures.wan(*SIZES))


def wan(settings=None, policy=None, vram_mb=0, lora=False, file=FILE, **limits):
    job = Job("wan", settings, file, {"vram_gb": vram_mb / 1024, **limits}, policy=policy)
    return job.patched("LoraLoaderModelOnly", lora_name=LORA, strength_model=1.0) if lora else job


def unbatched(job):
    """With two conditions that ComfyUI runs one after the other."""
    texts = [job.graph.add("TestbedConditioning", seed=n, tokens=n, width=4096)[0] for n in (8, 7)]
    return job.latent(conditioning=texts)


def assert_inside_the_plan(comfy, planned, cards):
    ran = stage(report(comfy), "sample")
    for uuid in (card.uuid for card in cards):
        parts = stage(planned, "sample")["parts_mb"][uuid]
        weights_mb = sum(parts["weights"].values())
        assert 0 < weights_mb <= ran["measured_mb"][uuid] <= weights_mb + parts["working"] + 1
        assert ran["weights_mb"][uuid] == pytest.approx(weights_mb, abs=1)


@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
def test_a_model_too_large_for_either_card_is_split_with_nothing_streamed(comfy, machine, blocks, lora):
    expected = comfy.digest(*wan(lora=lora).latent())
    comfy._forget_models()
    assert stage(plan(*wan(None, None, 160, lora).latent()), "sample")["streamed_mb"] > 0
    job = wan(None, SPLIT, 160, lora)
    planned = plan(*job.latent())
    (component,) = (each for each in planned["components"] if each["role"] == "diffusion")
    assert (stage(planned, "sample")["streamed_mb"], stage(planned, "sample")["card_use"]) == (0, "split")
    assert sum(component["devices"].values()) == pytest.approx(component["weights_mb"], abs=0.2)
    assert comfy.digest(*job.latent()) == expected
    assert_inside_the_plan(comfy, planned, machine.cards)
    assert held_bytes(FILE).keys() - {"cpu"} == {"cuda:0", "cuda:1"}

    before, read = sum(card.bytes_received for card in machine.cards), bytes_read()
    comfy.run(*job.latent(seed=2))
    assert sum(card.bytes_received for card in machine.cards) - before < MIB and bytes_read() == read


def test_three_unequal_cards_get_shares_by_their_room(comfy, machine, request, tmp_path, models_dir):
    def run(policy):
        prompt, digest = with_digest(*Job("wan", None, models.WAN_MEDIUM, policy=policy).latent())
        planned = stage(server.post("/stagehand/analyze", {"prompt": prompt})["placement_plan"], "sample")
        finished = server.run(prompt)
        return finished.digest(digest)["sha256"], planned, server.get(f"/stagehand/runs/{finished.prompt_id}")

    # Of each, 1,024 MiB are the reserve, and of a card that is not in use yet 512 its context.
    with serving(request.config, tmp_path, models_dir, "--cards-mb", "1255,1715,1680") as server:
        picture, planned, ran = run(SPLIT)
        expected, alone, _ = run(None)
    assert picture == expected and planned["streamed_mb"] == 0 < alone["streamed_mb"]
    peaks = {card: size for card, size in planned["peak_mb"].items() if card != "cpu"}
    assert len(set(peaks.values())) == 3
    assert all(20 < ran["stages"][0]["measured_mb"][card] <= size for card, size in peaks.items())


@pytest.mark.parametrize("settings", [RAM, DISK], ids=["ram", "disk"])
def test_a_split_model_streams_on_each_card_and_comes_together_again(comfy, machine, settings):
    expected = comfy.reference(*Job("wan", STOCK).with_lora().latent())
    for policy, staged_nodes in ((SPLIT, True), (SPLIT, False)):
        job = Job("wan", settings, staged_nodes=staged_nodes, policy=policy).with_lora()
        machine.cards[1].reset_peak()
        assert comfy.digest(*job.latent()) == expected and machine.cards[1].peak > 0


def test_a_cached_model_is_split_and_joined_as_the_policy_of_another_loader_changes(comfy, machine):
    def run(policy, seed):
        job = Job("wan", None).with_lora()
        job.vae = add_loader(job.graph, [models.WAN_VAE], DISK, policy=policy)[2]
        return comfy.digest(*job.picture(seed=seed)), set(held_bytes(models.WAN)) - {"cpu"}

    expected = [comfy.reference(*Job("wan", STOCK).with_lora().picture(seed=seed)) for seed in (1, 2)]
    single = {"mode": "single"}
    assert run(single, 1) == (expected[0], {"cuda:0"})
    assert run(SPLIT, 2) == (expected[1], {"cuda:0", "cuda:1"})
    assert run(single, 1) == (expected[0], {"cuda:0"})


def test_a_gguf_model_with_a_lora_is_split(comfy, machine):
    shapes = architectures.wan(128, 256, 2)
    gguf_files.write_gguf(comfy.scratch("diffusion_models", "a.gguf"), "wan", shapes, "Q4_K")
    expected = comfy.digest(*Job("wan", None, "a.gguf").with_lora().latent())
    assert comfy.digest(*Job("wan", None, "a.gguf", policy=SPLIT).with_lora().latent()) == expected
    assert held_bytes("a.gguf").keys() - {"cpu"} == {"cuda:0", "cuda:1"}


@pytest.mark.parametrize("control_settings", [STOCK, None], ids=["stock", "own"])
def test_a_unet_with_a_controlnet_is_split(comfy, machine, control_settings):
    def build(settings, control_settings, policy=None):
        job = Job("sd15", settings, policy=policy)
        conditioning = job.controlled()
        control = add_auxiliary(job.graph, "StagehandControlNetLoader", models.SD15_CONTROL, control_settings)
        job.graph.prompt[conditioning[0][0]]["inputs"]["control_net"] = list(control[0])
        return job.latent(conditioning=conditioning)

    expected = comfy.reference(*build(STOCK, STOCK))
    assert comfy.digest(*build(None, control_settings, SPLIT)) == expected
    assert stage(report(comfy), "sample")["weights_mb"][machine.cards[1].uuid] > 0


@pytest.mark.parametrize("name", TESTED)
def test_each_family_gives_the_same_bits_with_every_other_block_on_another_card(comfy, machine, name):
    first, second = (card.device for card in machine.cards)
    model, inputs = TESTED[name].build(narrow=True).to(first), TESTED[name].inputs(1, 3, 5, 7, torch.float32)
    inputs = tree_map_only(torch.Tensor, lambda each: each.to(first), inputs)
    layers = {label: each for label, each in model.named_modules() if each._parameters}
    with torch.inference_mode():
        expected = call(model, inputs)[0]
        cards = dict.fromkeys(layers.values(), first)
        for block in list(blocks_of(list(layers)))[::2]:
            cards |= dict.fromkeys(model.get_submodule(block).to(second).modules(), second)
        before = machine.cards[1].bytes_received
        with Crossing(first).on(cards):
            found = call(model, inputs)[0]
    assert found.to(first).equal(expected) and machine.cards[1].bytes_received > before


def test_a_module_on_another_card_still_writes_into_its_argument(machine):
    first, second = (card.device for card in machine.cards)
    relu, x = torch.nn.ReLU(inplace=True), torch.tensor([-1.0, 2.0], device=first)
    with torch.inference_mode(), Crossing(first).on({relu: second}):
        assert relu(x).device == second and x.tolist() == [0, 2]
        assert relu(x.sub_(1)).tolist() == [0, 1]


@pytest.mark.parametrize("policy", [SPLIT, PARALLEL], ids=["split", "parallel"])
def test_in_slices_it_gives_what_one_card_gives_in_slices(comfy, machine, blocks, policy):
    def job(policy):
        made = wan(None, policy)
        graph, sampler = made.latent(latent=made.graph.add("TestbedLatent", shape="1 16 3 16 16"), steps=1)
        graph.prompt[sampler.id]["inputs"]["slicing"] = "always"
        return graph, sampler

    expected = comfy.digest(*job(None))
    comfy._forget_models()
    planned = plan(*job(policy))
    assert comfy.digest(*job(policy)) == expected
    assert [stage(report(comfy), "sample")[key] for key in ("way", "unsliced")] == ["sliced", None]
    assert_inside_the_plan(comfy, planned, machine.cards)


@pytest.mark.parametrize(("ram_gb", "rest"), [(0, {"cpu"}), (0.001, set())], ids=["ram", "disk"])
def test_a_second_card_takes_the_part_that_it_has_room_for(comfy, machine, ram_gb, rest):
    def job(settings, **limit):
        return Job("wan", settings, models.WAN_MEDIUM, limit).latent()

    expected = comfy.reference(*job(DISK))
    in_use = torch.ones(1, device="cuda:1")  # or the plan would set room for a context aside
    machine.cards[1].capacity = (1024 + 100) * MIB + in_use.nbytes
    assert comfy.digest(*job(vram("auto second disk cuda"), ram_gb=ram_gb)) == expected
    held = held_bytes(models.WAN_MEDIUM)
    assert 95 * MIB < held["cuda:1"] <= 100 * MIB and held.keys() - {"cuda:0", "cuda:1"} == rest


def test_under_a_policy_a_second_card_comes_after_ram_and_before_the_disk(comfy, machine, blocks):
    expected = comfy.reference(*wan().latent())
    assert comfy.digest(*wan(None, {}, 160).latent()) == expected
    assert held_bytes(FILE).keys() == {"cuda:0", "cpu"}
    comfy._forget_models()
    assert comfy.digest(*wan(None, {}, 160, ram_gb=0.001).latent()) == expected
    assert held_bytes(FILE).keys() == {"cuda:0", "cuda:1"}
    assert sum(held_bytes(FILE).values()) == pytest.approx(bytes_read(FILE), rel=0.01)


@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
@pytest.mark.parametrize("vram_mb", [0, 160], ids=["resident", "streamed"])
def test_both_conditions_run_at_once_from_one_copy_in_ram(comfy, machine, blocks, vram_mb, lora):
    expected = comfy.digest(*unbatched(wan(lora=lora)))
    comfy._forget_models()
    together, seen = threading.Barrier(2), set()

    def meet(module, args):
        if type(module).__name__ == "WanModel" and args[0].is_cuda:
            seen.add(str(args[0].device))
            together.wait(60)

    job = unbatched(wan(None, PARALLEL, vram_mb, lora))
    planned = plan(*job)
    with torch.nn.modules.module.register_module_forward_pre_hook(meet):
        assert comfy.digest(*job) == expected
    assert seen == {"cuda:0", "cuda:1"} and planned["warnings"] == []
    assert_inside_the_plan(comfy, planned, machine.cards)
    held, size_bytes = held_bytes(FILE), 2 * architectures.count_parameters(architectures.wan(*SIZES))
    assert held["cuda:0"] == held["cuda:1"] and bool(vram_mb) == (held["cuda:0"] < 0.9 * size_bytes)
    assert held.get("cpu", 0) <= size_bytes
    assert bytes_read(FILE) < 1.02 * (size_bytes + held["cuda:1"])


def test_a_picture_model_takes_a_condition_on_each_card(comfy, machine):
    expected = comfy.run(*Job("sd15", None).with_lora().latent())["samples"]
    found = comfy.run(*Job("sd15", None, policy=PARALLEL).with_lora().latent())["samples"]
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert stage(report(comfy), "sample")["measured_mb"][machine.cards[1].uuid] > 100


def failing(card, error, after):
    """A hook for every module, which raises once at a call on that card."""
    calls = iter(range(after + 1))

    def hook(module, args):
        if args and getattr(args[0], "device", None) == card and next(calls, None) == after:
            error()

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


@pytest.mark.parametrize(
    "error", [lambda: 1 / 0, management.interrupt_current_processing], ids=["error", "cancel"]
)
@pytest.mark.parametrize("policy", [SPLIT, PARALLEL], ids=["split", "parallel"])
def test_a_fault_on_either_card_leaves_nothing_on_any(comfy, machine, policy, error):
    gc.collect()
    before = [card.used for card in machine.cards]  # some of ComfyUI's models cache a table for good
    expected = comfy.reference(*unbatched(Job("wan", STOCK).with_lora()))
    job = unbatched(Job("wan", vram("cpu cpu cuda cuda"), policy=policy).with_lora())
    for card, after in ((card, after) for card in machine.cards for after in (0, 9, 30)):
        with failing(card.device, error, after), pytest.raises(Failed) as failure:
            comfy.run(*job)
        assert failure.value.cancelled == (error is management.interrupt_current_processing)
        del failure
        assert held_bytes().keys() <= {"cpu"} and torch.cuda.current_device() == 0
    assert comfy.digest(*job) == expected
    with torch.inference_mode():
        management.unload_all_models()
    gc.collect()  # as the server does after a run or /free; an error's frames hold a step's tensors
    assert [card.used for card in machine.cards] == before


@pytest.mark.parametrize("how", ["free", "release"])
@pytest.mark.parametrize("policy", [SPLIT, PARALLEL], ids=["split", "parallel"])
def test_free_and_release_empty_every_card_and_the_model_goes_with_its_graph(comfy, machine, policy, how):
    graph, latent = unbatched(job := Job("wan", None, staged_nodes=False, policy=policy).with_lora())
    expected = comfy.digest(graph, latent)
    assert all(card.used for card in machine.cards)
    if how == "free":
        with torch.inference_mode():
            management.unload_all_models()
    else:
        comfy.run(graph, graph.add("StagehandRelease", value=latent))
    assert held_bytes().keys() <= {"cpu"} and all(card.used < 64 * 1024 for card in machine.cards)
    job.model = graph.add(
        "LoraLoaderModelOnly", model=job.model, lora_name=models.WAN_LORA, strength_model=0.0
    )[0]
    assert comfy.digest(*unbatched(job)) == expected
    comfy._forget_models()
    assert staged_models() == []


@pytest.mark.parametrize("card", [0, 1])
def test_out_of_memory_on_two_cards_goes_on_with_one(comfy, machine, card, caplog):
    def error():
        raise torch.cuda.OutOfMemoryError("out of memory")

    expected = comfy.reference(*unbatched(Job("wan", STOCK)))
    with failing(machine.cards[card].device, error, 20):
        assert comfy.digest(*unbatched(Job("wan", None, policy=PARALLEL))) == expected
    assert "goes on with one" in caplog.text and stage(report(comfy), "sample")["out_of_memory"] == 1


def one_block(comfy, machine):
    models.write_wan(comfy.scratch("diffusion_models", FILE), 128, 256, 1)
    return Job("wan", None, FILE, policy=SPLIT)


def an_older_card(comfy, machine):
    machine.cards[1].capability = (5, 2)
    return Job("wan", None, policy=SPLIT)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (one_block, "because its blocks cannot be told apart"),
        (an_older_card, "Virtual GPU 1 cannot, so that card only lends memory"),
        (
            lambda _, machine: Job("wan", None, policy={**SPLIT, "eligible_devices": machine.cards[0].uuid}),
            "mode split needs two eligible CUDA cards",
        ),
        (
            lambda *_: Job("wan", None, policy=PARALLEL).patched("EasyCache", **EASY_CACHE),
            "a ControlNet or a patch",
        ),
    ],
)
def test_what_cannot_use_two_cards_says_why_and_runs_on_one(comfy, machine, make, words):
    job = make(comfy, machine).latent()
    (warning,) = (each for each in plan(*job)["warnings"] if each["code"] == "one_card")
    assert words in warning["message"] and "idle_device" not in codes(plan(*job)["warnings"])
    assert comfy.digest(*job) and held_bytes().keys() == {"cuda:0"}


def test_a_stock_controlnet_under_dynamic_vram_goes_from_card_to_card(comfy, machine, monkeypatch):
    if not virtual_gpu.has_dynamic_vram():
        pytest.skip("this ComfyUI has no dynamic VRAM")

    def run(device, seed):
        job = Job("sd15", vram(f"disk disk disk {device}"))
        return comfy.digest(*job.latent(conditioning=job.controlled(), seed=seed, steps=1))

    with virtual_gpu.dynamic_vram():
        first = run("cuda", 1)
        assert run("second", 2) != first == run("cuda", 1) == run("second", 1)
        comfy._forget_models()


def test_auto_splits_a_model_that_must_be_resident_and_fits_no_card(comfy, machine):
    def job(policy):
        return Job("wan", RESIDENT, models.WAN_MEDIUM, {"vram_gb": 0.25}, policy=policy).latent()

    assert codes(plan(*job(None))["blockers"]) == ["vram"]
    found = plan(*job({}))
    assert (found["verdict"], stage(found, "sample")["card_use"], found["warnings"]) == ("fits", "split", [])

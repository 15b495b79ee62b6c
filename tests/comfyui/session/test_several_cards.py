"""Models really compute where a Policy puts them. Card 0 is the main one, and the larger."""

import comfy.model_management as management
import nodes
import pytest
import torch

from comfyui_stagehand.placement.units import GIB, MIB
from harness import Failed, Refused, call
from jobs import DISK, STOCK, Job, add_config, add_loader, bytes_read, held_bytes, staged_models, vram
from plans import plan, report, stage
from testbed import architectures, models
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors

SWAPPED = {"mode": "manual", "overrides": "diffusion=second\nvae=main"}
ON_CPU = {"allow_cpu": True, "cpu_memory_mb": 2048}


def where(name):
    (model,) = staged_models(name)
    assert set(held_bytes(name)) <= {str(model.device), "cpu"}
    return str(model.device)


def test_a_policy_changes_nothing_where_there_is_no_choice(comfy, cards):
    policy = {"eligible_devices": cards.cards[0].uuid} if cards else {}
    expected = comfy.reference(*Job("wan", STOCK).picture())
    assert comfy.digest(*Job("wan", None, policy={**policy, "require_all": True}).picture()) == expected


@pytest.mark.parametrize("staged_nodes", [True, False], ids=["staged_nodes", "stock_nodes"])
@pytest.mark.parametrize("settings", [None, DISK], ids=["automatic", "disk"])
def test_the_picture_is_the_one_card_picture(comfy, machine, settings, staged_nodes):
    expected = comfy.reference(*Job("wan", STOCK).with_lora().picture())
    current = []
    job = Job("wan", settings, staged_nodes=staged_nodes, policy=SWAPPED).with_lora()
    job.each_step(lambda: current.append(torch.cuda.current_device()))
    assert comfy.digest(*job.picture()) == expected
    assert (where(models.WAN), where(models.WAN_VAE)) == ("cuda:1", "cuda:0")
    assert set(current) == {1} and torch.cuda.current_device() == 0
    assert machine.cards[1].uuid in stage(report(comfy), "sample")["measured_mb"]


def test_the_cpu_computes_with_consent_and_within_its_memory(comfy, machine):
    def job(policy, settings=None):
        return Job("wan", settings, models.WAN_MEDIUM, policy=policy).latent()

    expected = comfy.reference(*job(None, vram("disk disk disk cpu")))
    before = [card.bytes_received for card in machine.cards]
    assert comfy.digest(*job({"overrides": "diffusion=cpu", **ON_CPU, "cpu_memory_mb": 256})) == expected
    assert 64 * MIB < held_bytes()["cpu"] < 200 * MIB
    assert [card.bytes_received for card in machine.cards] == pytest.approx(before, abs=1024)


def test_a_second_run_moves_no_weights(comfy, machine):
    def run(seed):
        before = [card.bytes_received for card in machine.cards]
        comfy.run(*Job("wan", None, policy={}).with_lora().picture(seed=seed))
        return [card.bytes_received - earlier for card, earlier in zip(machine.cards, before, strict=True)]

    first, read, held = run(seed=1), bytes_read(), held_bytes()
    assert (where(models.WAN), where(models.WAN_VAE)) == ("cuda:0", "cuda:1")
    # What still arrives is the noise and the conditioning.
    for card, once, again in zip(machine.cards, first, run(seed=2), strict=True):
        assert again < once - 0.95 * held[str(card.device)]
    assert (bytes_read(), held_bytes()) == (read, held)


def test_a_cached_model_follows_the_policy_of_another_loader(comfy, machine):
    steps = []

    def run(policy, seed):
        job = Job("wan", None, staged_nodes=False).with_lora()
        job.vae = add_loader(job.graph, [models.WAN_VAE], vram(), policy=policy)[2]
        job.model = job.graph.add("TestCall", value=job.model, function=number)[0]
        return comfy.digest(*job.picture(seed=seed))

    graph = Graph()
    number = graph.prompt[call(graph, None, lambda model: steps.append(1) or model).id]["inputs"]["function"]
    expected = [comfy.reference(*Job("wan", STOCK).with_lora().picture(seed=seed)) for seed in (1, 2)]
    assert run(None, 1) == expected[0] and where(models.WAN) == "cuda:0"
    assert run(SWAPPED, 2) == expected[1] and where(models.WAN) == "cuda:1"
    assert run(None, 1) == expected[0] and where(models.WAN) == "cuda:0"
    assert len(steps) == 1 and machine.cards[1].used == 0


def test_a_decode_that_outgrows_its_card_moves_without_sampling_again(comfy, machine):
    def run(scale):
        job = Job("wan", None, policy={})
        latent = job.graph.add(
            "LatentUpscaleBy", samples=job.sample(), upscale_method="bilinear", scale_by=scale
        )
        comfy.run(job.graph, job.graph.add("StagehandVAEDecode", samples=latent, vae=job.vae))
        return [(each["kind"], each["way"]) for each in report(comfy)["stages"]], where(models.WAN_VAE)

    machine.cards[1].capacity = GIB + 72 * MIB
    in_use = torch.ones(1, device="cuda:1")  # or the first plan would set room for a context aside
    assert run(1.0) == ([("sample", "whole"), ("decode", "whole")], "cuda:1")
    assert run(6.0) == ([("decode", "whole")], "cuda:0")
    assert machine.cards[1].used == in_use.nbytes


def test_a_card_of_another_kind_gets_a_build_of_its_own(comfy, machine):
    def run(policy):
        job = Job("wan", None)
        latent = job.graph.add("EmptyHunyuanLatentVideo", width=32, height=32, length=1, batch_size=1)
        vae, job.model = job.vae, add_loader(job.graph, [models.WAN_B], policy=policy)[0]
        comfy.run(job.graph, job.graph.add("VAEDecode", samples=job.sample(latent=latent), vae=vae))
        return comfy.run(job.graph, vae, job.model)[0].vae_dtype

    machine.cards[1].capability = (5, 2)
    assert [run(policy) for policy in (None, {"overrides": "vae=second"})] == [torch.bfloat16, torch.float32]


def test_two_like_loaders_can_have_a_card_each(comfy, machine):
    expected = Job("wan", STOCK)
    expected = comfy.reference(expected.graph, expected.sample(latent=expected.sample()))
    job = Job("wan", None, policy={})
    first = job.sample()
    job.model = job.load(None)[0]
    assert comfy.digest(job.graph, job.sample(latent=first)) == expected
    assert set(held_bytes(models.WAN)) == {"cuda:0", "cuda:1"}


@pytest.mark.parametrize("settings", [None, vram("second second cuda cuda")], ids=["computing", "waiting"])
@pytest.mark.parametrize("how", ["free", "upstream", "all"])
def test_free_and_release_reach_every_card(comfy, machine, how, settings):
    job = Job("wan", settings, policy={})
    graph, _, picture = job.picture()
    expected = comfy.digest(graph, picture)
    assert machine.cards[0].used and machine.cards[1].used
    if how == "free":
        with torch.inference_mode():
            management.unload_all_models()
    else:
        comfy.run(graph, graph.add("StagehandRelease", value=picture, scope=how))
    assert set(held_bytes()) <= {"cpu"} and all(card.used < 64 * 1024 for card in machine.cards)
    assert comfy.digest(graph, job.each_step(int).picture()[2]) == expected


def test_making_room_on_the_main_card_leaves_the_other_alone(comfy, machine):
    comfy.run(*Job("wan", None, policy=SWAPPED).picture())
    there = held_bytes()["cuda:1"]
    with torch.inference_mode():
        management.free_memory(machine.cards[0].capacity, machine.cards[0].device)
        assert held_bytes().get("cuda:0") is None and held_bytes()["cuda:1"] == there
        management.unload_all_models()
    assert set(held_bytes()) == {"cpu"}


def test_the_reserve_stays_free(comfy, machine):
    card = machine.cards[1]
    card.capacity = 3 * GIB + 300 * MIB
    card.reset_peak()
    policy = {"mode": "single", "primary_device": card.uuid, "reserve_mb": 3072}
    comfy.run(*Job("wan", None, models.WAN_MEDIUM, policy=policy).latent())
    assert 150 * MIB < card.peak < 300 * MIB


def test_a_controlnet_goes_along_to_the_diffusion_models_card(comfy, machine):
    def build(settings, policy=None):
        job = Job("sd15", settings, policy=policy)
        return job.graph, job.sample(conditioning=job.controlled())

    expected = comfy.reference(*build(STOCK))
    assert comfy.digest(*build(None, SWAPPED)) == expected
    assert machine.cards[1].used == pytest.approx(held_bytes()["cuda:1"], abs=MIB)


def test_each_text_encoder_computes_on_a_device_of_its_own(comfy, machine, monkeypatch):
    layout = models.in_dtype(architectures.clip_g(), torch.float16)
    write_safetensors(comfy.scratch("text_encoders", "g.safetensors"), layout, seed=30)

    def encode(graph, clip, node_type="CLIPTextEncode", text="text"):
        model = graph.add("UNETLoader", unet_name=models.WAN, weight_dtype="default")
        strengths = {"strength_model": 0.0, "strength_clip": 1.0}
        clip = graph.add("LoraLoader", model=model, clip=clip, lora_name=models.SD15_LORA, **strengths)[1]
        return graph, graph.add(node_type, clip=clip, **{text: "a red fox"})

    def staged(overrides, *node):
        graph = Graph()
        configs = [add_config(graph, models.CLIP_L, label="small"), "g.safetensors"]
        return encode(graph, add_loader(graph, configs, policy={"overrides": overrides, **ON_CPU})[1], *node)

    stock = Graph()
    clip = stock.add("DualCLIPLoader", clip_name1=models.CLIP_L, clip_name2="g.safetensors", type="sdxl")
    expected = comfy.reference(*encode(stock, clip))
    job = staged("small=main")
    planned = plan(*job)["stages"]
    machine.cards[1].reset_peak()
    with monkeypatch.context() as flags:
        flags.setattr("comfy.cli_args.args.gpu_only", True)  # which leaves results on the cards
        assert comfy.digest(*job) == expected
    assert (where(models.CLIP_L), where("g.safetensors")) == ("cuda:0", "cuda:1")
    parts = next(each["parts_mb"] for each in planned if each["components"][0].endswith(":2"))
    parts = parts[machine.cards[1].uuid]
    assert machine.cards[1].peak / MIB == pytest.approx(
        sum(parts["weights"].values()) + parts["working"], rel=0.02
    )
    with torch.inference_mode():
        management.unload_all_models()
    assert set(held_bytes()) == {"cpu"}

    # The LoRA is CLIP-L's, which stays on a card: the CPU merges in another dtype.
    assert (
        comfy.digest(*staged("small=second\ng.safetensors=cpu", "StagehandTextEncode", "positive"))
        == expected
    )
    assert (where(models.CLIP_L), where("g.safetensors")) == ("cuda:1", "cpu")
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("device", ["second", "cpu"])
def test_a_tiny_vae_computes_anywhere(comfy, machine, device):
    layout = models.in_dtype(architectures.tiny_vae(), torch.float32)
    write_safetensors(comfy.scratch("vae", "tiny.safetensors"), layout, seed=31)

    def decode(policy):
        graph = Graph()
        settings = vram(dtypes="auto auto auto float32")
        vae = add_loader(graph, ["tiny.safetensors"], settings, policy=policy)[2]
        image = graph.add("EmptyImage", width=32, height=32, batch_size=1, color=0x4080C0)
        return graph, graph.add("VAEDecode", samples=graph.add("VAEEncode", pixels=image, vae=vae), vae=vae)

    expected = comfy.reference(*decode(None))
    assert comfy.digest(*decode({"overrides": f"vae={device}", **ON_CPU})) == expected
    assert where("tiny") == {"second": "cuda:1"}.get(device, device)


def test_a_workflow_from_a_machine_with_more_cards_names_the_local_ones(comfy, cards):
    with pytest.raises(Refused) as refusal:
        comfy.run(*Job("wan", vram("cpu cpu cuda:2 cuda:2")).latent())
    message = refusal.value.message
    assert "is cuda:2, which is not a GPU" in message and "Use cuda or cpu" in message
    assert all(card.uuid in message for card in (cards.cards if cards else ()))
    assert not staged_models()


def test_after_a_fault_on_another_card_the_next_run_is_right(comfy, machine):
    expected = comfy.reference(*Job("wan", STOCK).latent())
    with pytest.raises(Failed):
        comfy.run(*Job("wan", DISK, policy=SWAPPED).each_step(lambda: 1 / 0).latent())
    assert torch.cuda.current_device() == 0 and held_bytes() == {}
    assert comfy.digest(*Job("wan", DISK, policy=SWAPPED).latent()) == expected


@pytest.mark.falls_back
def test_without_a_plan_overrides_hold_and_the_log_says_where_the_rest_went(
    comfy, machine, monkeypatch, caplog
):
    monkeypatch.setattr("comfyui_stagehand.placement.comfyui.analysis.reuse.analyze", None)
    comfy.run(*Job("wan", None, policy={"overrides": "diffusion=second"}).picture())
    assert (where(models.WAN), where(models.WAN_VAE)) == ("cuda:1", "cuda:0")
    assert "no plan chose a card for wan_vae.safetensors" in caplog.text


def test_a_graph_from_a_saved_picture_is_fingerprinted_anew(comfy, machine):
    def run(policy, seed):
        job = Job("wan", None)
        job.vae = add_loader(job.graph, [models.WAN_VAE], vram(), policy=policy)[2]
        for node in job.graph.prompt.values():
            node["is_changed"] = [""]
        comfy.run(*job.picture(seed=seed))
        return where(models.WAN)

    assert [run(None, 1), run({"overrides": "diffusion=cpu", **ON_CPU}, 2)] == ["cuda:0", "cpu"]


def test_an_override_reaches_a_loader_that_the_plan_cannot_follow(comfy, machine):
    job = Job("wan", None)
    name = call(job.graph, job.graph.add("PrimitiveString", value=models.WAN), str)[0]
    job.model = add_loader(job.graph, [add_config(job.graph, name)])[0]
    for device, seed in (("cuda:1", 1), ("cuda:0", 2)):
        job.vae = add_loader(job.graph, [models.WAN_VAE], policy={"overrides": f"diffusion={device}"})[2]
        graph, _, picture = job.picture(seed=seed)
        comfy.run(graph, picture)
        assert str(staged_models(models.WAN)[-1].device) == device


def test_a_stock_device_select_node_conflicts_with_a_policy(comfy, machine):
    if "SelectModelDevice" not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip("this ComfyUI has no device-select nodes")
    with pytest.raises(Refused, match="and the Policy both say"):
        comfy.run(*Job("wan", None, policy={}).patched("SelectModelDevice", device="gpu:1").latent())

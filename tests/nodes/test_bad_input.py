"""One clear error that names the node, the cause and the way out; and the next run is right."""

import os
import shutil
import threading

import comfy.model_management as management
import pytest
import torch

from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.units import MIB
from comfyui_stagehand.placement.weights.placeholder import Placeholder
from harness import Failed, Refused, call
from jobs import (
    DISK,
    RESIDENT,
    STOCK,
    Job,
    add_config,
    add_loader,
    bytes_read,
    held_bytes,
    staged_models,
    vram,
)
from testbed import models
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors


def failure(comfy, graph, *outputs):
    with pytest.raises(Failed) as caught:
        comfy.run(graph, *outputs)
    return caught.value


def refusal(comfy, graph, *outputs):
    """The first reason for which the queue turns the graph down, before any model is built."""
    with pytest.raises(Refused) as caught:
        comfy.run(graph, *outputs)
    assert not staged_models()
    return caught.value.messages[0]


def loader_message(comfy, files, **arguments):
    """`files` are names, or the inputs of a ModelConfig."""
    graph = Graph()
    configs = [add_config(graph, **file) if isinstance(file, dict) else file for file in files]
    message = refusal(comfy, graph, add_loader(graph, configs, **arguments))
    assert message.startswith("Stagehand Loader: ")
    return message


def assert_nothing_is_bound():
    assert staged_models()
    for model in staged_models():
        assert all(
            isinstance(slot.table[slot.name], Placeholder)
            for layer in model.layers
            for slot in layer.all_slots
        )
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("stagehand")]


@pytest.mark.parametrize(
    ("change", "node_type", "words"),
    [
        (
            {"computation_device": "disk"},
            "StagehandVRAMConfig",
            ["VRAM Config: computation_device", "Set it to"],
        ),
        ({"onload_device": "ssd"}, "StagehandVRAMConfig", ["onload_device is 'ssd'", "Use cpu, cuda"]),
        (
            {"onload_device": "cuda:7"},
            "StagehandLoader",
            ["wan.safetensors", "onload_device is cuda:7", "Use cuda"],
        ),
        (
            {"offload_device": "GPU-deadbeef"},
            "StagehandLoader",
            ["GPU-deadbeef, which is not a GPU", "Use cuda"],
        ),
        (
            {"computation_dtype": "float8_e4m3fn"},
            "StagehandLoader",
            ["cannot multiply in fp8", "Set it to auto"],
        ),
    ],
)
def test_an_impossible_stage_setting(comfy, cards, monkeypatch, change, node_type, words):
    message = refusal(comfy, *Job("wan", {**DISK, **change}).latent())
    assert all(word in message for word in words), message
    if cards and "which is not a GPU" in message:
        assert all(card.uuid in message for card in cards.cards)

    monkeypatch.setattr("comfyui_stagehand.placement.graph_format.MAX_NODES", 0)  # no plan
    failed = failure(comfy, *Job("wan", {**DISK, **change}).latent())
    assert failed.node_type == node_type and failed.message in message


def test_an_onload_device_that_cannot_hold_its_share(comfy, cards):
    limit = {"vram_gb": 0.1} if cards else {"ram_gb": 0.1}
    message = refusal(comfy, *Job("wan", RESIDENT, models.WAN_MEDIUM, limit).latent())
    where = "on NVIDIA Virtual GPU 0" if cards else "in RAM"
    assert f"wan_medium.safetensors needs at least 281 MiB {where}, where 102 MiB can be had" in message
    assert "Set onload_device to" in message


def test_a_card_too_small_for_one_layer(comfy, machine):
    machine.cards[0].capacity = machine.cards[0].used + 2 * MIB
    assert "even one layer at a time" in refusal(comfy, *Job("wan", DISK, models.WAN_MEDIUM).latent())


@pytest.mark.cpu_only
@pytest.mark.parametrize("staged_nodes", [True, False], ids=["staged", "stock"])
@pytest.mark.parametrize(
    ("output", "noun"), [("model", "diffusion model"), ("clip", "text encoder"), ("vae", "VAE")]
)
def test_using_an_output_that_has_no_file(comfy, output, noun, staged_nodes):
    job = Job("wan", DISK, staged_nodes=staged_nodes)
    only = models.WAN_VAE if output == "model" else models.WAN
    setattr(job, output, add_loader(job.graph, [only])[["model", "clip", "vae"].index(output)])
    job.family = "flux" if output == "clip" else "wan"
    message = refusal(comfy, *job.picture())
    assert (
        f"The Stagehand Loader of {only} has no {noun}" in message
        and f"Add a ModelConfig with a {noun}" in message
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            [models.WAN, models.WAN_B],
            "both give a diffusion model, and a Loader holds one. Give each its own",
        ),
        ([models.WAN_VAE, models.FLUX_VAE], "both give a VAE"),
        (
            [{"file": models.WAN, "part": "vae"}],
            "wan.safetensors is a diffusion model and nothing else. Set part",
        ),
        ([{"file": models.SD15, "part": "audio_vae"}], "part is audio_vae, but ComfyUI finds none in sd15"),
    ],
)
def test_files_that_do_not_make_one_set(comfy, files, words):
    assert words in loader_message(comfy, files)


@pytest.mark.cpu_only
def test_a_text_encoder_that_needs_a_clip_type(comfy):
    shapes = {"encoder.block.23.layer.1.DenseReluDense.wi_1.weight": ((10240, 4096), torch.float8_e4m3fn)}
    write_safetensors(comfy.scratch("text_encoders", "t5.safetensors"), shapes, 0)
    assert "Set clip_type" in loader_message(comfy, ["t5.safetensors"])


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda good: b"", "it is empty"),
        (lambda good: good[: len(good) // 2], "the download did not finish"),
        (lambda good: good[:100], "the download did not finish"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda good: b"\n<!DOCTYPE html><html></html>", "saved web page"),
        (lambda good: b"PK\x03\x04" + good, "not a safetensors file"),
        (lambda good: good[:20] + b"\xff" * 9 + good[29:], "not valid JSON"),
    ],
)
def test_an_unreadable_file(comfy, models_dir, damage, cause):
    good = models.model_path(models_dir, models.WAN).read_bytes()
    comfy.scratch("diffusion_models", "bad.safetensors").write_bytes(damage(good))
    message = loader_message(comfy, ["bad.safetensors"])
    assert "bad.safetensors cannot be read" in message and cause in message and "Download it again" in message


@pytest.mark.cpu_only
@pytest.mark.parametrize("folder", ["diffusion_models", "text_encoders"])
def test_a_lora_chosen_as_a_model(comfy, folder):
    models.write_lora(comfy.scratch(folder, "style.safetensors"), {"diffusion_model.blocks.0.ffn.0": (8, 8)})
    assert "style.safetensors is not a checkpoint" in (
        message := loader_message(comfy, ["style.safetensors"])
    )
    assert "use a LoRA loader" in message


@pytest.mark.cpu_only
def test_a_file_with_nothing_for_the_text_encoder(comfy):
    write_safetensors(
        comfy.scratch("text_encoders", "odd.safetensors"), {"odd.weight": ((4,), torch.float16)}, 0
    )
    assert "takes no weights from odd.safetensors" in loader_message(comfy, ["odd.safetensors"])


@pytest.mark.cpu_only
def test_a_file_that_comfyui_cannot_build(comfy):
    shapes = {
        "text_model.encoder.layers.0.mlp.fc1.weight": ((3072, 768), torch.float16),
        "text_model.final_layer_norm.weight": ((3,), torch.float16),
    }
    write_safetensors(comfy.scratch("text_encoders", "narrow.safetensors"), shapes, 0)
    message = loader_message(comfy, ["narrow.safetensors"])
    assert "cannot build a model from narrow.safetensors" in message and "size mismatch" in message


@pytest.mark.cpu_only
def test_a_name_is_never_a_path(comfy, models_dir):
    real = models.model_path(models_dir, models.WAN)
    for name in (
        "absent.safetensors",
        str(real),
        f"../diffusion_models/{real.name}",
        f"loras/{models.WAN_LORA}",
    ):
        graph = Graph()
        assert f"ModelConfig: there is no {name!r}" in refusal(comfy, graph, add_config(graph, name))


@pytest.mark.cpu_only
def test_a_name_in_two_folders(comfy):
    models.write_wan_vae(comfy.scratch("vae", models.WAN))
    graph = Graph()
    with pytest.raises(Refused, match="is in both diffusion_models and vae"):
        comfy.run(graph, add_config(graph, models.WAN))
    graph = Graph()
    assert (
        comfy.run(graph, add_loader(graph, [add_config(graph, models.WAN, folder="vae")])[2]).latent_dim == 3
    )


@pytest.mark.cpu_only
def test_an_empty_merge(comfy):
    graph = Graph()
    assert "Connect at least one" in failure(comfy, graph, graph.add("StagehandMergeModelConfigs")).message


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def replace(path):
    models.write_wan(path, 512, 2048, 10, seed=9)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(cut_short, "replaced or cut short"), (replace, "replaced or cut short"), (os.remove, "still there")],
)
def test_a_file_that_changes_during_the_run(comfy, fault, words):
    path = comfy.scratch("diffusion_models", "changing.safetensors")
    models.write_wan(path, 512, 2048, 10)
    steps = iter([int, lambda: fault(path)])
    failed = failure(
        comfy, *Job("wan", DISK, path.name).each_step(lambda: next(steps, int)()).latent(steps=3)
    )
    assert failed.node_type == "StagehandSampler" and path.name in failed.message and words in failed.message
    assert_nothing_is_bound()


def test_a_finished_result_survives_a_file_that_vanishes_before_offload(comfy, caplog):
    path = comfy.scratch("diffusion_models", "vanishing.safetensors")
    models.write_wan(path, 128, 256, 2, seed=3)
    expected = comfy.reference(*Job("wan", STOCK).latent())

    def vanish(_):
        # Windows deletes no file that is being read.
        SESSION.run.stage.stop_reading_ahead()
        for model in SESSION.ledger.models:
            model.unbind()
        path.unlink()

    def vanish_when_done(model):
        model = model.clone()
        model.add_callback("on_cleanup", vanish)
        return model

    job = Job("wan", vram("cpu disk disk cuda"), path.name)
    job.model = call(job.graph, job.model, vanish_when_done)[0]
    assert comfy.digest(*job.latent()) == expected
    assert "waits on disk, not its offload_device" in caplog.text


def cancel(*_):
    management.interrupt_current_processing()


def fail(*_):
    raise ValueError("planted")


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("planted")


@pytest.mark.parametrize("staged_nodes", [True, False], ids=["staged", "stock"])
@pytest.mark.parametrize("fault", [cancel, fail, run_out_of_memory])
@pytest.mark.parametrize("settings", [RESIDENT, DISK], ids=["resident", "disk"])
@pytest.mark.parametrize("victim", ["model", "vae"])
@pytest.mark.mainly("gpu")
def test_after_a_fault_inside_a_layer_the_next_run_is_right(comfy, victim, settings, fault, staged_nodes):
    expected = comfy.reference(*Job("wan", STOCK).with_lora().picture())
    handles = []

    def plant(output):
        model = (
            output.first_stage_model.decoder.conv1
            if victim == "vae"
            else output.model.diffusion_model.blocks[1].ffn[0]
        )
        handles.append(model.register_forward_pre_hook(fault))  # runs once the layer is bound
        return output

    job = Job("wan", settings, staged_nodes=staged_nodes).with_lora()
    setattr(job, victim, call(job.graph, getattr(job, victim), plant)[0])
    assert failure(comfy, *job.picture()).cancelled == (fault is cancel)
    handles[0].remove()
    assert_nothing_is_bound()
    if staged_nodes and settings is DISK:
        assert held_bytes() == {}
    assert comfy.digest(*job.picture()) == expected


def test_after_a_cancel_inside_a_stock_text_encode_nothing_is_bound(comfy):
    def plant(clip):
        clip.cond_stage_model.clip_l.transformer.text_model.encoder.layers[
            1
        ].mlp.fc1.register_forward_pre_hook(cancel)
        return clip

    graph = Graph()
    clip = call(graph, add_loader(graph, [models.CLIP_L], DISK)[1], plant)
    clip = graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)  # a clone
    assert failure(comfy, graph, graph.add("CLIPTextEncode", clip=clip, text="a fox")).cancelled
    assert_nothing_is_bound()


def test_a_cancel_stops_the_reading_of_weights(comfy, models_dir):
    def cancel_on_load(model):
        model = model.clone()
        model.add_wrapper(
            "prepare_sampling", lambda proceed, *args, **kwargs: cancel() or proceed(*args, **kwargs)
        )
        return model

    job = Job("wan", vram("cpu cpu cuda cuda"), models.WAN_MEDIUM)
    job.model = call(job.graph, job.model, cancel_on_load)[0]
    assert failure(comfy, *job.latent()).cancelled
    assert bytes_read() < models.model_path(models_dir, models.WAN_MEDIUM).stat().st_size / 4
    assert_nothing_is_bound()


@pytest.mark.cpu_only
def test_a_read_that_fails_while_a_model_is_built_is_named_and_forgotten(comfy, models_dir, monkeypatch):
    shutil.copy(
        models.model_path(models_dir, models.WAN_FP8_SCALED), comfy.scratch("diffusion_models", "a.sft")
    )

    def fail(*arguments, **options):
        raise OSError(5, "The drive went away")

    with monkeypatch.context() as patches, pytest.raises((Refused, Failed)) as refusal:
        patches.setattr("comfyui_stagehand.placement.weights.reading.RangeReader.read", fail)
        comfy.run(*Job("wan", DISK, "a.sft").latent())
    assert "The drive went away" in refusal.value.message and "cannot build" not in refusal.value.message
    expected = comfy.reference(*Job("wan", STOCK, models.WAN_FP8_SCALED).latent())
    assert comfy.digest(*Job("wan", DISK, "a.sft").latent()) == expected

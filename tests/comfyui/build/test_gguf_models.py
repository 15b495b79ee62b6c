"""GGUF models stay packed, and give what stock gives on their dequantised weights."""

import re

import gguf
import pytest
import safetensors.torch
import sentencepiece
import torch
from huggingface_hub import hf_hub_download

from comfyui_stagehand.placement.units import MIB
from comfyui_stagehand.placement.weights.file import WeightFile
from harness import Refused
from jobs import DISK, PLACEMENTS, RAM, RESIDENT, STOCK, Job, add_loader, bytes_read, held_bytes, vram
from plans import codes, described, plan, stage
from testbed import architectures, gguf_files, models
from testbed.gguf_files import dequantised, write_gguf
from testbed.graphs import Graph
from testbed.random_weights import Normal, write_safetensors

Type = gguf.GGMLQuantizationType


def packed_wan(comfy, kind, sizes=(128, 256, 2)):
    """Writes the model and its dequantised twin, and gives their names."""
    shapes, path = architectures.wan(*sizes), comfy.scratch("diffusion_models", f"wan-{kind}.gguf")
    write_gguf(path, "wan", shapes, kind)
    safetensors.torch.save_file(dequantised(path, shapes), path.with_suffix(".safetensors"))
    return path.name, path.with_suffix(".safetensors").name


@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K"])
def test_a_model_equals_stock_on_its_dequantised_weights_wherever_it_waits(comfy, kind, lora):
    packed, plain = packed_wan(comfy, kind)
    expected = comfy.digest(*Job("wan", STOCK, plain).with_lora(lora).latent())
    assert not lora or expected != comfy.digest(*Job("wan", STOCK, plain).latent())
    for settings in PLACEMENTS.values():
        assert comfy.digest(*Job("wan", settings, packed).with_lora(lora).latent()) == expected


@pytest.mark.parametrize(
    "settings",
    [RESIDENT, vram("cpu cpu disk cuda", "float32 bfloat16 float8_e4m3fn auto")],
    ids=["resident", "ram"],
)
@pytest.mark.mainly("cpu")
def test_at_rest_it_takes_what_the_plan_says_and_its_file_does(comfy, cards, settings):
    path = comfy.scratch("diffusion_models", "packed.gguf")
    write_gguf(path, "wan", architectures.wan(512, 2048, 2), "Q4_K")
    models.write_lora(
        comfy.scratch("loras", "wide.safetensors"), {"diffusion_model.blocks.0.ffn.0": (2048, 512)}
    )
    job = Job("wan", settings, path.name).patched(
        "LoraLoaderModelOnly", lora_name="wide.safetensors", strength_model=1.0
    )
    component = plan(*job.latent())["components"][0]
    comfy.run(*job.latent(steps=1))
    (held,) = held_bytes().values()
    assert 0.95 < held / path.stat().st_size <= 1 and component["weights_mb"] == pytest.approx(
        held / MIB, abs=0.1
    )
    assert component["stages"]["offload"]["dtype"] == "Q4_K"


def test_the_plan_covers_the_unpacking(comfy, machine):
    write_gguf(
        comfy.scratch("diffusion_models", "packed.gguf"), "wan", architectures.wan(1024, 4096, 2), "Q5_K"
    )
    job, card = Job("wan", RESIDENT, "packed.gguf").latent(steps=1), machine.cards[0]
    parts = stage(plan(*job), "sample")["parts_mb"][card.uuid]
    comfy.run(*job)
    assert 0.8 < card.peak / MIB / (sum(parts["weights"].values()) + parts["working"]) <= 1


@pytest.mark.mainly("gpu")
def test_another_type_takes_the_slower_path_with_a_warning(comfy, caplog):
    packed, plain = packed_wan(comfy, "IQ4_NL")
    assert "slow_type" in codes(plan(*Job("wan", RAM, packed).latent())["warnings"])
    assert comfy.digest(*Job("wan", RAM, packed).latent()) == comfy.digest(*Job("wan", STOCK, plain).latent())
    assert "IQ4_NL weights are unpacked on the CPU" in caplog.text


def in_llama_cpps_names(shapes, architecture, blocks):
    """By the package's own table, which its converter uses."""
    table = gguf.get_tensor_name_map(architecture, blocks)
    names = {name: table.get_name(name, try_suffixes=(".weight", ".bias")) for name in shapes}
    return {new: name for name, new in names.items() if new}


def encode(file, settings, clip_type, text="Rain on a tin roof, rain"):
    graph = Graph()
    if settings == STOCK:
        clip = graph.add("CLIPLoader", clip_name=file, type=clip_type)
    else:
        clip = add_loader(graph, [file], settings, clip_type=clip_type)[1]
    return graph, graph.add("CLIPTextEncode", clip=clip, text=text)


@pytest.mark.mainly("gpu")
def test_t5_equals_stock_and_reads_only_the_rows_of_its_prompt(comfy):
    shapes = architectures.t5("t5_config_base")
    names = in_llama_cpps_names(shapes, gguf.MODEL_ARCH.T5ENCODER, 12)
    stored, path = (
        {new: shapes[name] for new, name in names.items()},
        comfy.scratch("text_encoders", "t5.gguf"),
    )
    write_gguf(path, "t5encoder", stored, "Q6_K", is_packed=lambda name: "rel_b" not in name)
    plain = {names[new]: tensor for new, tensor in dequantised(path, stored).items()}
    safetensors.torch.save_file(plain, path.with_suffix(".safetensors"))
    assert plain.keys() == shapes.keys()

    expected = comfy.digest(*encode("t5.safetensors", STOCK, "stable_audio"))
    assert comfy.digest(*encode("t5.gguf", DISK, "stable_audio")) == expected
    assert bytes_read() < path.stat().st_size - 0.99 * 32128 * 768 / 256 * 210
    assert comfy.digest(*encode("t5.gguf", RESIDENT, "stable_audio")) == expected


def describe_vocabulary(writer, path):
    """As llama.cpp's converter does."""
    model = sentencepiece.SentencePieceProcessor(model_file=path)
    numbers = range(len(model))
    writer.add_tokenizer_model("t5")
    writer.add_token_list([model.id_to_piece(each) for each in numbers])
    writer.add_token_scores([model.get_score(each) for each in numbers])
    writer.add_token_types(
        [2 if model.is_unknown(each) else 3 if model.is_control(each) else 1 for each in numbers]
    )
    writer.add_eos_token_id(model.eos_id())
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    # In the model's bytes the table follows its name, a tag and a length of three bytes.
    tail = model.serialized_model_proto().partition(b"nmt_nfkc\x12")[2]
    length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(tail[:3]))
    writer.add_precompiled_charsmap(tail[3 : 3 + length])
    return model


@pytest.mark.cpu_only
def test_umt5_gets_its_tokenizer_from_the_header(comfy):
    shapes = architectures.t5("umt5_config_xxl")
    names = in_llama_cpps_names(shapes, gguf.MODEL_ARCH.T5ENCODER, 24)
    path, original = comfy.scratch("text_encoders", "umt5.gguf"), []
    trained = hf_hub_download("google-t5/t5-base", "spiece.model")
    stored = {new: shapes[name] for new, name in names.items()}
    gguf_files.write_sparse_gguf(
        path, "t5encoder", stored, lambda writer: original.append(describe_vocabulary(writer, trained))
    )

    text = "Ein \N{FULLWIDTH LATIN CAPITAL LETTER F}uchs,  déjà vu: \N{LATIN SMALL LIGATURE FI}ne 狐 12.5%"
    graph, encoded = encode(path.name, DISK, "auto", text)
    found = plan(graph, encoded, machine=described("one-24gb"))
    assert found["components"][0]["weights_mb"] == pytest.approx(path.stat().st_size / MIB, rel=0.001)
    (card,) = described("one-24gb")["gpus"]
    assert stage(found, "encode")["parts_mb"][card["uuid"]]["working"] < 1024  # the table unpacked is 4 GiB
    clip = comfy.run(graph, graph.prompt[encoded.id]["inputs"]["clip"])
    tokens = [token for token, _ in clip.tokenize(text)["umt5xxl"][0] if token]
    assert tokens == [*original[0].encode(text), original[0].eos_id()]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("class_name", "architecture"), [("Qwen25_7BVLI", "qwen2vl"), ("Qwen3_4B", "qwen3")])
def test_qwen_gets_every_weight_but_a_vision_towers(comfy, class_name, architecture):
    from comfy.text_encoders import llama

    operations = architectures.eager_operations()
    shapes = architectures.shapes_of(
        lambda: getattr(llama, class_name)({}, torch.float32, "meta", operations)
    )
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith("visual.")}
    names = in_llama_cpps_names(shapes, gguf.MODEL_ARCH[architecture.upper()], 36)
    path = comfy.scratch("text_encoders", "qwen.gguf")
    gguf_files.write_sparse_gguf(path, architecture, {new: shapes[name] for new, name in names.items()})
    assert (
        WeightFile(str(path), "qwen").header.entries.keys()
        == set(names.values())
        >= {name for name in shapes if "lm_head" not in name}
    )

    graph, encoded = encode(path.name, DISK, "qwen_image" if "vl" in architecture else "lumina2")
    found = plan(graph, encoded, machine=described("one-24gb"))
    assert found["valid"] and stage(found, "encode")["estimate"] == "traced"
    assert found["components"][0]["weights_mb"] == pytest.approx(path.stat().st_size / MIB, rel=0.001)
    clip = graph.prompt[encoded.id]["inputs"]["clip"]
    assert comfy.run(graph, clip).tokenize("a fox")
    if "vl" in architecture:
        towers = [
            each
            for name, each in comfy.run(graph, clip).cond_stage_model.named_modules()
            if name.endswith(".visual")
        ]
        with pytest.raises(RuntimeError, match=re.escape("qwen.gguf has no vision tower")):
            towers[0](torch.zeros(1))


def wan_with(comfy, change):
    """The small Wan in Q8_0, as it is and with its shapes changed."""
    shapes = architectures.wan(128, 256, 2)
    for name, each in (("whole.gguf", shapes), ("changed.gguf", change(dict(shapes)))):
        write_gguf(
            comfy.scratch("diffusion_models", name),
            "wan",
            each,
            "Q8_0",
            is_packed=lambda name: "modulation" not in name,
        )


@pytest.mark.cpu_only
def test_a_file_without_its_axes_of_size_one_gives_the_whole_files_result(comfy, monkeypatch):
    # The same values, whatever a tensor's shape is.
    monkeypatch.setattr(gguf_files, "usual_values", lambda name, shape: Normal(0.0, 0.05))
    wan_with(comfy, lambda shapes: {name: tuple(n for n in each if n != 1) for name, each in shapes.items()})
    expected = comfy.digest(*Job("wan", DISK, "whole.gguf").latent())
    assert comfy.digest(*Job("wan", DISK, "changed.gguf").latent()) == expected


@pytest.mark.cpu_only
@pytest.mark.parametrize("weight", ["blocks.1.ffn.2.weight", "time_embedding.0.bias", "blocks.1.modulation"])
def test_a_file_that_lacks_a_weight_is_refused_at_the_queue_by_that_weights_name(comfy, weight):
    wan_with(comfy, lambda shapes: {name: each for name, each in shapes.items() if name != weight})
    with pytest.raises(Refused, match=re.escape(f"changed.gguf lacks the weight {weight}, which")):
        comfy.run(*Job("wan", DISK, "changed.gguf").latent())


@pytest.mark.cpu_only
def test_a_safetensors_file_that_lacks_a_weight_runs_as_in_stock_with_a_warning(comfy):
    shapes = architectures.wan(128, 256, 2)
    del shapes["blocks.1.ffn.2.bias"]
    write_safetensors(
        comfy.scratch("diffusion_models", "a.safetensors"), models.in_dtype(shapes, torch.float16)
    )
    found = plan(*Job("wan", DISK, "a.safetensors").latent())
    (warning,) = (each for each in found["warnings"] if each["code"] == "missing_weight")
    assert found["valid"] and "lacks the weight blocks.1.ffn.2.bias" in warning["message"]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("suffix", "name"), [(".weight.quant_state.bitsandbytes__nf4", "NF4"), (".wscales", "SVDQuant")]
)
def test_a_format_that_is_not_read_is_named_and_not_called_damaged(comfy, suffix, name):
    shapes = {
        **architectures.wan(128, 256, 2),
        "blocks.0.ffn.2.weight": (16384, 1),
        f"blocks.0.ffn.2{suffix}": (8,),
    }
    write_safetensors(
        comfy.scratch("diffusion_models", "a.safetensors"), models.in_dtype(shapes, torch.float16)
    )
    with pytest.raises(Refused, match=f"its weights are in the {name}") as refusal:
        comfy.run(*Job("wan", DISK, "a.safetensors").latent())
    assert "damaged" not in refusal.value.message

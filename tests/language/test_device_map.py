"""Device maps for Transformers models, and the command that gives them."""

import json

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from comfyui_stagehand.cli.main import main
from comfyui_stagehand.placement.devices import machine_json
from comfyui_stagehand.placement.language.device_map import plan_device_map
from comfyui_stagehand.placement.policy import Policy
from comfyui_stagehand.placement.units import GIB, MIB
from comfyui_stagehand.placement.weights.file import WeightFile
from machine_files import described
from testbed.random_weights import write_sparse

SMALL, LARGE = (card["uuid"] for card in described("24gb-and-12gb")["gpus"])
NO_GPU = {"gpus": [], "host": {"total_mb": 8192}}
ON_CPU = {"allow_cpu": True, "cpu_memory_mb": 32768}
BLOCK_BYTES = 605 * MIB


@pytest.fixture(scope="module")
def gpt2():
    return snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])


def llama(folder, layers, **more):
    """With 40 layers it is Llama 2 13B, 24.2 GiB. The folder has its config alone."""
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "float16"}
    (folder / "config.json").write_text(json.dumps({**config, **sizes, "num_hidden_layers": layers, **more}))
    return folder


def mapped(folder, machine=None, **policy):
    machine = machine_json.from_json(machine or described("24gb-and-12gb"))
    return plan_device_map(folder, Policy.parse(**policy), machine)


def bytes_by_device(folder, found):
    """Counted from Transformers' own model, by the map's rule that the longest prefix wins."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    sizes = dict.fromkeys(found.max_memory, 0)
    for name, weight in model.named_parameters():
        prefix = max(
            (each for each in found.device_map if f"{name}.".startswith(f"{each}.") or not each), key=len
        )
        sizes[found.device_map[prefix]] += weight.numel() * getattr(torch, found.dtype).itemsize
    return sizes


def test_gpt2_loads_under_a_cpu_budget_with_the_same_logits(gpt2, monkeypatch):
    monkeypatch.setattr(WeightFile, "read_into", None)
    found = mapped(gpt2, NO_GPU, allow_cpu=True, cpu_memory_mb=480)
    assert (found.device_map, found.max_memory, found.visible_devices) == (
        {"": "cpu"},
        {"cpu": 480 * MIB},
        [],
    )
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[464, 3290, 318, 257]])
    model = load(gpt2, device_map=found.device_map, max_memory=found.max_memory, dtype=found.dtype)
    with torch.inference_mode():
        assert torch.equal(model(tokens).logits, load(gpt2)(tokens).logits)
    assert found.weight_bytes["cpu"] == model.get_memory_footprint()
    assert mapped(gpt2, NO_GPU, allow_cpu=True, cpu_memory_mb=470).blockers[0].code == "host_ram"


@pytest.mark.parametrize("layers", [4, 35, 36, 40, 46, 52])
@pytest.mark.parametrize("require_all", [False, True])
def test_a_map_respects_each_cards_ceiling(tmp_path, layers, require_all):
    found = mapped(llama(tmp_path, layers), require_all=require_all)
    assert found.visible_devices == [LARGE, SMALL][: 1 + (require_all or layers > 36)]
    ceilings = {0: (24200 - 1536) * MIB, 1: (12000 - 1536) * MIB}
    for slot, size in bytes_by_device(tmp_path, found).items():
        assert 0 < size <= found.max_memory[slot] == ceilings[slot]
        assert found.weight_bytes[slot] == pytest.approx(size, abs=MIB)
    assert all(name.count(".") <= 2 for name in found.device_map)  # no decoder layer is cut


def test_the_cpu_takes_the_rest_only_with_consent_and_says_so(tmp_path):
    (blocker,) = (refused := mapped(llama(tmp_path, 70))).blockers
    assert blocker.code == "vram" and "turn on allow_cpu" in blocker.message and refused.device_map == {}
    found = mapped(tmp_path, **ON_CPU)
    assert [each.code for each in found.warnings] == ["cpu_offload"]
    assert all(size <= found.max_memory[slot] for slot, size in bytes_by_device(tmp_path, found).items())
    assert found.weight_bytes["cpu"] < 70 * BLOCK_BYTES - 28 * GIB
    assert "cpu" not in mapped(llama(tmp_path, 40), **ON_CPU).max_memory
    assert mapped(tmp_path, NO_GPU).blockers[0].code == "cpu_not_allowed"


def test_single_keeps_to_the_primary_device(tmp_path):
    found = mapped(llama(tmp_path, 8), mode="single")
    assert (found.device_map, found.visible_devices) == ({"": 0}, [SMALL])
    assert "set mode to auto" in mapped(llama(tmp_path, 40), mode="single").blockers[0].message


def test_overrides_lock_modules_with_the_weights_tied_to_them(tmp_path):
    llama(tmp_path, 12, tie_word_embeddings=True)
    found = mapped(tmp_path, mode="manual", overrides="LM_head = 2222\nmodel.layers.1=cpu", **ON_CPU)
    assert {name: slot for name, slot in found.device_map.items() if slot != 0} == {
        "model.embed_tokens": 1,
        "lm_head": 1,
        "model.layers.1": "cpu",
    }


@pytest.mark.parametrize(
    ("policy", "computer", "code", "words"),
    [
        ({"overrides": "head=main"}, None, "unknown_role", "lm_head"),
        ({"overrides": "model.layers.1.mlp=main"}, None, "unknown_role", "model.layers.0"),
        ({"overrides": "model=main\nmodel.norm=second"}, None, "conflict", "model.norm=second"),
        ({"overrides": "model=main"}, None, "vram", "check the overrides"),
        ({"overrides": "lm_head=cpu"}, None, "cpu_not_allowed", "allow_cpu"),
        ({"primary_device": "GPU-9"}, None, "unknown_device", LARGE),
        (
            {"eligible_devices": SMALL},
            described("24gb-and-12gb", device=None),
            "hidden_device",
            "--cuda-device",
        ),
        ({"require_all": True, "overrides": "model=second\nlm_head=second"}, None, "require_all", "every"),
    ],
)
def test_the_blockers_are_a_plans(tmp_path, policy, computer, code, words):
    found = mapped(llama(tmp_path, 20), computer, **policy)
    assert [each.code for each in found.blockers] == [code] and words in found.blockers[0].message
    assert (found.valid, found.status) == (False, "restart-required" if computer else "blocked")


def test_gptq_is_blocked_in_auto_and_sized_packed_in_single(tmp_path):
    llama(tmp_path, 40, quantization_config={"quant_method": "gptq", "bits": 4})
    shapes = {f"self_attn.{each}_proj": 5120 for each in "qkvo"} | {
        f"mlp.{each}_proj": 13824 for each in ("up", "gate", "down")
    }
    layout = {
        f"model.layers.{layer}.{name}.qweight": ((5120 // 2, width), torch.uint8)
        for layer in range(40)
        for name, width in shapes.items()
    }
    write_sparse(tmp_path / "model.safetensors", layout)
    (blocker,) = mapped(tmp_path).blockers
    assert blocker.code == "unsupported_quantization" and "Set mode to single" in blocker.message
    found = mapped(tmp_path, mode="single")
    assert found.device_map == {"": 0}
    assert found.weight_bytes[0] == pytest.approx(40 * BLOCK_BYTES / 4 + 2 * 32000 * 5120 * 2, rel=0.001)


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({}, "missing_file"),
        ({"config.json": "<html>"}, "bad_file"),
        ({"config.json": '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'}, "bad_file"),
        (
            {"config.json": '{"model_type": "gpt2"}', "model.safetensors": "version https://git-lfs"},
            "bad_file",
        ),
    ],
)
def test_a_folder_that_is_no_model_is_a_blocker(tmp_path, files, code):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert [each.code for each in mapped(tmp_path).blockers] == [code]


def test_the_command_prints_the_map_and_exits_by_its_validity(tmp_path, capsys):
    (machine := tmp_path / "machine.json").write_text(json.dumps(described("24gb-and-12gb")), "utf-16")
    command = ["device-map", str(llama(tmp_path, 40)), "--machine", str(machine)]
    assert main(command) == 0 and f"CUDA_VISIBLE_DEVICES={LARGE},{SMALL}" in capsys.readouterr().out
    assert main([*command, "--mode", "single", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["blockers"][0]["code"] == "vram"
    assert main([*command, "--override", "lm_head"]) == 2 and "name=device" in capsys.readouterr().err
    machine.write_text("{")
    assert main(command) == 2 and "cannot be read as JSON" in capsys.readouterr().err

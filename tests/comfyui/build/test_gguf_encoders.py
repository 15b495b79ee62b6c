"""Language models as llama.cpp's converter writes them: names, row order, norms, towers and tokenizers."""

import io
import json
import re
from functools import cache

import comfy.ops
import comfy.sd
import gguf
import pytest
import safetensors.torch
import sentencepiece
import torch
from comfy.text_encoders import llama
from huggingface_hub import hf_hub_download

from comfyui_stagehand.placement.comfyui import compat
from comfyui_stagehand.placement.weights.deferring import deferring, placeholders
from comfyui_stagehand.placement.weights.file import WeightFile
from harness import Refused
from jobs import DISK, add_loader
from plans import codes, described, plan, stage
from testbed import architectures, gguf_files
from testbed.graphs import Graph

pytestmark = pytest.mark.cpu_only

Q8_0 = gguf.GGMLQuantizationType.Q8_0
HAS_QWEN3_VL = hasattr(comfy.sd.TEModel, "QWEN3VL_4B")


@cache
def name_table(architecture):
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 64)


def stored_name(name, architecture):
    """By the package's own table, which the converter uses."""
    return name_table(architecture).get_name(name, try_suffixes=(".weight", ".bias"))


def interleaved(weight, heads):
    """llama.cpp rotates neighbours, where Transformers rotates a head's two halves against each other."""
    first, second = weight.unflatten(0, (heads, 2, -1)).unbind(1)
    return torch.stack([first, second], 2).flatten(0, 2)


def write(path, architecture, tensors, describe=id, packed=lambda name: False, **splitting):
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    describe(writer)
    for name, tensor in tensors.items():
        values = tensor.float().contiguous().numpy()
        if packed(name):
            writer.add_tensor(name, gguf.quants.quantize(values, Q8_0), raw_dtype=Q8_0)
        else:
            writer.add_tensor(name, values)
    gguf_files.finish(writer)


def as_comfyui_gets_it(path):
    with deferring():
        weights = compat.text_encoder_state_dict(WeightFile(str(path), path.name))
    return {name: each.clone() for name, each in weights.items()}


def describe_heads(writer, heads, key_heads):
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)


@pytest.mark.parametrize("is_packed", [False, True], ids=["F32", "Q8_0"])
def test_a_trained_llama_gives_the_hidden_states_of_transformers(tmp_path, is_packed):
    import transformers

    try:
        reference = transformers.AutoModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").float()
    except OSError:
        pytest.skip("the hub does not give SmolLM2")
    config, tensors = reference.config, {}
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in reference.state_dict().items():
        count = heads.get(name.split(".")[-2])
        tensors[stored_name(f"model.{name}", "llama")] = interleaved(weight, count) if count else weight
    path = tmp_path / "smol.gguf"
    write(
        path,
        "llama",
        tensors,
        lambda w: describe_heads(w, *heads.values()),
        lambda n: is_packed and "norm" not in n,
    )

    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = {name: getattr(config, name) for name in (*names, "num_key_value_heads", "rms_norm_eps")}
    own = llama.Llama2Config(**sizes, rope_theta=100_000.0)
    own.head_dim = 64
    model = llama.Llama2_(own, "cpu", torch.float32, comfy.ops.manual_cast)
    model.load_state_dict(
        {name.removeprefix("model."): each for name, each in as_comfyui_gets_it(path).items()}
    )
    tokens = torch.tensor([[504, 2365, 6354, 16438, 690, 260, 23790, 2767, 30]])
    with torch.no_grad():
        found, expected = model(tokens)[0], reference(tokens).last_hidden_state
    assert (found - expected).norm() / expected.norm() < (0.05 if is_packed else 1e-4)


@pytest.mark.parametrize("start", [0, 5, 70])
def test_any_piece_of_reordered_rows_can_be_read(tmp_path, start):
    weight, path = torch.arange(16 * 8.0).view(16, 8), tmp_path / "a.gguf"
    write(path, "llama", {"blk.0.attn_q.weight": interleaved(weight, 2)}, lambda w: describe_heads(w, 2, 1))
    (loaded,) = placeholders(WeightFile(str(path), "a")).values()
    loaded.source.read_into(piece := torch.empty(50), start)
    assert piece.equal(weight.view(-1)[start : start + 50])


def trained_pieces():
    text, model = ["a red fox runs over the hill at dawn and a grey owl looks on"] * 20, io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=model, model_type="bpe", vocab_size=310, minloglevel=2,
        pad_id=0, eos_id=1, bos_id=2, unk_id=3, eos_piece="<eos>", bos_piece="<bos>", byte_fallback=True,
        add_dummy_prefix=False, normalization_rule_name="identity", remove_extra_whitespaces=False,
        user_defined_symbols=["<start_of_turn>", "\N{LOWER ONE EIGHTH BLOCK}" * 3],
    )  # fmt: skip
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def describe_gemmas_vocabulary(writer):
    model = trained_pieces()
    pieces = [model.id_to_piece(each) for each in range(len(model))]
    pieces[5] = "   "
    kinds = [
        3 if number < 5 else 4 if number == 5 else 6 if model.is_byte(number) else 1
        for number in range(len(model))
    ]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores([model.get_score(each) for each in range(len(model))])
    writer.add_token_types(kinds)
    for name, number in (("pad", 0), ("eos", 1), ("bos", 2), ("unk", 3)):
        getattr(writer, f"add_{name}_token_id")(number)
    writer.add_add_space_prefix(False)


def test_gemma_gets_its_norms_its_tables_last_rows_and_its_tokenizer_back(tmp_path):
    norms = (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
        "self_attn.q_norm",
    )
    expected = {f"model.layers.0.{name}.weight": torch.arange(4) / 8 + n for n, name in enumerate(norms)}
    stored = {stored_name(name, "gemma3"): weight + 1 for name, weight in expected.items()}
    table, path = torch.arange(262144.0).view(-1, 1), tmp_path / "gemma.gguf"
    write(path, "gemma3", {**stored, "token_embd.weight": table}, describe_gemmas_vocabulary)
    found = as_comfyui_gets_it(path)
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=found.pop("spiece_model").numpy().tobytes())
    assert found.pop("model.embed_tokens.weight").equal(torch.cat([table, torch.zeros(64, 1)]))
    assert {name: each.tolist() for name, each in found.items()} == {
        n: e.tolist() for n, e in expected.items()
    }
    text = "<start_of_turn>a red   owl, déjà 狐 over the hill"
    assert tokenizer.encode(text, add_bos=True) == trained_pieces().encode(text, add_bos=True)


def test_mistrals_tokenizer_is_rebuilt_from_a_byte_level_vocabulary(tmp_path):
    import tokenizers

    bpe = pytest.importorskip(
        "comfy.text_encoders.bpe_tokenizer", reason="older ones need an old Transformers"
    )

    trained = tokenizers.Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    special, words = ["<unk>", "<s>", "</s>", "[INST]"], [trained.id_to_token(each) for each in range(3000)]

    def describe(writer):
        describe_heads(writer, 1, 1)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("tekken")
        writer.add_token_list(special + words)
        writer.add_token_types([3] * len(special) + [1] * len(words))

    write(path := tmp_path / "mistral.gguf", "llama", {"output_norm.weight": torch.ones(4)}, describe)
    tekken = as_comfyui_gets_it(path)["tekken_model"]
    assert json.loads(tekken.numpy().tobytes())["config"]["default_num_special_tokens"] == 4
    tokens = bpe.from_tekken_json(tekken.numpy().tobytes())("[INST] the world is\n")
    expected = [each + len(special) for each in trained.encode(" the world is\n").ids]
    assert tokens["input_ids"][-len(expected) - 1 :] == [3, *expected]


def tower_tensors(tower, architecture, deep_blocks=()):
    """What the converter makes of a tower. The values may be tensors or meta tensors."""
    stored = {}
    for name, weight in tower.items():
        kind = name.rpartition(".")[2]
        if name.endswith("patch_embed.proj.weight"):
            stored |= {"v.patch_embd.weight": weight[:, :, 0], "v.patch_embd.weight.1": weight[:, :, 1]}
        elif ".qkv." in name and architecture == "qwen2vl":
            names = (stored_name(name.replace("qkv", each), "mmproj") for each in "qkv")
            stored |= dict(zip(names, weight.chunk(3), strict=True))
        elif found := re.search(r"deepstack_merger_list\.(\d)\.(?:linear_)?(\w+)", name):
            stored[f"v.deepstack.{deep_blocks[int(found[1])]}.{found[2]}.{kind}"] = weight
        elif found := re.search(r"merger\.(norm|linear_fc1|linear_fc2)", name):
            part = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[found[1]]
            stored[f"{part}.{kind}"] = weight
        else:
            name = re.sub("^vision_model", "vision_tower.vision_model", name).replace("_weight", ".weight")
            stored[stored_name(name, "mmproj")] = weight + 1 if "soft_emb_norm" in name else weight
    return stored


def test_a_towers_parts_are_joined_as_they_were(tmp_path):
    shapes = {
        "visual.patch_embed.proj.weight": (4, 3, 2, 2, 2),
        "visual.blocks.0.attn.qkv.weight": (12, 4),
        "visual.blocks.0.attn.qkv.bias": (12,),
        "visual.merger.mlp.2.weight": (4, 4),
    }
    tower = {name: torch.rand(shape) for name, shape in shapes.items()}
    write(path := tmp_path / "Qwen2.5-VL-7B-Q4_K_M.gguf", "qwen2vl", {"output_norm.weight": torch.ones(4)})
    write(tmp_path / "mmproj-qwen2.5-vl-7b-f16.gguf", "clip", tower_tensors(tower, "qwen2vl"))
    write(tmp_path / "mmproj-Qwen2.5-VL-3B-f16.gguf", "clip", {"v.post_ln.weight": torch.ones(4000)})
    found = as_comfyui_gets_it(path)
    assert found.keys() == {*tower, "model.norm.weight"}
    assert all(found[name].equal(weight) for name, weight in tower.items())


def write_full_size(comfy, model_class, architecture, describe=id, with_tower=True):
    with torch.device("meta"):
        weights = model_class({}, torch.float32, "meta", architectures.eager_operations()).state_dict()
    tower = {
        n: each for n, each in weights.items() if n.startswith(("visual.", "vision_model.", "multi_modal"))
    }
    names = {name: name.replace("model.lm_head", "lm_head") for name in weights.keys() - tower.keys()}
    shapes = {stored_name(new, architecture): tuple(weights[name].shape) for name, new in names.items()}
    if architecture == "gemma3":
        shapes["token_embd.weight"] = (262144, shapes["token_embd.weight"][1])
    gguf_files.write_sparse_gguf(
        comfy.scratch("text_encoders", "lm-Q8_0.gguf"), architecture, shapes, describe
    )
    if tower and with_tower:
        stored = tower_tensors(tower, architecture, (5, 11, 17))
        path = comfy.scratch("text_encoders", "lm-mmproj-F16.gguf")
        gguf_files.write_sparse_gguf(
            path, "clip", {name: tuple(each.shape) for name, each in stored.items()}, matrices="F16"
        )


def encoded(clip_type, file="lm-Q8_0.gguf"):
    graph = Graph()
    clip = add_loader(graph, [file], DISK, clip_type=clip_type)[1]
    return graph, graph.add("CLIPTextEncode", clip=clip, text="a red fox")


def qwen3_vl():
    from comfy.text_encoders.qwen3vl import Qwen3VL

    return type("Qwen3VL_4B", (Qwen3VL,), {"model_type": "qwen3vl_4b"})


FULL_SIZE = {
    "Llama 3": (lambda: llama.Llama2, "llama", "hidream", lambda writer: describe_heads(writer, 32, 8)),
    "Gemma 2": (lambda: llama.Gemma2_2B, "gemma2", "lumina2", describe_gemmas_vocabulary),
    "Gemma 3": (lambda: llama.Gemma3_4B, "gemma3", "lumina2", describe_gemmas_vocabulary),
    "Gemma 3 with its tower": (lambda: llama.Gemma3_12B, "gemma3", "lumina2", describe_gemmas_vocabulary),
    "Qwen 2.5 VL": (lambda: llama.Qwen25_7BVLI, "qwen2vl", "qwen_image", id),
    "Qwen 3 VL": (qwen3_vl, "qwen3vl", "krea2", id),
}


@pytest.mark.parametrize("family", FULL_SIZE)
def test_each_family_fills_every_weight_of_comfyuis_encoder_and_stays_packed(comfy, family):
    model_class, architecture, clip_type, describe = FULL_SIZE[family]
    try:
        model_class = model_class()
    except (AttributeError, ImportError):
        pytest.skip(f"this ComfyUI has no {family}")
    if family == "Llama 3":  # the class has LLaVA's vocabulary unless it is told
        model_class = lambda config, *args: llama.Llama2({"vocab_size": 128256}, *args)  # noqa: E731
    write_full_size(comfy, model_class, architecture, describe)
    found = plan(*encoded(clip_type), machine=described("one-24gb"))
    assert (found["verdict"], stage(found, "encode")["estimate"], found["warnings"]) == ("fits", "traced", [])
    files_mb = sum(each.stat().st_size for each in (comfy.base_dir / "models").rglob("*.gguf")) / 2**20
    assert found["components"][0]["weights_mb"] == pytest.approx(files_mb, rel=0.04)


def test_a_tower_beside_the_small_gemma_3_does_not_keep_it_from_encoding(comfy):
    write_full_size(
        comfy, getattr(llama, "Gemma3_4B_Vision", llama.Gemma3_4B), "gemma3", describe_gemmas_vocabulary
    )
    assert stage(plan(*encoded("lumina2"), machine=described("one-24gb")), "encode")["estimate"] == "traced"


def test_qwen3_vl_without_its_tower_is_still_qwen3_vl_or_is_refused_by_name(comfy):
    write_full_size(comfy, llama.Qwen3_4B, "qwen3vl")
    graph, output = encoded("krea2" if HAS_QWEN3_VL else "lumina2")
    if not HAS_QWEN3_VL:
        with pytest.raises(
            Refused, match="is a qwen3vl language model, and this ComfyUI has no text encoder"
        ):
            comfy.run(graph, output)
        return
    assert "missing_weight" not in codes(plan(graph, output, machine=described("one-24gb"))["warnings"])
    clip = comfy.run(graph, graph.prompt[output.id]["inputs"]["clip"])
    assert type(clip.cond_stage_model).__module__ == "comfy.text_encoders.krea2"


def test_a_tower_that_is_chosen_by_itself_is_named(comfy):
    write(comfy.scratch("text_encoders", "mmproj.gguf"), "clip", {"v.blk.0.ln1.weight": torch.ones(4)})
    with pytest.raises(Refused, match=r"it is a vision tower \(mmproj\)\. Choose the language model's file"):
        comfy.run(*encoded("qwen_image", "mmproj.gguf"))


def test_a_split_t5_of_which_only_the_first_part_names_its_kind_gives_the_whole_files_result(comfy):
    shapes = architectures.t5("t5_config_base")
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) * 0.02 for name, shape in shapes.items()}
    safetensors.torch.save_file(weights, whole := comfy.scratch("text_encoders", "t5.safetensors"))
    stored = {stored_name(name, "t5encoder"): weight for name, weight in weights.items()}
    write(whole.with_suffix(".gguf"), "t5encoder", stored, split_max_tensors=len(stored) // 3 + 1)
    later = gguf.GGUFReader(whole.with_name("t5-00002-of-00003.gguf"))
    assert "general.architecture" not in later.fields
    del later
    found = comfy.digest(*encoded("stable_audio", "t5-00001-of-00003.gguf"))
    assert found == comfy.digest(*encoded("stable_audio", whole.name))

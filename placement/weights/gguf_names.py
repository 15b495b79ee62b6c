"""Text encoders in GGUF have llama.cpp's tensor names and layouts. ComfyUI wants those of Transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .gguf_tokenizers import SENTENCEPIECE, TEKKEN
from .header import BadHeader, TensorEntry

Entries = dict[str, TensorEntry]


@dataclass(frozen=True)
class _Names:
    blocks: str
    in_block: Mapping[str, str]
    rest: Mapping[str, str] = field(default_factory=dict)

    def of(self, name: str) -> str | None:
        module, _, kind = name.replace(".weight.1", ".weight_1").rpartition(".")
        if (found := re.fullmatch(r"(?:enc\.|v\.)?blk\.(\d+)\.(\w+)", module)) and found[2] in self.in_block:
            return f"{self.blocks}.{found[1]}.{self.in_block[found[2]]}.{kind}"
        return f"{self.rest[module]}.{kind}" if module in self.rest else None


@dataclass(frozen=True)
class Family:
    names: _Names
    kinds: tuple[str, ...]  # how the names of ComfyUI's kinds of text encoder for it begin
    tower: _Names | None = None
    tokenizer: str | None = None  # which ComfyUI does not bring
    interleaves_heads: bool = False


_T5 = _Names(
    "encoder.block",
    {
        **{f"attn_{each}": f"layer.0.SelfAttention.{each}" for each in "qkvo"},
        "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
        "attn_norm": "layer.0.layer_norm",
        "ffn_gate": "layer.1.DenseReluDense.wi_0",
        "ffn_up": "layer.1.DenseReluDense.wi_1",
        "ffn_down": "layer.1.DenseReluDense.wo",
        "ffn_norm": "layer.1.layer_norm",
    },
    {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"},
)
_PROJECTIONS = {f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"}
_GATED_MLP = {f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")}
_LLAMA = _Names(
    "model.layers",
    {
        **_PROJECTIONS,
        **_GATED_MLP,
        **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
        "attn_output": "self_attn.o_proj",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    },
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
)
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA = replace(_LLAMA, in_block={**_LLAMA.in_block, **_GEMMA_NORMS})
_QWEN_TOWER_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj", "attn_qkv": "attn.qkv"}
_QWEN2_TOWER = _Names(
    "visual.blocks",
    {**_QWEN_TOWER_BLOCK, **_GATED_MLP, **{f"attn_{each}": f"attn.{each}" for each in "qkv"}},
    {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.post_ln": "visual.merger.ln_q",
        "mm.0": "visual.merger.mlp.0",
        "mm.2": "visual.merger.mlp.2",
    },
)
_QWEN3_TOWER = _Names(
    "model.visual.blocks",
    {**_QWEN_TOWER_BLOCK, "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    {
        "v.patch_embd": "model.visual.patch_embed.proj",
        "v.position_embd": "model.visual.pos_embed",
        "v.post_ln": "model.visual.merger.norm",
        "mm.0": "model.visual.merger.linear_fc1",
        "mm.2": "model.visual.merger.linear_fc2",
    },
)
_GEMMA_TOWER = _Names(
    "vision_model.encoder.layers",
    {
        **_PROJECTIONS,
        "attn_out": "self_attn.out_proj",
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    },
    {
        "v.patch_embd": "vision_model.embeddings.patch_embedding",
        "v.position_embd": "vision_model.embeddings.position_embedding",
        "v.post_ln": "vision_model.post_layernorm",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection": "multi_modal_projector.mm_input_projection",
    },
)
_MISTRALS = ("MISTRAL", "MINISTRAL")
# By `general.architecture`.
FAMILIES = {
    **dict.fromkeys(("t5", "t5encoder"), Family(_T5, ("T5", "BYT5"))),
    "llama": Family(_LLAMA, ("LLAMA", *_MISTRALS), interleaves_heads=True),
    "mistral3": Family(_LLAMA, _MISTRALS, tokenizer=TEKKEN, interleaves_heads=True),
    "gemma2": Family(_GEMMA, ("GEMMA_2",), tokenizer=SENTENCEPIECE),
    "gemma3": Family(_GEMMA, ("GEMMA_3",), _GEMMA_TOWER, SENTENCEPIECE),
    "qwen2": Family(_LLAMA, ("QWEN25",)),
    "qwen2vl": Family(_LLAMA, ("QWEN25",), _QWEN2_TOWER),
    "qwen3": Family(_LLAMA, ("QWEN3_",)),
    "qwen3vl": Family(_LLAMA, ("QWEN3VL",), _QWEN3_TOWER),
}
_GEMMA3_ROWS = range(262144, 262208)  # the converter cuts off the table's last rows, which no token has
_GEMMA3_4B_WIDTH = 2560  # with a tower, ComfyUI builds a model that only writes text and cannot encode it
_EMBEDDINGS = "model.embed_tokens.weight"


def renamed(entries: Entries, fields: Mapping[str, Any]) -> dict[str, tuple[str, TensorEntry]]:
    """Each of a whole model's tensors by ComfyUI's name, with the name that it is stored under."""
    architecture = str(fields.get("general.architecture", ""))
    if (family := FAMILIES.get(architecture)) is None:
        _refuse_a_language_model(entries, architecture)
        return {name: (name, entry) for name, entry in entries.items()}
    names, tower = _names_for(family, entries)
    result = {}
    for stored, entry in entries.items():
        is_tower = stored.startswith(("v.", "mm."))
        if name := (tower and tower.of(stored)) if is_tower else names.of(stored):
            result[name] = stored, _with_layout(name, entry, family, fields)
    # UMT5 has a position table in every block. ComfyUI brings T5's tokenizer, but not UMT5's.
    tokenizer = SENTENCEPIECE if "enc.blk.1.attn_rel_b.weight" in entries else family.tokenizer
    if tokenizer and tokenizer not in entries:
        raise BadHeader("it has no whole tokenizer", "Get a GGUF made by llama.cpp's converter")
    result |= {name: (name, entries[name]) for name in (tokenizer, TEKKEN) if name in entries}
    return _as_qwen3_vl(result) if architecture == "qwen3vl" else result


def restored(weights: dict[str, torch.Tensor], architecture: str) -> dict[str, torch.Tensor]:
    """Undoes what the converter did to values. Under `deferring` that reads nothing."""
    for name in list(weights) if architecture in FAMILIES else ():
        if name.endswith(".weight_1"):  # a convolution over two frames, stored as one for each
            first = name.removesuffix("_1")
            weights[first] = torch.stack([weights[first], weights.pop(name)], dim=2)
        elif ".attn.q." in name:
            parts = [weights.pop(name.replace(".q.", f".{each}.")) for each in "qkv"]
            weights[name.replace(".q.", ".qkv.")] = torch.cat(parts)
        elif name.endswith("mm_input_projection.weight"):
            weights[name.replace(".weight", "_weight")] = weights.pop(name)
        elif "gemma" in architecture and name.endswith("norm.weight") and not name.startswith("vision"):
            weights[name] = weights[name].float() - 1
    return weights


def _names_for(family: Family, entries: Entries) -> tuple[_Names, _Names | None]:
    names, tower = family.names, family.tower
    if names is _T5 and not any(".ffn_gate." in name for name in entries):
        names = replace(names, in_block={**names.in_block, "ffn_up": "layer.1.DenseReluDense.wi"})
    if tower is _QWEN3_TOWER:  # these go by the block that they follow, and ComfyUI counts them
        blocks = sorted(
            {int(found[1]) for name in entries if (found := re.match(r"v\.deepstack\.(\d+)", name))}
        )
        parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        mergers = {
            f"v.deepstack.{block}.{stored}": f"model.visual.deepstack_merger_list.{number}.{part}"
            for number, block in enumerate(blocks)
            for stored, part in parts.items()
        }
        tower = replace(tower, rest={**tower.rest, **mergers})
    table = entries.get("token_embd.weight")
    if tower is _GEMMA_TOWER and table and table.shape[-1] == _GEMMA3_4B_WIDTH:
        return names, None
    up = entries.get("v.blk.0.ffn_up.weight")
    if tower is _GEMMA_TOWER and up and up.shape[0] < up.shape[-1]:  # early converters swapped the two
        tower = replace(tower, in_block={**tower.in_block, "ffn_up": "mlp.fc2", "ffn_down": "mlp.fc1"})
    return names, tower


def _with_layout(name: str, entry: TensorEntry, family: Family, fields: Mapping[str, Any]) -> TensorEntry:
    if family.names is _GEMMA and name == _EMBEDDINGS and entry.shape[0] in _GEMMA3_ROWS:
        return replace(entry, added_rows=_GEMMA3_ROWS.stop - entry.shape[0])
    found = re.search(r"self_attn\.([qk])_proj", name)
    if not (found and family.interleaves_heads):
        return entry
    key = f"{fields['general.architecture']}.attention.head_count"
    heads = fields.get(f"{key}_kv", fields.get(key)) if found[1] == "k" else fields.get(key)
    if type(heads) is not int or heads < 1 or not entry.shape or entry.shape[0] % (2 * heads):
        raise BadHeader(
            "it does not say how many attention heads it has", "Get a GGUF made by llama.cpp's converter"
        )
    return replace(entry, interleaved_heads=heads)


def _as_qwen3_vl(named: dict[str, tuple[str, TensorEntry]]) -> dict[str, tuple[str, TensorEntry]]:
    """ComfyUI tells Qwen3-VL from Qwen3 by two weights of the tower, and its largest size by their prefix."""
    width = named[_EMBEDDINGS][1].shape[-1] if _EMBEDDINGS in named else 0
    merged = 4096 if width < 4096 else 4608
    markers = {"deepstack_merger_list.0.norm.weight": (merged,), "merger.linear_fc2.weight": (width, merged)}
    absent = {
        f"model.visual.{name}": ("", TensorEntry(torch.float16, shape, 0, is_absent=True))
        for name, shape in markers.items()
    }
    prefix = "visual." if width > 4096 else "model.visual."
    return {name.replace("model.visual.", prefix): each for name, each in (absent | named).items()}


def _refuse_a_language_model(entries: Entries, architecture: str) -> None:
    if any(name.startswith("v.blk.") for name in entries) and architecture == "clip":
        way_out = "Choose the language model's file. A tower that is named after it is found beside it"
        raise BadHeader("it is a vision tower (mmproj)", way_out)
    if any(re.match(r"(enc\.)?blk\.", name) for name in entries):
        raise BadHeader(
            f"it is a {architecture or 'nameless':.40} language model, and the GGUF text encoders that "
            "Stagehand reads are T5, UMT5, Llama, Mistral, Gemma 2 and 3, and Qwen 2 to 3 VL",
            "Use its safetensors version",
        )

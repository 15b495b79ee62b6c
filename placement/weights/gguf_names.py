"""Text encoders in GGUF have llama.cpp's tensor names. ComfyUI wants those of Transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .header import BadHeader, TensorEntry
from .sentencepiece_model import model_bytes

_T5_BLOCK = {
    **{f"attn_{each}": f"layer.0.SelfAttention.{each}" for each in "qkvo"},
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    "attn_norm": "layer.0.layer_norm",
    "ffn_gate": "layer.1.DenseReluDense.wi_0",
    "ffn_up": "layer.1.DenseReluDense.wi_1",
    "ffn_down": "layer.1.DenseReluDense.wo",
    "ffn_norm": "layer.1.layer_norm",
}
_QWEN_BLOCK = {
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_T5_REST = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"}
_QWEN_REST = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_BLOCK = re.compile(r"(?:enc\.)?blk\.(\d+)\.(\w+)")
# llama.cpp's quantiser drops their leading size of one.
_ONE_ROW = ("x_pad_token", "cap_pad_token")

Entries = dict[str, TensorEntry]


def for_comfyui(entries: Entries, fields: Mapping[str, Any]) -> Entries:
    """Renames a text encoder's tensors. Diffusion models have ComfyUI's names already."""
    architecture = str(fields.get("general.architecture", ""))
    if architecture in ("t5", "t5encoder"):
        is_gated = any(".ffn_gate." in name for name in entries)
        block = _T5_BLOCK if is_gated else {**_T5_BLOCK, "ffn_up": "layer.1.DenseReluDense.wi"}
        # UMT5 has a position table in every block. ComfyUI brings T5's tokenizer, but not UMT5's.
        tokenizer = _tokenizer(fields) if "enc.blk.1.attn_rel_b.weight" in entries else {}
        return _renamed(entries, "encoder.block", block, _T5_REST) | tokenizer
    if architecture in ("qwen2", "qwen2vl", "qwen3", "qwen3vl"):
        return _renamed(entries, "model.layers", _QWEN_BLOCK, _QWEN_REST)
    if any(re.match(r"(v\.|enc\.)?blk\.", name) for name in entries):
        is_tower = architecture == "clip"
        kind = "a vision tower (mmproj)" if is_tower else f"a {architecture or 'split'} language model"
        raise BadHeader(
            f"it is {kind}, and the only GGUF text encoders that Stagehand reads are T5, UMT5 and Qwen",
            "Use its safetensors version",
        )
    return {
        name: replace(entry, shape=(1, *entry.shape)) if name in _ONE_ROW and len(entry.shape) == 1 else entry
        for name, entry in entries.items()
    }


def _renamed(entries: Entries, blocks: str, in_block: Mapping[str, str], rest: Mapping[str, str]) -> Entries:
    def renamed(name: str) -> str:
        module, _, kind = name.rpartition(".")
        if (found := _IN_BLOCK.fullmatch(module)) and found[2] in in_block:
            return f"{blocks}.{found[1]}.{in_block[found[2]]}.{kind}"
        return f"{rest[module]}.{kind}" if module in rest else name

    return {renamed(name): entry for name, entry in entries.items()}


def _tokenizer(fields: Mapping[str, Any]) -> Entries:
    prefix = "tokenizer.ggml."
    own = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    try:
        model = model_bytes(own)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise BadHeader(
            "it is UMT5 without a whole tokenizer", "Get a GGUF made by llama.cpp's converter"
        ) from None
    return {"spiece_model": TensorEntry.of(torch.frombuffer(bytearray(model), dtype=torch.uint8))}

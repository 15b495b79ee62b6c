"""Model files of seeded random weights in ComfyUI's own architectures. Writing needs ComfyUI importable.

The constants are the names that ComfyUI's loaders list.
"""

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from . import architectures
from .architectures import Shapes
from .random_weights import Normal, usual_values, write_safetensors

SD15 = "sd15.safetensors"
FLUX = "flux.safetensors"
WAN = "wan.safetensors"
WAN_B = "wan_b.safetensors"
WAN_FP8 = "wan_fp8.safetensors"
WAN_FP8_SCALED = "wan_fp8_scaled.safetensors"
WAN_MEDIUM = "wan_medium.safetensors"
CLIP_L = "clip_l.safetensors"
FLUX_VAE = "flux_vae.safetensors"
WAN_VAE = "wan_vae.safetensors"
SD15_LORA = "sd15_lora.safetensors"
FLUX_LORA = "flux_lora.safetensors"
WAN_LORA = "wan_lora.safetensors"
SD15_CONTROL = "sd15_control.safetensors"

_SMALL_WAN = (128, 256, 2)  # dim, ffn_dim, layers
MEDIUM_WAN = (1024, 4096, 8)


def sd15_shapes(full_size: bool) -> Shapes:
    return (
        _prefixed("model.diffusion_model.", architectures.sd15_unet(full_size))
        | _prefixed("cond_stage_model.transformer.", architectures.clip_l())
        | _prefixed("first_stage_model.", architectures.image_vae(4, quant_convs=True))
    )


def write_sd15(path: Path, seed: int = 0, full_size: bool = False) -> None:
    write_safetensors(path, in_dtype(sd15_shapes(full_size), torch.float16), seed)


def write_sd15_control(path: Path, seed: int = 0) -> None:
    write_safetensors(path, in_dtype(architectures.sd15_controlnet(), torch.float16), seed)


def write_clip_l(path: Path, seed: int = 0) -> None:
    write_safetensors(path, in_dtype(architectures.clip_l(), torch.float16), seed)


def write_umt5(path: Path, seed: int = 0) -> None:
    """UMT5-XXL in fp8, 5.3 GiB. ComfyUI fixes its size."""
    tokenizer = small_tokenizer()
    layout = in_dtype(architectures.t5("umt5_config_xxl"), torch.float8_e4m3fn)
    layout["spiece_model"] = ((len(tokenizer),), torch.uint8)
    write_safetensors(path, layout, seed, values={"spiece_model": tokenizer})


def small_tokenizer() -> bytes:
    """A SentencePiece model of single letters."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over a lazy dog"]),
        model_writer=model,
        model_type="char",
        minloglevel=2,
    )
    return model.getvalue()


def write_flux(path: Path, double: int = 1, single: int = 0, seed: int = 0) -> None:
    """A double block is 648 MiB and a single block 270 MiB. Detection needs one double block."""
    write_safetensors(path, in_dtype(architectures.flux(double, single), torch.bfloat16), seed)


def write_flux_vae(path: Path, seed: int = 0) -> None:
    write_safetensors(path, in_dtype(architectures.image_vae(16, quant_convs=False), torch.bfloat16), seed)


def write_wan(
    path: Path, dim: int, ffn_dim: int, layers: int, seed: int = 0, dtype: torch.dtype = torch.bfloat16
) -> None:
    write_safetensors(path, in_dtype(architectures.wan(dim, ffn_dim, layers), dtype), seed)


def write_wan_fp8_scaled(path: Path, dim: int, ffn_dim: int, layers: int, seed: int = 0) -> None:
    """ComfyUI's scaled_fp8 format: each linear weight in fp8 beside a float32 scale of its own."""
    shapes = architectures.wan(dim, ffn_dim, layers)
    layout = in_dtype(shapes, torch.bfloat16)
    # A marker of two elements asks for ordinary matrix products, which every device has.
    layout["scaled_fp8"] = ((2,), torch.float8_e4m3fn)
    values: dict[str, Normal | bytes] = {"scaled_fp8": Normal(0.0, 0.0)}
    stored_std = 16.0
    for layer, shape in _linear_layers(shapes).items():
        scale = usual_values(f"{layer}.weight", shape).std / stored_std
        layout[f"{layer}.weight"] = (shape, torch.float8_e4m3fn)
        values[f"{layer}.weight"] = Normal(0.0, stored_std)
        layout[f"{layer}.scale_weight"] = ((), torch.float32)
        values[f"{layer}.scale_weight"] = Normal(scale, scale / 10)
    write_safetensors(path, layout, seed, values=values)


def write_wan_vae(path: Path, dim: int = 8, seed: int = 0) -> None:
    write_safetensors(path, in_dtype(architectures.wan_vae(dim), torch.bfloat16), seed)


def write_wan22_vae(path: Path, seed: int = 0) -> None:
    write_safetensors(path, in_dtype(architectures.wan22_vae(), torch.bfloat16), seed)


def write_audio_vae(path: Path, seed: int = 0) -> None:
    write_safetensors(path, in_dtype(architectures.audio_vae(), torch.float16), seed)


def write_lora(
    path: Path,
    layers: Mapping[str, Sequence[int]],
    rank: int = 4,
    seed: int = 0,
    dtype: torch.dtype = torch.float16,
) -> None:
    """`layers` maps a layer's LoRA name, such as `diffusion_model.blocks.0.ffn.0`, to its weight's shape."""
    shapes: Shapes = {}
    values = {}
    for layer, (outputs, inputs, *kernel) in layers.items():
        shapes[f"{layer}.lora_down.weight"] = (rank, inputs, *kernel)
        shapes[f"{layer}.lora_up.weight"] = (outputs, rank, *(1 for _ in kernel))
        shapes[f"{layer}.alpha"] = ()
        # At strength 1 the change is a quarter of the weight's size: plain to see, and still stable.
        values[f"{layer}.alpha"] = Normal(rank / 4, 0.0)
    write_safetensors(path, in_dtype(shapes, dtype), seed, values=values)


def write_sd15_lora(path: Path, full_size: bool = False) -> None:
    unet = {
        name.removesuffix(".weight"): shape
        for name, shape in architectures.sd15_unet(full_size).items()
        if len(shape) > 1 and math.prod(shape[:2]) > 320 * 4  # linear layers and inner convolutions
    }
    text = _linear_layers(architectures.clip_l(), "self_attn")
    layers = _prefixed("lora_unet_", unet) | _prefixed("lora_te_", text)
    write_lora(path, {name.replace(".", "_"): shape for name, shape in layers.items()}, seed=20)


def _write_flux_lora(path: Path) -> None:
    layers = _linear_layers(architectures.flux(1, 0), "img_attn")
    write_lora(path, _prefixed("diffusion_model.", layers), seed=21)


def write_wan_lora(path: Path, shapes: Shapes, rank: int = 4) -> None:
    write_lora(path, _prefixed("diffusion_model.", _linear_layers(shapes, "blocks.")), rank, seed=22)


_SMALL_MODELS: dict[str, tuple[str, Callable[[Path], None]]] = {
    SD15: ("checkpoints", partial(write_sd15, seed=1)),
    FLUX: ("diffusion_models", partial(write_flux, seed=2)),
    WAN: ("diffusion_models", lambda path: write_wan(path, *_SMALL_WAN, seed=3)),
    WAN_B: ("diffusion_models", lambda path: write_wan(path, *_SMALL_WAN, seed=4)),
    WAN_FP8: ("diffusion_models", lambda path: write_wan(path, *_SMALL_WAN, 5, torch.float8_e4m3fn)),
    WAN_FP8_SCALED: ("diffusion_models", lambda path: write_wan_fp8_scaled(path, *_SMALL_WAN, seed=6)),
    WAN_MEDIUM: ("diffusion_models", lambda path: write_wan(path, *MEDIUM_WAN, seed=7)),
    CLIP_L: ("text_encoders", partial(write_clip_l, seed=8)),
    FLUX_VAE: ("vae", partial(write_flux_vae, seed=9)),
    WAN_VAE: ("vae", partial(write_wan_vae, seed=10)),
    SD15_LORA: ("loras", write_sd15_lora),
    FLUX_LORA: ("loras", _write_flux_lora),
    WAN_LORA: ("loras", lambda path: write_wan_lora(path, architectures.wan(*_SMALL_WAN))),
    SD15_CONTROL: ("controlnet", partial(write_sd15_control, seed=11)),
}


def model_path(models_dir: Path | str, name: str) -> Path:
    return Path(models_dir, _SMALL_MODELS[name][0], name)


def write_small_models(models_dir: Path | str, names: Iterable[str] | None = None) -> None:
    """Writes the small models that are not there yet: all of them, or those in `names`."""
    for name in _SMALL_MODELS if names is None else names:
        path = model_path(models_dir, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Two writers would each replace the file, changing it under whoever had begun to read it.
        with FileLock(Path(models_dir, ".lock")):
            if not path.exists():
                _SMALL_MODELS[name][1](path)


def _linear_layers(shapes: Shapes, within: str = "") -> Shapes:
    return {
        name.removesuffix(".weight"): shape
        for name, shape in shapes.items()
        if name.endswith(".weight") and len(shape) == 2 and within in name
    }


def _prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def in_dtype(shapes: Shapes, dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (shape, dtype) for name, shape in shapes.items()}

"""Published models at their real sizes, as sparse files of zeros: they can be planned, but draw nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import architectures, families, workflows
from .graphs import Graph
from .models import in_dtype, small_tokenizer
from .random_weights import write_sparse
from .workflows import Files, Job

_DESKTOP_VRAM_MB, _DESKTOP_RAM_MB = 600, 4096


def write_flux(folder: Path) -> Files:
    """Flux Schnell, T5-XXL, CLIP-L and the VAE."""
    return (
        _write(folder, "diffusion_models", "flux", architectures.flux(19, 38, context=4096)),
        _write(folder, "text_encoders", "t5xxl", architectures.t5("t5_config_xxl"), torch.float16),
        _write(folder, "text_encoders", "clip_l", architectures.clip_l(), torch.float16),
        _write(folder, "vae", "flux_vae", architectures.image_vae(16, quant_convs=False), torch.float32),
    )


def write_wan(folder: Path) -> Files:
    """Wan 2.1 14B, UMT5-XXL and the VAE."""
    text = architectures.t5("umt5_config_xxl")
    return (
        _write(folder, "diffusion_models", "wan", architectures.wan(*workflows.WAN_14B)),
        _write(folder, "text_encoders", "umt5", text, torch.float16, {"spiece_model": small_tokenizer()}),
        _write(folder, "vae", "wan_vae", architectures.wan_vae(96)),
    )


def sdxl_shapes() -> architectures.Shapes:
    parts = {
        "model.diffusion_model.": families.shapes_of(families.FAMILIES["SDXL"]),
        "conditioner.embedders.0.transformer.": architectures.clip_l(),
        "conditioner.embedders.1.model.transformer.": architectures.clip_g(),
        "first_stage_model.": architectures.image_vae(4, quant_convs=True),
    }
    return {prefix + name: shape for prefix, shapes in parts.items() for name, shape in shapes.items()}


def write_sdxl(folder: Path) -> Files:
    return (_write(folder, "checkpoints", "sdxl", sdxl_shapes(), torch.float16),)


def machine_with(cards_gb: Sequence[int], ram_gb: int) -> dict[str, Any]:
    """A described machine on which a desktop runs. Its cards are as fast as an RTX 3060."""
    cards = [
        {
            "uuid": f"GPU-{index + 1:08}",
            "name": "NVIDIA GeForce RTX 3060",
            "device": f"cuda:{index}",
            "total_mb": size_gb * 1024,
            "free_mb": size_gb * 1024 - _DESKTOP_VRAM_MB,
            "compute_capability": "8.6",
        }
        for index, size_gb in enumerate(cards_gb)
    ]
    return {
        "gpus": cards,
        "host": {"total_mb": ram_gb * 1024, "available_mb": ram_gb * 1024 - _DESKTOP_RAM_MB},
    }


def graph(
    files: Files,
    width: int,
    height: int,
    frames: int = 1,
    policy: dict[str, Any] | None = None,
    **loading: Any,
) -> Graph:
    """From text to saved pictures. `loading` goes to `workflows.add_loader`."""
    built = Graph()
    if policy is not None:
        loading["policy"] = built.add("StagehandPolicy", **policy)
    loader = workflows.add_loader(built, files, **loading)
    job = Job(files, prompt="a lighthouse", steps=20, cfg=5.0 if frames > 1 else 1.0)
    (decode,) = workflows.add_stages(built, loader, job, (width, height, frames))["decode"]
    built.add("SaveImage", images=decode, filename_prefix="full_size")
    return built


def _write(
    folder: Path,
    kind: str,
    name: str,
    shapes: architectures.Shapes,
    dtype: torch.dtype = torch.bfloat16,
    blobs: dict[str, bytes] | None = None,
) -> tuple[str, Path]:
    path = folder / kind / f"full_{name}.safetensors"
    write_sparse(path, in_dtype(shapes, dtype), blobs)
    return kind, path

"""Published models at their real sizes, as sparse files of zeros: they can be planned, but draw nothing."""

from pathlib import Path
from typing import Any

import torch

from . import architectures, workflows
from .graphs import Graph
from .models import in_dtype, small_tokenizer
from .random_weights import write_sparse
from .workflows import Files, Job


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

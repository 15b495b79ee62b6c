"""Stand-ins under the names that the example workflows ask for. All but SD 1.5 are sparse, for planning."""

import copy
import json
import shutil

import torch

from testbed import architectures, full_size, gguf_files, models
from testbed.comfyui import ROOT
from testbed.random_weights import write_sparse
from testbed.workflows import WAN_14B

SD15 = "v1-5-pruned-emaonly-fp16.safetensors"
EXAMPLES = {path.stem: json.loads(path.read_bytes()) for path in sorted((ROOT / "workflows").glob("*.json"))}


def write_stand_ins(folder, models_dir, is_full_size=False):
    """With `models_dir`, SD 1.5 is the small one from there, which can run."""
    flux_blocks, wan_size, vae_width = ((19, 38), WAN_14B, 96) if is_full_size else ((1, 1), (128, 256, 2), 8)

    def write(name, shapes, dtype=torch.float16, **blobs):
        write_sparse(folder / f"{name}.safetensors", models.in_dtype(shapes, dtype), blobs)

    flux = architectures.flux(*flux_blocks, context=4096)
    write("checkpoints/sd_xl_base_1.0", full_size.sdxl_shapes())
    write("diffusion_models/flux1-schnell", flux, torch.bfloat16)
    gguf_files.write_sparse_gguf(folder / "diffusion_models/flux1-schnell-Q4_K_S.gguf", "flux", flux)
    write("text_encoders/t5xxl_fp16", architectures.t5("t5_config_xxl"))
    write("text_encoders/clip_l", architectures.clip_l())
    write("vae/ae", architectures.image_vae(16, quant_convs=False), torch.float32)
    for noise in ("high", "low"):
        name = f"diffusion_models/wan2.2_t2v_{noise}_noise_14B_fp8_scaled"
        write(name, architectures.wan(*wan_size), torch.float8_e4m3fn)
    umt5, tokenizer = architectures.t5("umt5_config_xxl"), models.small_tokenizer()
    write("text_encoders/umt5_xxl_fp8_e4m3fn_scaled", umt5, torch.float8_e4m3fn, spiece_model=tokenizer)
    write("vae/wan_2.1_vae", architectures.wan_vae(vae_width), torch.bfloat16)
    if models_dir:
        shutil.copy(models.model_path(models_dir, models.SD15), folder / "checkpoints" / SD15)
    else:
        write(f"checkpoints/{SD15.removesuffix('.safetensors')}", models.sd15_shapes(is_full_size))


def example(name, **values_by_class):
    """With some widgets of the first node of a class changed, by position."""
    workflow = copy.deepcopy(EXAMPLES[name])
    for class_type, values in values_by_class.items():
        node = next(each for each in workflow["nodes"] if each["type"] == class_type)
        for index, value in values.items():
            node["widgets_values"][index] = value
    return workflow

"""Sparse files for ComfyUI's official templates to be planned with, since their models are not at hand.

Sizes flow through a graph by the geometry of its latents. So a template gets a diffusion model and a VAE of
its own family where that differs from Flux's and Wan's, and always CLIP-L for its text.
"""

import json
import re
import wave
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import comfy.sd
import torch
from PIL import Image

from . import architectures, auxiliary_models, families, models
from .architectures import Shapes
from .comfyui import import_from_pack
from .families import FAMILIES, Family
from .random_weights import write_sparse

INPUTS = {"image": "picture.png", "file": "video.mp4", "audio": "sound.wav"}
_ANY = "any.safetensors"
_LTX_AUDIO = {
    "audio_vae": {
        "model": {
            "params": {
                "ddconfig": {
                    "z_channels": 8, "resolution": 256, "in_channels": 2, "out_ch": 2, "ch": 32,
                    "double_z": True,
                    "ch_mult": [1, 2, 4], "num_res_blocks": 1, "attn_resolutions": [], "norm_type": "pixel",
                    "causality_axis": "height",
                }
            }
        }
    },
    "vocoder": {"upsample_initial_channel": 64},
}  # fmt: skip

# By a pattern for the published file's name. Each has the few tensors that ComfyUI tells it by.
_DIFFUSION: dict[str, tuple[str, Shapes]] = {
    "ltx-?2": (
        "LTXAV",
        {
            **FAMILIES["LTX"].seeds, "transformer_blocks.0.attn2.to_k.weight": (4096, 4096),
            "audio_adaln_single.linear.weight": (1, 1),
        },
    ),
    "ltx": ("LTXV", FAMILIES["LTX"].seeds),
    "minimax.*h3": (
        "MiniMaxH3",
        {
            "video_patch_proj.weight": (256, 96), "audio_patch_proj.weight": (256, 32),
            "final_layer.video_out.weight": (96, 256), "final_layer.audio_out.weight": (32, 256),
            "blocks.0.attn.q_norm.weight": (128,), "blocks.0.attn.qkv_proj.weight": (768, 256),
            "blocks.0.mlp.fc1.weight": (512, 256), "condition_proj.weight": (256, 768),
            "adaln_t_table": (16, 8), "rope.inv_freq": (16,),
        },
    ),
    "hunyuanvideo1.5|capybara": (
        "HunyuanVideo15",
        {
            **FAMILIES["HunyuanVideo"].seeds, "img_in.proj.weight": (256, 65, 1, 1, 1),
            "final_layer.linear.weight": (32, 256), "vision_in.proj.0.weight": (1152,),
        },
    ),
    "ace_?step.*1[._]5": (
        "ACEStep15",
        {
            f"{part}.layers.0.{name}": shape
            for part in ("decoder", "encoder.lyric_encoder")
            for name, shape in {
                "self_attn_norm.weight": (2048,), "input_layernorm.weight": (2048,),
                "mlp.gate_proj.weight": (256, 2048), "self_attn.q_proj.weight": (2048, 2048),
            }.items()
        },
    ),
    "ace_?step": ("ACEStep", FAMILIES["ACE-Step"].seeds),
    "stable.audio": (
        "StableAudio",
        {
            "transformer.rotary_pos_emb.inv_freq": (16,), "to_global_embed.0.weight": (1536, 1536),
            "to_cond_embed.0.weight": (768, 768), "to_timestep_embed.0.weight": (1536, 256),
            "postprocess_conv.weight": (64, 64, 1), "transformer.project_in.weight": (1536, 64),
            "transformer.layers.0.self_attn.to_qkv.weight": (4608, 1536),
            **{
                f"conditioner.conditioners.seconds_{end}.embedder.embedding.{name}": shape
                for end in ("start", "total")
                for name, shape in {"0.weights": (128,), "1.weight": (768, 257), "1.bias": (768,)}.items()
            },
        },
    ),
}  # fmt: skip
_VAES: dict[str, Shapes] = {
    "ltx.*audio": {"vocoder.resblocks.0.convs1.0.weight": (1,)},
    "ltx": {
        "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight": (1024,),
        "encoder.down_blocks.1.conv.conv.bias": (1,),
    },
    "minimax.*h3.*audio": {"pre_block.attn.zero_k_bias": (1,)},
    "minimax.*h3": {"decoder.transformer_blocks.0.scale1": (1,), "encoder.down.5.block.0.conv1.weight": (1,)},
    "hunyuanvideo15": {"decoder.conv_in.conv.weight": (1024, 32, 3, 3, 3)},
    "ace_step_v1_3": {"vocoder.backbone.channel_layers.0.0.bias": (1,)},
    "seedvr2|ema_vae": {"decoder.up_blocks.2.upsamplers.0.upscale_conv.weight": (1,)},
}  # fmt: skip
_BY_FAMILY = ("latent_upscale_models", "audio_encoders")
_MAIN_ROLES = {"diffusion_models": "diffusion", "text_encoders": "text_encoder", "vae": "vae"}


def write_stand_ins(base: Path) -> None:
    files: dict[str, Shapes] = {
        "diffusion_models/picture": architectures.flux(1, 1),
        "diffusion_models/video": architectures.wan(128, 256, 2),
        "text_encoders/text": architectures.clip_l(),
        "vae/picture_vae": architectures.image_vae(16, quant_convs=False),
        "vae/video_vae": architectures.wan_vae(8),
        "vae/sound_vae": architectures.audio_vae(),
        "loras/any": {"unused": (1,)},
        "controlnet/any": architectures.sd15_controlnet(),
        "model_patches/any": auxiliary_models.qwen_block_control(),
        "clip_vision/any": auxiliary_models.clip_vision("clip_vision_siglip_512"),
        "style_models/any": auxiliary_models.redux(),
        "upscale_models/any": auxiliary_models.upscaler(),
        "latent_upscale_models/any": auxiliary_models.hunyuan_upsampler(),
        "latent_upscale_models/ltx": auxiliary_models.ltx_upsampler(),
        "audio_encoders/any": auxiliary_models.wav2vec2(),
        "audio_encoders/whisper": auxiliary_models.whisper(),
        "geometry_estimation/any": auxiliary_models.moge(),
        "background_removal/any": auxiliary_models.birefnet(),
    }
    metadata = {"config": json.dumps(_LTX_AUDIO | auxiliary_models.LTX_UPSAMPLER)}
    for number, (model_class, seeds) in enumerate(_DIFFUSION.values()):
        shapes = seeds | families.shapes_of(Family(model_class, seeds, 0, ()))
        files[f"diffusion_models/model{number}"] = shapes
    for number, seeds in enumerate(_VAES.values()):
        files[f"vae/vae{number}"] = seeds | _vae_shapes(seeds, metadata)
    for name, shapes in files.items():
        path = base / "models" / f"{name}.safetensors"
        write_sparse(path, models.in_dtype(shapes, torch.float16), metadata=metadata)
    _write_inputs(base / "input")


def use_stand_ins(prompt: dict[str, Any]) -> None:
    """Puts them into a converted template."""
    _split_checkpoints(prompt)
    classes = " ".join(node["class_type"] for node in prompt.values())
    medium = "video" if re.search(r"ToVideo|LatentVideo|VideoLatent|Video15", classes) else "picture"
    vae = "sound_vae" if medium == "picture" and "DecodeAudio" in classes else f"{medium}_vae"
    configs = [node["inputs"] for node in prompt.values() if node["class_type"] == "StagehandModelConfig"]
    choices: dict[str, tuple[Iterable[str], str, str]] = {
        "diffusion": (_DIFFUSION, "model", medium),
        "vae": (_VAES, "vae", vae),
    }
    for config in configs:
        published = f"{config['file']} {config['part']}"
        role = _MAIN_ROLES.get(config["folder"], config["part"].removeprefix("audio_"))
        if role == "all":
            folder = "clip_vision" if config["folder"] == "checkpoints" else config["folder"]
            family = re.search("ltx|whisper", published) if folder in _BY_FAMILY else None
            config |= {"file": f"{family[0]}.safetensors" if family else _ANY, "folder": folder}
            continue
        table, stem, usual = choices.get(role, ((), "", "text"))
        own = (
            f"{stem}{n}" for n, pattern in enumerate(table) if re.search(pattern, published, re.IGNORECASE)
        )
        config |= {"file": f"{next(own, usual)}.safetensors", "folder": "auto", "part": "all"}
    for node in prompt.values():
        kind, inputs = node["class_type"], node["inputs"]
        if kind == "StagehandLoader":
            inputs["clip_type"] = "stable_diffusion"
        elif kind.startswith("Load"):
            inputs |= {name: file for name, file in INPUTS.items() if name in inputs}
        inputs |= {"lora_name": _ANY} if "lora_name" in inputs else {}


def _split_checkpoints(prompt: dict[str, Any]) -> None:
    """Gives each used output of a whole checkpoint a Loader of its own, since no stand-in has all three."""
    links = [each for node in prompt.values() for each in node["inputs"].values() if isinstance(each, list)]
    for link in links:
        loader = prompt.get(link[0], {}) if link and isinstance(link[0], str) else {}
        if loader.get("class_type") != "StagehandLoader":
            continue
        config = prompt[loader["inputs"]["model_configs"][0]]
        if (config["inputs"].get("folder"), config["inputs"].get("part")) == ("checkpoints", "all"):
            part = ("diffusion", "text_encoder", "vae")[link[1]]
            link[0] = name = f"{link[0]} {part}"
            prompt[f"{name} file"] = {**config, "inputs": {**config["inputs"], "part": part}}
            prompt[name] = {**loader, "inputs": {**loader["inputs"], "model_configs": [f"{name} file", 0]}}


def _vae_shapes(seeds: Shapes, metadata: dict[str, str]) -> Shapes:
    """ComfyUI builds the whole VAE around the seeds, and would then refuse their shapes."""
    with import_from_pack("placement.weights.deferring").deferring():
        vae = comfy.sd.VAE.__new__(comfy.sd.VAE)
        with suppress(RuntimeError):
            vae.__init__({name: torch.empty(shape) for name, shape in seeds.items()}, metadata=metadata)
        return {name: tuple(each.shape) for name, each in vae.first_stage_model.state_dict().items()}


def _write_inputs(folder: Path) -> None:
    folder.mkdir(parents=True)
    picture = Image.new("RGB", (832, 480))
    picture.save(folder / INPUTS["image"])
    with av.open(str(folder / INPUTS["file"]), "w") as container:
        stream: Any = container.add_stream("mpeg4", rate=16, width=832, height=480)
        for frame in [*[av.VideoFrame.from_image(picture)] * 81, None]:
            container.mux(stream.encode(frame and frame.reformat(format="yuv420p")))
    with wave.open(str(folder / INPUTS["audio"]), "wb") as sound:
        sound.setparams((2, 2, 44100, 0, "NONE", ""))
        sound.writeframes(bytes(4 * 44100 * 30))

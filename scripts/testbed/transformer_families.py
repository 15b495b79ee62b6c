"""ComfyUI's transformer families as bare modules: full width, few blocks and random weights."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .comfyui import import_from_pack

TEXT_TOKENS = 7

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Transformer:
    path: str  # under comfy.ldm
    sizes: dict[str, Any]
    channels: int
    axes: int  # of the latent, after the channels
    text_width: int
    more: Callable[[torch.Tensor], Inputs] = lambda x: {}  # the other inputs, for a latent
    narrow: dict[str, Any] = field(default_factory=dict)  # sizes for a test
    patch: int = 2
    has_one_frame: bool = False
    least_side: int = 1  # in tokens
    only_batch: int | None = None

    @property
    def is_available(self) -> bool:
        module, name = f"comfy.ldm.{self.path}".rsplit(".", 1)
        try:
            return hasattr(importlib.import_module(module), name)
        except ModuleNotFoundError:
            return False

    def build(self, narrow: bool = False) -> torch.nn.Module:
        import comfy.ops

        module, name = f"comfy.ldm.{self.path}".rsplit(".", 1)
        source = importlib.import_module(module)
        sizes = self.sizes | (self.narrow if narrow else {})
        # These classes refuse sizes that their version does not know.
        if fields := getattr(getattr(source, f"{name}Params", None), "__dataclass_fields__", None):
            sizes = {key: size for key, size in sizes.items() if key in fields}
        options = {"dtype": torch.float32, "device": "cpu", "operations": comfy.ops.manual_cast}
        model: torch.nn.Module = getattr(source, name)(**sizes, **options)
        generator = torch.Generator().manual_seed(0)
        for label, weight in model.state_dict().items():
            if weight.is_floating_point():
                is_scale = weight.ndim == 1 and not label.endswith("bias")
                spread = 0.1 if weight.ndim == 1 else weight[0].numel() ** -0.5
                weight.uniform_(-1.7 * spread, 1.7 * spread, generator=generator).add_(is_scale)
        return model.eval().requires_grad_(False)

    def inputs(self, batch: int, frames: int, rows: int, columns: int, dtype: torch.dtype) -> Inputs:
        """For that many tokens along each axis. Without an axis for frames, they add to the rows."""
        batch = self.only_batch or batch
        frames, rows = (1, frames * rows) if self.has_one_frame else (frames, rows)
        rows, columns = max(rows, self.least_side), max(columns, self.least_side)
        sizes = {
            1: [frames * rows * columns],
            2: [frames * rows * self.patch, columns * self.patch],
            3: [frames, rows * self.patch, columns * self.patch],
        }
        x = _noise(batch, self.channels, *sizes[self.axes], dtype=dtype)
        context = _noise(batch, TEXT_TOKENS, self.text_width, dtype=dtype)
        return {"x": x, "timestep": torch.full([batch], 0.5), "context": context} | self.more(x)


def call(model: torch.nn.Module, inputs: Inputs, slices: Any = None, caller: Any = None) -> tuple[Any, str]:
    """The result, and what was in the way of slicing. Without `slices` the model runs whole."""
    args = inputs["x"], inputs["timestep"]
    kwargs: Inputs = {"transformer_options": {}} | {
        k: v for k, v in inputs.items() if k not in ("x", "timestep")
    }
    if slices is None:
        return model(*args, **kwargs), ""
    calls = import_from_pack("placement.comfyui.estimate.sliced_calls")
    evaluator, shelf = (import_from_pack(f"placement.slices.{name}") for name in ("evaluator", "shelf"))
    layers = [
        calls.SlicedLayer(name, each, calls.has_stock_forward(each), True)
        for name, each in model.named_modules()
        if isinstance(each, torch.nn.Linear | torch.nn.modules.conv._ConvNd)
    ]
    cpu = torch.device("cpu")
    waiting = shelf.Shelf(cpu) if slices.in_ram else None
    sliced = calls.SlicedPass(evaluator.Evaluator(slices, cpu, caller or evaluator.Caller(), waiting), layers)
    return calls.call_in_slices(sliced, False, model, args, kwargs), calls.obstacle_of(sliced)


def decibels(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The signal's power over the error's, which is stricter than a PSNR."""
    error = (found.double() - expected.double()).square().mean()
    return float(10 * (expected.double().square().mean() / error).log10())


def _noise(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def _vector(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return _noise(len(x), *shape, dtype=x.dtype)


def _ones(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return torch.ones(len(x), *shape, dtype=x.dtype)


def _by_frame(x: torch.Tensor) -> torch.Tensor:
    """Timesteps for a video whose first frame is given."""
    return _ones(x, x.shape[2]).float() * (torch.arange(x.shape[2]) > 0) * 0.5


def _counted(x: torch.Tensor) -> Inputs:
    return {"num_tokens": TEXT_TOKENS}


_WAN = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 2}
_WAN_NARROW = {"dim": 256, "ffn_dim": 704, "num_heads": 2, "num_layers": 4}
_FLUX = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072,
    "mlp_ratio": 4.0, "num_heads": 24, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56],
    "theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": [],
}  # fmt: skip
_FLUX_NARROW = {"hidden_size": 256, "num_heads": 2, "depth": 2, "depth_single_blocks": 2}
_FLUX2 = _FLUX | {
    "in_channels": 128, "out_channels": 128, "vec_in_dim": None, "hidden_size": 4096, "num_heads": 32,
    "mlp_ratio": 3.0, "axes_dim": [32] * 4, "patch_size": 1, "qkv_bias": False, "global_modulation": True,
    "mlp_silu_act": True, "ops_bias": False, "txt_ids_dims": [3],
}  # fmt: skip
_HUNYUAN = _FLUX | {
    "patch_size": [1, 2, 2], "byt5": False, "meanflow": False, "use_cond_type_embedding": False,
    "vision_in_dim": None, "meanflow_sum": False,
}  # fmt: skip
_CHROMA = _FLUX | {
    "in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 3072, "hidden_dim": 512, "n_layers": 1,
}  # fmt: skip
_COSMOS = {
    "max_img_h": 480, "max_img_w": 480, "max_frames": 128, "in_channels": 16, "out_channels": 16,
    "patch_spatial": 2, "patch_temporal": 1, "model_channels": 2048, "num_blocks": 2, "num_heads": 16,
    "pos_emb_cls": "rope3d", "use_adaln_lora": True,
}  # fmt: skip
_LUMINA = {
    "in_channels": 16, "dim": 2304, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 24, "n_kv_heads": 8,
    "qk_norm": True, "cap_feat_dim": 2304, "axes_dims": [32] * 3,
}  # fmt: skip
_Z_IMAGE = _LUMINA | {
    "dim": 3840, "n_heads": 30, "n_kv_heads": 30, "axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3,
    "z_image_modulation": True, "pad_tokens_multiple": 32,
}  # fmt: skip
_MOCHI = {
    "in_channels": 12, "hidden_size_x": 3072, "hidden_size_y": 1536, "depth": 2, "num_heads": 24,
    "mlp_ratio_x": 4.0, "learn_sigma": False, "qk_norm": True, "qkv_bias": False, "out_bias": True,
    "use_t5": True, "use_extended_posenc": True, "posenc_preserve_area": True, "timestep_scale": 1000.0,
}  # fmt: skip
_SD3 = {
    "input_size": None, "in_channels": 16, "depth": 24, "num_blocks": 2, "adm_in_channels": 2048,
    "pos_embed_max_size": 192, "num_patches": 192 * 192, "qk_norm": "rms",
    "context_embedder_config": {
        "target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 1536},
    },
}  # fmt: skip
_HIDREAM = {
    "patch_size": 2, "in_channels": 16, "num_layers": 1, "num_single_layers": 1, "llama_layers": [0, 1],
    "caption_channels": [4096, 4096], "axes_dims_rope": [64, 32, 32],
}  # fmt: skip
_TWO = {"num_layers": 2}

# These also have narrow sizes, and are in the test suite.
TESTED = {
    "Wan 2.1, 2.2 14B": Transformer("wan.model.WanModel", _WAN, 16, 3, 4096, narrow=_WAN_NARROW),
    "Wan from an image": Transformer(
        "wan.model.WanModel",
        _WAN | {"model_type": "i2v", "in_dim": 36},
        *(36, 3, 4096, lambda x: {"clip_fea": _vector(x, 9, 1280)}, _WAN_NARROW),
    ),
    "Wan 2.2 5B from an image": Transformer(
        "wan.model.WanModel",
        {"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "in_dim": 48, "out_dim": 48} | _TWO,
        *(48, 3, 4096, lambda x: {"timestep": _by_frame(x)}, _WAN_NARROW),
    ),
    "Wan VACE": Transformer(
        "wan.model.VaceWanModel",
        _WAN | {"vace_layers": 1, "vace_in_dim": 96},
        *(16, 3, 4096, lambda x: {"vace_context": _vector(x, 1, 96, *x.shape[2:]), "vace_strength": [0.8]}),
        _WAN_NARROW | {"vace_layers": 2},
    ),
    "Flux 1": Transformer(
        "flux.model.Flux", _FLUX, 16, 2, 4096, lambda x: {"y": _vector(x, 768)}, _FLUX_NARROW
    ),
    "Flux 2": Transformer("flux.model.Flux", _FLUX2, 128, 2, 4096, narrow=_FLUX_NARROW, patch=1),
    "Qwen-Image": Transformer(
        "qwen_image.model.QwenImageTransformer2DModel",
        *(_TWO, 16, 3, 3584),
        narrow={"num_attention_heads": 2, "num_layers": 3},
        has_one_frame=True,
    ),
    "HunyuanVideo": Transformer(
        "hunyuan_video.model.HunyuanVideo",
        _HUNYUAN,
        16,
        3,
        4096,
        lambda x: {"y": _vector(x, 768)},
        _FLUX_NARROW,
    ),
    "HunyuanVideo from an image": Transformer(
        "hunyuan_video.model.HunyuanVideo",
        *(_HUNYUAN, 16, 3, 4096, lambda x: {"y": _vector(x, 768), "guiding_frame_index": _ones(x) * 0}),
        _FLUX_NARROW,
        only_batch=1,  # in ComfyUI 0.3.75
    ),
    "LTX": Transformer(
        "lightricks.model.LTXVModel",
        *(_TWO, 128, 3, 4096, lambda x: {"attention_mask": _ones(x, TEXT_TOKENS).long()}),
        {"num_attention_heads": 6, "cross_attention_dim": 384, "num_layers": 3},
        patch=1,
    ),
}

OTHERS = {
    "LTX from an image": Transformer(
        "lightricks.model.LTXVModel",
        *(_TWO, 128, 3, 4096),
        lambda x: {"attention_mask": None, "timestep": _by_frame(x).repeat_interleave(x[0, 0, 0].numel(), 1)},
        patch=1,
    ),
    "SD 3, 3.5": Transformer(
        "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
        *(_SD3, 16, 2, 4096, lambda x: {"y": _vector(x, 2048)}),
    ),
    "AuraFlow": Transformer(
        "aura.mmdit.MMDiT", {"n_layers": 2, "n_double_layers": 1, "max_seq": 192**2}, 4, 2, 2048
    ),
    "PixArt": Transformer(
        "pixart.pixartms.PixArtMS",
        {"depth": 2, "micro_condition": False, "input_size": 128, "pe_interpolation": 2},
        4,
        2,
        4096,
        least_side=17,
    ),
    "HunyuanDiT": Transformer(
        "hydit.models.HunYuanDiT",
        *({"depth": 4, "hidden_size": 1408, "text_len": TEXT_TOKENS, "text_len_t5": 256}, 4, 2, 1024),
        lambda x: {
            "text_embedding_mask": _ones(x, TEXT_TOKENS),
            "encoder_hidden_states_t5": _vector(x, 256, 2048),
            "text_embedding_mask_t5": _ones(x, 256),
        },
    ),
    "Chroma": Transformer("chroma.model.Chroma", _CHROMA, 16, 2, 4096, lambda x: {"guidance": _ones(x)}),
    "Mochi": Transformer(
        "genmo.joint_model.asymm_models_joint.AsymmDiTJoint",
        *(_MOCHI, 12, 3, 4096, lambda x: {"attention_mask": _ones(x, TEXT_TOKENS).bool()} | _counted(x)),
    ),
    "Cosmos": Transformer(
        "cosmos.model.GeneralDIT",
        _COSMOS
        | {
            "block_x_format": "THWBD",
            "extra_per_block_abs_pos_emb": True,
            "extra_per_block_abs_pos_emb_type": "learnable",
        },
        16,
        3,
        1024,
    ),
    "Cosmos Predict2, Anima": Transformer("cosmos.predict2.MiniTrainDIT", _COSMOS, 16, 3, 1024),
    "Lumina 2": Transformer("lumina.model.NextDiT", _LUMINA, 16, 2, 2304, _counted),
    "Z-Image": Transformer("lumina.model.NextDiT", _Z_IMAGE, 16, 2, 2304, _counted),
    "HiDream": Transformer(
        "hidream.model.HiDreamImageTransformer2DModel",
        *(_HIDREAM, 16, 2, 4096),
        lambda x: {"y": _vector(x, 2048), "encoder_hidden_states_llama3": _vector(x, 2, TEXT_TOKENS, 4096)},
    ),
    "OmniGen 2": Transformer(
        "omnigen.omnigen2.OmniGen2Transformer2DModel", _TWO | {"num_refiner_layers": 1}, 16, 2, 1024, _counted
    ),
    "Hunyuan3D 2": Transformer(
        "hunyuan3d.model.Hunyuan3Dv2", {"depth": 1, "depth_single_blocks": 1}, 64, 1, 1536
    ),
    "Hunyuan3D 2.1": Transformer(
        "hunyuan3dv2_1.hunyuandit.HunYuanDiTPlain",
        {"depth": 3, "num_moe_layers": 1, "num_experts": 2},
        64,
        1,
        1024,
        only_batch=2,
    ),
    "Stable Audio": Transformer(
        "audio.dit.AudioDiffusionTransformer",
        {"depth": 2},
        64,
        1,
        768,
        lambda x: {"global_embed": _vector(x, 1536)},
    ),
    "ACE-Step": Transformer(
        "ace.model.ACEStepTransformer2DModel",
        *(_TWO | {"patch_size": [2, 2], "max_height": 4096}, 8, 2, 768),
        lambda x: {
            "speaker_embeds": _vector(x, 512),
            "lyric_token_idx": _ones(x, 5).long(),
            "lyric_mask": _ones(x, 5).long(),
        },
    ),
    "Kandinsky 5": Transformer(
        "kandinsky5.model.Kandinsky5",
        {"num_text_blocks": 1, "num_visual_blocks": 2, "visual_embed_dim": 64},
        *(16, 3, 3584, lambda x: {"y": _vector(x, 768)}),
    ),
    "CogVideoX": Transformer(
        "cogvideo.model.CogVideoXTransformer3DModel",
        _TWO | {"use_rotary_positional_embeddings": True},
        16,
        3,
        4096,
    ),
    "LTX-2": Transformer(
        "lightricks.av_model.LTXAVModel",
        *(_TWO, 128, 3, 7680),
        lambda x: {"x": [x, _vector(x, 8, 9, 16)], "timestep": (_ones(x).float() / 2,) * 2},
        patch=1,
    ),
    "ERNIE-Image": Transformer("ernie.model.ErnieImageModel", _TWO, 128, 2, 3072, patch=1),
    "Lens": Transformer("lens.model.LensTransformer2DModel", _TWO, 128, 2, 4 * 2880, patch=1),
    "Boogu": Transformer(
        "boogu.model.BooguTransformer2DModel",
        *({"num_layers": 1, "num_double_stream_layers": 1, "num_refiner_layers": 1}, 16, 2, 4096, _counted),
    ),
    "Mage-Flow": Transformer("mage_flow.model.MageFlowTransformer2DModel", _TWO, 128, 2, 2560, patch=1),
    "JoyImage": Transformer("joyimage.model.JoyImageTransformer3DModel", _TWO, 16, 3, 4096),
    "Ideogram 4": Transformer(
        "ideogram4.model.Ideogram4Transformer2DModel",
        _TWO | {"llm_features_dim": 4096},
        128,
        2,
        4096,
        patch=1,
    ),
    "Krea 2": Transformer("krea2.model.SingleStreamDiT", {"layers": 2}, 16, 2, 12 * 2560),
    "PixelDiT": Transformer(
        "pixeldit.model.PixDiT_T2I", {"patch_depth": 2, "pixel_depth": 1}, 3, 2, 2304, patch=16
    ),
}

"""Following sizes by running ComfyUI's own nodes on weightless tensors, so that no formula is repeated."""

import math
import re
from typing import Any

import comfy.utils
import torch

from ...errors import StagehandError
from ..compat import call_stock
from ..models.vae_inputs import follow_tiling, pass_device, title_of
from ..redirecting import NOT_LOADING, redirected
from .prompt import Node, NodeLink
from .stand_ins import ClipStandIn, NotFollowed, StandaloneStandIn, VaeStandIn
from .values import UNKNOWN, AuxiliaryModel, Model, unknown_conditioning
from .workload_builder import WorkloadBuilder

# Only nodes that touch no file, no random state and no other library.
_WEIGHTLESS = re.compile(
    r"""
    Empty.*(Latent.*|Image|Audio) | .*EmptyLatent.*
    | .*(Image|Img|Control|Inpaint|Frame|Vace|Subject|Animate2?|Reference|SCAIL|Track)ToVideo(Latent|Inplace)?
    | WanSoundImageToVideoExtend | WanDancer(Video|PadKeyframes) | BerniniConditioning | JsonExtractString
    | Primitive.* | Comfy(MathExpression|NumberConvert|(Not|And|Or)Node) | ResolutionSelector | CustomCombo
    | SeedNode | GetImageSize | String(Concatenate|Substring|Length|Trim|Contains|Compare)
    | Latent(Upscale(By)?|FromBatch|Batch|Composite(Masked)?|Blend|Rotate|Flip|Crop|Concat|Cut(ToBatch)?)
    | ReplaceVideoLatentFrames | NormalizeVideoLatentStart | (Join|Split)ImageWithAlpha | SeedVR2Preprocess
    | Latent(Add|Subtract|Multiply|Interpolate)
    | Repeat(Latent|Image)Batch | SetLatentNoiseMask | TrimVideoLatent | Batch(Images|Latents)Node
    | LTXV(Conditioning|AddGuide|CropGuides|ConcatAVLatent|SeparateAVLatent|AudioVAEDecode)
    | Image(Scale(By|ToTotalPixels|ToMaxDimension)?|Crop|Invert|Batch|FromBatch|PadForOutpaint|Rotate|Flip)
    | Image(Blend|CompositeMasked|ToMask) | ResizeImageMaskNode | ResizeAndPadImage
    | MaskToImage | SolidMask | InvertMask | CropMask | ThresholdMask
    | (CLIP)?TextEncode.* | Conditioning(?!Set(Properties|Default)).*
    | Flux(Guidance|DisableGuidance|KontextMultiReferenceLatentMethod)
    | ReferenceLatent | (InpaintModel|InstructPixToPix)Conditioning
    | VAE(De|En)code(Tiled|Audio|ForInpaint)?
    | CLIPVisionEncode | StyleModelApply | unCLIPConditioning | AudioEncoderEncode | RemoveBackground
    | FluxKontextImageScale | MiniMaxH3AddGuide | LTXVAudioVAEEncode | VAEEncodeAudio | TrimAudioDuration
    | (SVD_img2vid|StableZero123|SV3D)_Conditioning | VOIDInpaintConditioning | Hunyuan3Dv2Conditioning.*
    | LTXVLatentUpsampler | HunyuanVideo15LatentUpscaleWithModel
    """,
    re.VERBOSE,
)
MAX_TEXT = 20_000
_MAX_SIZE = 1 << 24
_KEEPS_SIZE = re.compile(r"ToVideo|WanDancerVideo")  # whatever their optional pictures are

_STAND_INS = {"CLIP": ClipStandIn, "VAE": VaeStandIn}
_STAGED = {f"Stagehand{name}": name for name in ("VAEDecode", "VAEEncode", "VAEDecodeAudio")}


def runs_weightless(node: Node) -> bool:
    """Whether it may run on weightless tensors."""
    if node.agrees_to_be_run or node.class_type in _STAGED:
        return True
    takes_lists = getattr(node.cls, "INPUT_IS_LIST", False)
    return node.is_stock and not takes_lists and bool(_WEIGHTLESS.fullmatch(node.class_type))


def run_weightless(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    given, complete = weightless_inputs(builder, node, inputs)
    stock_node = _STAGED.get(node.class_type)
    if stock_node and "Audio" not in stock_node:
        stock_node = _follow_pass_inputs(builder, node, stock_node, given)
    with builder.weightless(node):
        results = list(call_stock(stock_node, **given) if stock_node else node.run(given, in_weightless_form))
    if not complete:
        if isinstance(inputs.get("vae"), Model):
            builder.add_unknown_stage(node, "vae_encode", inputs["vae"], "the size of a picture is not known")
        pairs = zip(results, node.outputs, strict=False)
        results = [_without_sizes(each) if kind == "CONDITIONING" else each for each, kind in pairs]
    return [UNKNOWN if isinstance(each, str) and len(each) > MAX_TEXT else each for each in results]


def text_encode(builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]) -> list[Any]:
    given, _ = weightless_inputs(builder, node, inputs)
    wanted = ["positive", "negative"] if NodeLink(node.id, 1) in builder.prompt.links else ["positive"]
    with builder.weightless(node):
        texts = (given.get(name, "") for name in wanted)
        results = [call_stock("CLIPTextEncode", clip=given["clip"], text=text)[0] for text in texts]
    return [*results, UNKNOWN][:2]


def in_weightless_form(function: Any) -> Any:
    """A stock node's function that loads no model, and resizes without another library."""

    def resize(samples: torch.Tensor, width: int, height: int, upscale_method: str, crop: str) -> Any:
        return comfy.utils.common_upscale(samples, width, height, "nearest-exact", crop)

    return redirected({**NOT_LOADING, "common_upscale": resize}, function)


def weightless_inputs(
    builder: WorkloadBuilder, node: Node, inputs: dict[str, Any]
) -> tuple[dict[str, Any], bool]:
    """The inputs as the node takes them, and whether none had to be left out."""
    given: dict[str, Any] = {}
    complete = text_is_known = True
    for name, value in inputs.items():
        if (spec := node.specs.get(name)) is None:
            continue
        if isinstance(value, int | float) and abs(value) > max(_MAX_SIZE, spec.options.get("max", math.inf)):
            raise StagehandError(
                f"{node.title}: {name} is {value!s:.40}, far above its maximum of "
                f"{spec.options['max']}. Check node {node.links[name].node_id}.",
                "bad_value",
            )
        if name == "tracks":  # they move features about, by their values
            given[name] = "[]" if spec.type == "STRING" else None
        elif isinstance(value, Model) and spec.type != "MODEL":
            given[name] = _STAND_INS.get(spec.type, StandaloneStandIn)(builder, node, value)
        elif spec.type == "STRING" and "clip" in inputs and (value is UNKNOWN or len(str(value)) > MAX_TEXT):
            given[name], text_is_known = "", False
        elif value is not UNKNOWN and not isinstance(value, AuxiliaryModel | Model):
            is_lanczos = isinstance(value, str) and value == "lanczos"  # which needs another library
            value = 0 if name.startswith("feather") else value  # a loop over pixels, which changes no size
            given[name] = "bilinear" if is_lanczos else value
        elif not spec.required and _KEEPS_SIZE.search(node.class_type):
            complete = False
        else:
            raise NotFollowed(f"its input {name} is not known")
    if not text_is_known:
        given["clip"].text_is_known = False
        message = f"The prompt of {node.name} is made during the run. The plan assumes a short one."
        builder.warn(node, "unknown_size", message)
    return given, complete


def _follow_pass_inputs(builder: WorkloadBuilder, node: Node, stock_node: str, given: dict[str, Any]) -> str:
    given["vae"].device = pass_device(
        given.pop("device", "auto"),
        title_of(stock_node),
        builder.environment.resolved,
        lambda note: builder.warn(node, note.code, f"{note.message}."),
    )
    stock_node, given["vae"].may_cut = follow_tiling(stock_node, given)
    return stock_node


def _without_sizes(conditioning: Any) -> Any:
    is_known = isinstance(conditioning, list)
    return [[None, options] for _, options in conditioning] if is_known else unknown_conditioning()

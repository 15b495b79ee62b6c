"""The stock VAE nodes, each as a stage."""

from typing import Any

from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.comfyui.compat import call_stock
from ..placement.comfyui.models.vae_inputs import TILE_DEFAULTS, TILINGS, run_pass
from ..placement.comfyui.session.stages import on_cpu, stage
from . import sockets

_STAGED = "Other models are offloaded first, and the VAE afterwards."
_STOCK_TILES = "Changing it asks for exactly the tiles of ComfyUI's tiled node, which change the picture."
_TILE_INPUTS = {
    "tile_size": (0, 32, "A tile's side in pixels. 0 leaves it to Stagehand."),
    "overlap": (0, 32, "The pixels that neighbouring tiles share."),
    "temporal_size": (8, 4, "A tile's frames."),
    "temporal_overlap": (4, 4, "The frames that neighbouring tiles share."),
}


def _pass_inputs() -> list[io.Input]:
    return [
        io.Vae.Input("vae", tooltip="The VAE."),
        io.Combo.Input(
            "tiling",
            list(TILINGS),
            optional=True,
            default="auto",
            tooltip="auto splits only if it must, without seams where it can. always uses ComfyUI's tiles.",
        ),
        io.Combo.Input(
            "device",
            ["auto", "cuda", "second", "cpu"],
            optional=True,
            default="auto",
            tooltip="Where this pass runs. auto is the VAE's computation_device.",
        ),
        *(
            io.Int.Input(
                name,
                optional=True,
                default=TILE_DEFAULTS[name],
                min=least,
                max=4096,
                step=step,
                tooltip=f"{meaning} {_STOCK_TILES}",
            )
            for name, (least, step, meaning) in _TILE_INPUTS.items()
        ),
    ]


class _VAEBase(io.ComfyNode):
    @classmethod
    async def validate_inputs(cls, device: str = "auto") -> bool | str:
        return await validation.verdict()  # naming it lets UUIDs past ComfyUI's list check


class VAEDecodeNode(_VAEBase):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandVAEDecode",
            display_name="Stagehand VAE Decode",
            category=sockets.CATEGORY,
            description=f"Turns a latent into pictures or video frames. {_STAGED}",
            inputs=[io.Latent.Input("samples", tooltip="The latent to decode."), *_pass_inputs()],
            outputs=[io.Image.Output(tooltip="The pictures or frames.")],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return io.NodeOutput(*run_pass("VAEDecode", **inputs))


class VAEEncodeNode(_VAEBase):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandVAEEncode",
            display_name="Stagehand VAE Encode",
            category=sockets.CATEGORY,
            description=f"Turns pictures or video frames into a latent. {_STAGED}",
            inputs=[io.Image.Input("pixels", tooltip="The pictures or frames to encode."), *_pass_inputs()],
            outputs=[io.Latent.Output(tooltip="The latent.")],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return io.NodeOutput(*run_pass("VAEEncode", **inputs))


class VAEDecodeAudioNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandVAEDecodeAudio",
            display_name="Stagehand VAE Decode Audio",
            category=sockets.CATEGORY,
            description=f"Turns a latent into sound. {_STAGED}",
            inputs=[
                io.Latent.Input("samples", tooltip="The latent to decode."),
                io.Vae.Input("vae", tooltip="An audio VAE."),
            ],
            outputs=[io.Audio.Output(tooltip="The sound.")],
        )

    @classmethod
    async def validate_inputs(cls, vae: object) -> bool | str:
        return await validation.verdict()

    @classmethod
    def execute(cls, samples: Any, vae: Any) -> io.NodeOutput:
        with stage("decode", getattr(vae, "patcher", None)):
            return io.NodeOutput(*on_cpu(call_stock("VAEDecodeAudio", samples=samples, vae=vae)))

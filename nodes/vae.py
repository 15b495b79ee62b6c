"""The stock VAE nodes, each as a stage."""

from typing import Any

from comfy_api.latest import io

from ..placement.comfyui.analysis import gate
from ..placement.comfyui.compat import call_stock
from ..placement.comfyui.stages import on_cpu, stage
from ..placement.comfyui.vae_passes import TILINGS, run_pass
from . import sockets

_STAGED = "Other models are offloaded first, and the VAE afterwards."


def _pass_inputs() -> list[io.Input]:
    return [
        io.Vae.Input("vae", tooltip="The VAE."),
        io.Combo.Input(
            "tiling",
            list(TILINGS),
            optional=True,
            default="auto",
            tooltip="Tiles need less memory but change the picture. auto tiles after the GPU runs out.",
        ),
        io.Combo.Input(
            "device",
            ["auto", "cuda", "second", "cpu"],
            optional=True,
            default="auto",
            tooltip="Where this pass runs. auto is the VAE's computation_device.",
        ),
    ]


class _Pass(io.ComfyNode):
    @classmethod
    async def validate_inputs(cls, device: str = "auto") -> bool | str:
        return await gate.verdict()  # naming it lets UUIDs past ComfyUI's list check


class VAEDecode(_Pass):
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
    def execute(cls, samples: Any, vae: Any, tiling: str = "auto", device: str = "auto") -> io.NodeOutput:
        return io.NodeOutput(
            *run_pass("VAEDecode", "Stagehand VAE Decode", vae, tiling, device, samples=samples)
        )


class VAEEncode(_Pass):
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
    def execute(cls, pixels: Any, vae: Any, tiling: str = "auto", device: str = "auto") -> io.NodeOutput:
        return io.NodeOutput(
            *run_pass("VAEEncode", "Stagehand VAE Encode", vae, tiling, device, pixels=pixels)
        )


class VAEDecodeAudio(io.ComfyNode):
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
        return await gate.verdict()

    @classmethod
    def execute(cls, samples: Any, vae: Any) -> io.NodeOutput:
        with stage("decode", getattr(vae, "patcher", None)):
            return io.NodeOutput(*on_cpu(call_stock("VAEDecodeAudio", samples=samples, vae=vae)))

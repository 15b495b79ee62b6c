from typing import Any

from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.comfyui.compat import call_stock
from ..placement.comfyui.models.encodings import encoded
from ..placement.comfyui.queue import output_is_used
from ..placement.comfyui.session.stages import on_cpu, stage
from . import sockets

_NEGATIVE_OUTPUT = 1


class TextEncodeNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandTextEncode",
            display_name="Stagehand Text Encode",
            category=sockets.CATEGORY,
            description="Encodes both prompts in one stage, then offloads the text encoder.",
            inputs=[
                io.Clip.Input("clip", tooltip="The text encoder."),
                io.String.Input(
                    "positive", multiline=True, dynamic_prompts=True, tooltip="What the picture should show."
                ),
                io.String.Input(
                    "negative",
                    optional=True,
                    multiline=True,
                    dynamic_prompts=True,
                    default="",
                    tooltip="What it should not show. Encoded only when the negative output is connected.",
                ),
            ],
            outputs=[
                io.Conditioning.Output(
                    "positive_conditioning", "positive", tooltip="The positive prompt, encoded."
                ),
                io.Conditioning.Output(
                    "negative_conditioning", "negative", tooltip="The negative prompt, encoded."
                ),
            ],
        )

    @classmethod
    async def validate_inputs(cls, clip: object) -> bool | str:
        return await validation.verdict()

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> bool:
        # Connecting the negative output changes no input, so the cache must be told.
        return output_is_used(_NEGATIVE_OUTPUT)

    @classmethod
    def execute(cls, clip: Any, positive: str, negative: str = "") -> io.NodeOutput:
        def encode(text: str) -> Any:
            return on_cpu(call_stock("CLIPTextEncode", clip=clip, text=text)[0])

        texts = [positive, negative] if output_is_used(_NEGATIVE_OUTPUT) else [positive]
        with stage("encode", getattr(clip, "patcher", None)):
            results = encoded(clip, texts, encode)
        return io.NodeOutput(results[0], results[1] if len(texts) > 1 else None)

from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.comfyui.build.detection import CLIP_TYPES
from ..placement.comfyui.models import loading
from ..placement.comfyui.queue import executing_node_id
from ..placement.comfyui.session.state import SESSION
from ..placement.config import Limit, ModelConfig
from ..placement.policy import Policy
from . import sockets


def run_inputs() -> list[io.Input]:
    """Those that hold for the whole run, at whichever loader they are."""
    return [
        sockets.VRAM_LIMIT.Input("vram_limit", optional=True, tooltip="Without one, whatever is free."),
        sockets.POLICY.Input(
            "policy", optional=True, tooltip="Which GPU each model uses. It covers every Loader."
        ),
    ]


class LoaderBase(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **inputs: object) -> str:
        # ComfyUI asks before any node runs, which is when cached models must go to this run's cards.
        return SESSION.begin_run().plan.fingerprint(executing_node_id())


class LoaderNode(LoaderBase):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandLoader",
            display_name="Stagehand Loader",
            category=sockets.CATEGORY,
            description="Builds models from their files' headers. Weights are read when a stage needs them.",
            inputs=[
                sockets.MODEL_CONFIG.Input("model_configs", tooltip="One ModelConfig, or several merged."),
                io.Combo.Input(
                    "clip_type",
                    ["auto", *CLIP_TYPES],
                    default="auto",
                    tooltip="What the text encoders serve. auto follows this Loader's diffusion model.",
                ),
                *run_inputs(),
            ],
            outputs=[
                io.Model.Output(tooltip="The diffusion model, for staged or stock nodes."),
                io.Clip.Output(tooltip="The text encoders, for staged or stock nodes."),
                io.Vae.Output(tooltip="The VAE, for staged or stock nodes."),
            ],
        )

    @classmethod
    async def validate_inputs(cls, model_configs: object) -> bool | str:
        # ComfyUI repeats a message for each input that is named here, and drops it if none is.
        return await validation.verdict()

    @classmethod
    def execute(
        cls,
        model_configs: tuple[ModelConfig, ...],
        clip_type: str,
        vram_limit: Limit | None = None,
        policy: Policy | None = None,
    ) -> io.NodeOutput:
        limit = vram_limit or Limit()
        return io.NodeOutput(*loading.load(executing_node_id(), model_configs, clip_type, limit, policy))

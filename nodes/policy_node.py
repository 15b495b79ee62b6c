from typing import Any

from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.policy import DEFAULT_RESERVE_MB, Mode, Policy
from . import sockets

_MAX_MB = 1 << 24


class PolicyNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandPolicy",
            display_name="Stagehand Policy",
            category=sockets.CATEGORY,
            description="Says which GPU each model computes on. Connected to one Loader, it covers them all.",
            inputs=[
                io.Combo.Input(
                    "mode",
                    [mode.value for mode in Mode],
                    default=Mode.AUTO.value,
                    tooltip="single: all on primary_device. auto: the planner chooses cards. manual: the "
                    "overrides, and the planner for the rest. split: as auto, with the diffusion model's "
                    "blocks over all cards. parallel: as auto, with each prompt on a card of its own.",
                ),
                io.Combo.Input(
                    "primary_device",
                    ["main", "second", "cpu"],
                    optional=True,
                    default="main",
                    tooltip="The card for everything in single mode. In the others it wins ties.",
                ),
                io.String.Input(
                    "eligible_devices",
                    optional=True,
                    default="",
                    tooltip="The UUIDs of the cards that may be used, with commas between. Empty: all.",
                ),
                io.Int.Input(
                    "reserve_mb",
                    optional=True,
                    default=DEFAULT_RESERVE_MB,
                    min=0,
                    max=_MAX_MB,
                    tooltip="MiB that stay free on each card, or ComfyUI's own reserve if that is more.",
                ),
                io.Boolean.Input(
                    "require_all",
                    optional=True,
                    default=False,
                    tooltip="Give every eligible card a model, or refuse the run.",
                ),
                io.Boolean.Input(
                    "allow_cpu",
                    optional=True,
                    default=False,
                    tooltip="Lets an override or primary_device name the CPU. The planner never chooses it.",
                ),
                io.Int.Input(
                    "cpu_memory_mb",
                    optional=True,
                    default=0,
                    min=0,
                    max=_MAX_MB,
                    tooltip="MiB of RAM for the weights and working memory of each model sent to the CPU.",
                ),
                io.String.Input(
                    "overrides",
                    optional=True,
                    multiline=True,
                    default="",
                    tooltip="One a line, such as vae=GPU-1a2b or text_encoder=cpu. On the left: a role, a "
                    "ModelConfig's label or file, or a component id.",
                ),
            ],
            outputs=[sockets.POLICY.Output(display_name="policy", tooltip="For any one Loader.")],
        )

    @classmethod
    async def validate_inputs(cls, primary_device: str = "main") -> bool | str:
        return await validation.settings_verdict()  # naming it lets UUIDs past ComfyUI's list check

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return io.NodeOutput(Policy.parse(**inputs))

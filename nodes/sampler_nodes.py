"""The stock samplers, each as a stage. Progress, previews and cancel are the stock node's own."""

from typing import Any

import comfy.samplers
from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.comfyui.compat import call_stock
from ..placement.comfyui.models.diffusion import SLICING
from ..placement.comfyui.session.stages import on_cpu, stage
from ..placement.config import Slicing
from . import sockets

_STAGED = "Other models are offloaded before it samples, and its own afterwards."


def _sample(stock_node: str, patcher: Any, inputs: dict[str, Any]) -> io.NodeOutput:
    earlier = SLICING.set(Slicing(inputs.pop("slicing", Slicing.AUTO.value)))
    try:
        with stage("sample", patcher):
            return io.NodeOutput(*on_cpu(call_stock(stock_node, **inputs)))
    finally:
        SLICING.reset(earlier)


def _slicing_input() -> io.Input:
    return io.Combo.Input(
        "slicing",
        [each.value for each in Slicing],
        default=Slicing.AUTO.value,
        optional=True,
        tooltip="Whether the model works on slices of the picture's tokens, in far less memory. auto does "
        "so only where it would not fit otherwise. Slicing can move the result's last bits.",
    )


def _model_input() -> io.Input:
    return io.Model.Input("model", tooltip="The diffusion model.")


def _latent_input() -> io.Input:
    return io.Latent.Input("latent_image", tooltip="The latent to start from.")


def _sampling_inputs(seed_name: str) -> list[io.Input]:
    return [
        io.Int.Input(
            seed_name,
            default=0,
            min=0,
            max=(1 << 64) - 1,
            control_after_generate=True,
            tooltip="Seeds the noise.",
        ),
        io.Int.Input("steps", default=20, min=1, max=10000, tooltip="How many denoising steps to take."),
        io.Float.Input(
            "cfg",
            default=8.0,
            min=0.0,
            max=100.0,
            step=0.1,
            round=0.01,
            tooltip="How strongly the prompt guides the result. At 1 the negative prompt is skipped.",
        ),
        io.Combo.Input(
            "sampler_name", comfy.samplers.KSampler.SAMPLERS, tooltip="The method that takes each step."
        ),
        io.Combo.Input(
            "scheduler", comfy.samplers.KSampler.SCHEDULERS, tooltip="How the noise falls over the steps."
        ),
        io.Conditioning.Input("positive", tooltip="What to steer towards."),
        io.Conditioning.Input("negative", tooltip="What to steer away from."),
        _latent_input(),
    ]


class _SamplerBase(io.ComfyNode):
    @classmethod
    async def validate_inputs(cls, latent_image: object) -> bool | str:
        return await validation.verdict()


class SamplerNode(_SamplerBase):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandSampler",
            display_name="Stagehand Sampler",
            category=sockets.CATEGORY,
            description=f"KSampler as a stage. {_STAGED}",
            inputs=[
                _model_input(),
                *_sampling_inputs("seed"),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="How much of the starting latent to replace. 1 keeps none of it.",
                ),
                _slicing_input(),
            ],
            outputs=[io.Latent.Output(tooltip="The denoised latent.")],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return _sample("KSampler", inputs["model"], inputs)


class SamplerAdvancedNode(_SamplerBase):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandSamplerAdvanced",
            display_name="Stagehand Sampler (Advanced)",
            category=sockets.CATEGORY,
            description=f"KSampler (Advanced) as a stage. {_STAGED}",
            inputs=[
                _model_input(),
                io.Combo.Input(
                    "add_noise", ["enable", "disable"], tooltip="Disable it to carry on from another sampler."
                ),
                *_sampling_inputs("noise_seed"),
                io.Int.Input("start_at_step", default=0, min=0, max=10000, tooltip="The first step to take."),
                io.Int.Input(
                    "end_at_step", default=10000, min=0, max=10000, tooltip="The step to stop before."
                ),
                io.Combo.Input(
                    "return_with_leftover_noise",
                    ["disable", "enable"],
                    tooltip="Enable it when another sampler carries on.",
                ),
                _slicing_input(),
            ],
            outputs=[io.Latent.Output(tooltip="The latent after the last step taken.")],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return _sample("KSamplerAdvanced", inputs["model"], inputs)


class SamplerCustomNode(_SamplerBase):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandSamplerCustomAdvanced",
            display_name="Stagehand Sampler (Custom Advanced)",
            category=sockets.CATEGORY,
            description=f"SamplerCustomAdvanced as a stage. {_STAGED}",
            inputs=[
                io.Noise.Input("noise", tooltip="The noise to start with."),
                io.Guider.Input("guider", tooltip="The model with its conditioning."),
                io.Sampler.Input("sampler", tooltip="The method that takes each step."),
                io.Sigmas.Input("sigmas", tooltip="The noise level at each step."),
                _latent_input(),
                _slicing_input(),
            ],
            outputs=[
                io.Latent.Output("output", "output", tooltip="The latent after the last step."),
                io.Latent.Output(
                    "denoised_output",
                    "denoised_output",
                    tooltip="The model's last estimate of the clean latent.",
                ),
            ],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return _sample("SamplerCustomAdvanced", inputs["guider"].model_patcher, inputs)

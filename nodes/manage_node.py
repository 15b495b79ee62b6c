from typing import Any

from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.comfyui.models import loading
from ..placement.comfyui.queue import executing_node_id
from ..placement.config import VramConfig
from . import sockets
from .loader_node import LoaderBase


class ManageNode(LoaderBase):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandManage",
            display_name="Stagehand Manage",
            category=sockets.CATEGORY,
            description="Takes over a model that another loader has built. That loader keeps it in RAM.",
            inputs=[
                io.Model.Input("model", tooltip="From any loader. Put LoRAs and patches after this node."),
                sockets.VRAM_CONFIG.Input(
                    "vram_config", optional=True, tooltip="Here disk means the other loader's copy in RAM."
                ),
            ],
            outputs=[io.Model.Output(tooltip="The diffusion model, for staged or stock nodes.")],
        )

    @classmethod
    async def validate_inputs(cls, model: object) -> bool | str:
        return await validation.verdict()

    @classmethod
    def execute(cls, model: Any, vram_config: VramConfig | None = None) -> io.NodeOutput:
        return io.NodeOutput(loading.take_over(executing_node_id(), model, vram_config))

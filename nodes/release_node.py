from typing import Any

from comfy_api.latest import io

from ..placement.comfyui.analysis.prompt import upstream_paths
from ..placement.comfyui.session.state import SESSION
from ..placement.errors import StagehandError
from . import sockets


class ReleaseNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandRelease",
            display_name="Stagehand Release",
            category=sockets.CATEGORY,
            description="Passes a value on and gives models' memory back, whatever their offload stage says.",
            inputs=[
                io.AnyType.Input("value", tooltip="The release happens once this has been made."),
                io.Combo.Input(
                    "scope",
                    ["upstream", "all"],
                    optional=True,
                    default="upstream",
                    tooltip="upstream: Stagehand's models that lead to this value. all: stock ones too.",
                ),
            ],
            outputs=[io.AnyType.Output("released", "value", tooltip="The value, unchanged.")],
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, value: Any, scope: str = "upstream") -> io.NodeOutput:
        if scope == "all":
            SESSION.release_everything()
        elif scope == "upstream":
            SESSION.release(upstream_paths(cls.hidden.dynprompt.get_node, cls.hidden.unique_id))
        else:
            raise StagehandError(f"Stagehand Release: scope is {scope!r}. Use upstream or all.")
        return io.NodeOutput(value)

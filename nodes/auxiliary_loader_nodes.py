"""A loader node for each kind of model that the Loader does not give."""

from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.comfyui.build.kind import ModelKind
from ..placement.comfyui.models import loading
from ..placement.comfyui.models.kinds import AUXILIARY_KINDS
from ..placement.comfyui.queue import executing_node_id
from ..placement.config import Limit, ModelConfig
from ..placement.policy import Policy
from . import sockets
from .loader_node import LoaderBase, run_inputs


def _loader_node(node_id: str, kind: ModelKind) -> type[io.ComfyNode]:
    class AuxiliaryLoaderNode(LoaderBase):
        @classmethod
        def define_schema(cls) -> io.Schema:
            words = (word[0].upper() + word[1:] for word in kind.noun.split())
            return io.Schema(
                node_id=node_id,
                display_name=f"Stagehand {' '.join(words)} Loader",
                category=sockets.CATEGORY,
                description=f"Builds the {kind.noun} from its file's header. Weights are read when needed.",
                inputs=[
                    sockets.MODEL_CONFIG.Input("model_config", tooltip=f"Names the {kind.noun}'s file."),
                    *run_inputs(),
                ],
                outputs=[io.Custom(kind.socket).Output(tooltip=f"The {kind.noun}, for stock nodes.")],
            )

        @classmethod
        async def validate_inputs(cls, model_config: object) -> bool | str:
            return await validation.verdict()

        @classmethod
        def execute(
            cls,
            model_config: tuple[ModelConfig, ...],
            vram_limit: Limit | None = None,
            policy: Policy | None = None,
        ) -> io.NodeOutput:
            limit = vram_limit or Limit()
            return io.NodeOutput(
                loading.load_auxiliary(executing_node_id(), kind, model_config, limit, policy)
            )

    # ComfyUI's messages use it.
    AuxiliaryLoaderNode.__name__ = AuxiliaryLoaderNode.__qualname__ = node_id
    return AuxiliaryLoaderNode


NODES = [_loader_node(*each) for each in AUXILIARY_KINDS.items()]

"""The nodes that only describe: where weights wait, which files they come from, and the limits."""

from comfy_api.latest import io

from ..placement.comfyui.analysis import validation
from ..placement.comfyui.build.folders import FOLDERS, missing_message
from ..placement.comfyui.session.state import SESSION
from ..placement.config import DEVICE_NAMES, DTYPES, Limit, ModelConfig, Part, Tier, VramConfig
from ..placement.errors import StagehandError
from ..placement.weights.identity import identity_of
from . import sockets

_TIERS = {
    Tier.OFFLOAD: ("cpu", "Where the weights wait while other models work, and between runs."),
    Tier.ONLOAD: ("cpu", "Where the weights wait while this model's stage runs."),
    Tier.PREPARING: ("cuda", "Where as many layers as fit are kept during the stage. disk keeps none."),
    Tier.COMPUTATION: ("cuda", "Where each layer runs."),
}
_DEVICE_HELP = "cuda is the Policy's card or the main one, second the largest other, disk the model's file."
_DTYPE_HELP = "auto gives stock's picture, and disk is the file's dtype. Others can change the picture."
_MERGE_INPUTS = [f"model_config_{number}" for number in range(1, 9)]


class VRAMConfigNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = []
        for tier, (default, purpose) in _TIERS.items():
            computes = tier is Tier.COMPUTATION
            devices = [name for name in DEVICE_NAMES if not (computes and name == "disk")]
            meaning = "The dtype that layers run in." if computes else "The widest dtype to hold weights in."
            device_tip, dtype_tip = f"{purpose} {_DEVICE_HELP}", f"{meaning} {_DTYPE_HELP}"
            inputs.append(
                io.Combo.Input(f"{tier.value}_device", devices, default=default, tooltip=device_tip)
            )
            inputs.append(io.Combo.Input(f"{tier.value}_dtype", [*DTYPES], default="auto", tooltip=dtype_tip))
        return io.Schema(
            node_id="StagehandVRAMConfig",
            display_name="VRAM Config",
            category=sockets.CATEGORY,
            description="Sets a device and a dtype for each of a model's four stages.",
            inputs=inputs,
            outputs=[sockets.VRAM_CONFIG.Output(display_name="vram_config", tooltip="For a ModelConfig.")],
        )

    @classmethod
    async def validate_inputs(
        cls, offload_device: str, onload_device: str, preparing_device: str, computation_device: str
    ) -> bool:
        # Naming them lets UUIDs and other spellings past ComfyUI's list check. A message that is returned
        # would be repeated for each one.
        if isinstance(verdict := await validation.settings_verdict(), str):
            raise StagehandError(verdict)
        return True

    @classmethod
    def execute(cls, **settings: str) -> io.NodeOutput:
        return io.NodeOutput(VramConfig.parse(settings))


class ModelConfigNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandModelConfig",
            display_name="ModelConfig",
            category=sockets.CATEGORY,
            description="Names a model file and says where its weights wait.",
            inputs=[
                io.Combo.Input(
                    "file",
                    SESSION.folders.file_names(),
                    tooltip="A checkpoint, diffusion model, text encoder, VAE, ControlNet or the like.",
                ),
                sockets.VRAM_CONFIG.Input(
                    "vram_config",
                    optional=True,
                    tooltip="Without one, the model gets the fastest placement that fits.",
                ),
                io.Combo.Input(
                    "folder",
                    ["auto", *FOLDERS],
                    optional=True,
                    default="auto",
                    tooltip="Settles a name that is found in two folders.",
                ),
                io.Combo.Input(
                    "part",
                    [part.value for part in Part],
                    optional=True,
                    default="all",
                    tooltip="What to take from a checkpoint.",
                ),
                io.String.Input(
                    "label",
                    optional=True,
                    default="",
                    tooltip="A name for this model in plans, errors and a Policy's overrides.",
                ),
            ],
            outputs=[
                sockets.MODEL_CONFIG.Output(display_name="model_config", tooltip="For a Loader or a Merge.")
            ],
        )

    @classmethod
    async def validate_inputs(cls, file: str | None) -> bool | str:
        # None: another node supplies the name.
        if file is None or SESSION.folders.matches(str(file)) or not await validation.is_needed():
            return await validation.settings_verdict()
        return missing_message(str(file))

    @classmethod
    def fingerprint_inputs(cls, file: str | None = None, **others: object) -> str:
        """Changes when the file is replaced. While its name is unknown, any listed file may be it."""
        names = SESSION.folders.file_names() if file is None else [file]
        return repr([identity_of(path) for name in names for path in SESSION.folders.matches(name).values()])

    @classmethod
    def execute(
        cls,
        file: str,
        vram_config: VramConfig | None = None,
        folder: str = "auto",
        part: str = "all",
        label: str = "",
    ) -> io.NodeOutput:
        folder, path = SESSION.folders.find(file, folder)
        parts = {each.value: each for each in Part}
        if part not in parts:
            raise StagehandError(f"ModelConfig: part is {part!r}. Use one of {', '.join(parts)}.")
        config = ModelConfig(file, folder, path, vram_config or VramConfig(), parts[part], label.strip())
        return io.NodeOutput((config,))


class MergeNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandMergeModelConfigs",
            display_name="Merge ModelConfigs",
            category=sockets.CATEGORY,
            description="Joins ModelConfigs for one Loader. Merges can be chained.",
            inputs=[
                sockets.MODEL_CONFIG.Input(name, optional=True, tooltip="A ModelConfig or another Merge.")
                for name in _MERGE_INPUTS
            ],
            outputs=[
                sockets.MODEL_CONFIG.Output(display_name="model_config", tooltip="All of them, in order.")
            ],
        )

    @classmethod
    def execute(cls, **inputs: tuple[ModelConfig, ...] | None) -> io.NodeOutput:
        merged = tuple(dict.fromkeys(config for name in _MERGE_INPUTS for config in inputs.get(name) or ()))
        if not merged:
            raise StagehandError("Merge ModelConfigs has nothing to merge. Connect at least one ModelConfig.")
        return io.NodeOutput(merged)


class VRAMLimitNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="StagehandVRAMLimit",
            display_name="VRAM Limit",
            category=sockets.CATEGORY,
            description="Caps the memory that the run's stages take. Of several limits the tightest holds.",
            inputs=[
                io.Float.Input(
                    "vram_gb",
                    default=0.0,
                    min=0.0,
                    max=4096.0,
                    step=0.25,
                    round=0.001,
                    tooltip="GiB on each GPU, for weights and working memory. 0: whatever is free.",
                ),
                io.Float.Input(
                    "ram_gb",
                    default=0.0,
                    min=0.0,
                    max=16384.0,
                    step=0.25,
                    round=0.001,
                    tooltip="GiB that ComfyUI may grow by in RAM. 0: whatever is free.",
                ),
                io.Float.Input(
                    "pinned_gb",
                    optional=True,
                    default=-1.0,
                    min=-1.0,
                    max=16384.0,
                    step=0.25,
                    round=0.001,
                    tooltip="GiB of page-locked RAM, for faster copies to a GPU. 0: none. -1: automatic.",
                ),
            ],
            outputs=[sockets.VRAM_LIMIT.Output(display_name="vram_limit", tooltip="For a Loader.")],
        )

    @classmethod
    def execute(cls, vram_gb: float, ram_gb: float, pinned_gb: float = -1.0) -> io.NodeOutput:
        return io.NodeOutput(Limit.from_gib(vram_gb, ram_gb, pinned_gb))

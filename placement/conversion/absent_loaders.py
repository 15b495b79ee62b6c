"""The inputs of other packs' loaders, so that a workflow converts where those packs are not installed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .shapes import Shape

_GGUF_MODEL = {"unet_name": ""}
# In the order in which the editor saves them, with their defaults.
_WIDGETS: dict[str, dict[str, Any]] = {
    "UnetLoaderGGUF": _GGUF_MODEL,
    "UnetLoaderGGUFAdvanced": {
        **_GGUF_MODEL,
        "dequant_dtype": "default",
        "patch_dtype": "default",
        "patch_on_device": False,
    },
    "DiffusionModelLoaderKJ": {
        "model_name": "",
        "weight_dtype": "default",
        "compute_dtype": "default",
        "patch_cublaslinear": False,
        "sage_attention": "disabled",
        "enable_fp16_accumulation": False,
    },
}
_SOCKETS = {"DiffusionModelLoaderKJ": {"extra_state_dict": "STRING"}}


def absent_shape(class_type: str, shape_of: Callable[[str], Shape | None]) -> Shape | None:
    """ComfyUI-GGUF's CLIP loaders have the inputs of ComfyUI's, but for the device."""
    if class_type.endswith("CLIPLoaderGGUF") and (stock := shape_of(class_type.removesuffix("GGUF"))):
        types, widgets = (
            {n: each for n, each in own.items() if n != "device"} for own in (stock.types, stock.widgets)
        )
        return replace(stock, types=types, widgets=widgets)
    if class_type not in _WIDGETS:
        return None
    widgets = _WIDGETS[class_type]
    types = {name: "BOOLEAN" if isinstance(default, bool) else "COMBO" for name, default in widgets.items()}
    return Shape(types | _SOCKETS.get(class_type, {}), widgets, {}, [("MODEL", "MODEL")])

"""Nodes for graphs that are checked by a program: seeded inputs, and exact outputs."""

import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


class TestbedConditioning:
    """Seeded noise as conditioning, for models whose real text encoder is too large to test with."""

    __test__ = False  # pytest collects classes by this name prefix
    CATEGORY = "testbed"
    FUNCTION = "draw"
    STAGEHAND_WEIGHTLESS = True
    RETURN_TYPES = ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "seed": ("INT", {"default": 0, "min": 0, "max": 2**32 - 1}),
                "tokens": ("INT", {"default": 16, "min": 1, "max": 4096}),
                "width": ("INT", {"default": 4096, "min": 1, "max": 65536}),
            },
            # What else a text encoder gives, such as {"pooled_output": 768}: ones, of that width.
            "optional": {"extras": ("STRING", {"default": "{}"})},
        }

    def draw(self, seed: int, tokens: int, width: int, extras: str = "{}") -> tuple[list[Any]]:
        noise = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed))
        more = {
            name: torch.ones(1, size, dtype=torch.float32 if name == "pooled_output" else torch.int64)
            for name, size in json.loads(extras).items()
        }
        return ([[noise, more]],)


class TestbedLatent:
    """Seeded noise of any shape, such as "1 16 3 8 8"."""

    __test__ = False
    CATEGORY = "testbed"
    FUNCTION = "draw"
    STAGEHAND_WEIGHTLESS = True
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"shape": ("STRING", {})}}

    def draw(self, shape: str) -> tuple[dict[str, Any]]:
        noise = torch.randn(*map(int, shape.split()), generator=torch.Generator().manual_seed(0))
        return ({"samples": noise},)


class TestbedAgain:
    """Passes a latent on. A new number makes ComfyUI run all that follows again."""

    __test__ = False
    CATEGORY = "testbed"
    FUNCTION = "forward"
    STAGEHAND_WEIGHTLESS = True
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT", {}), "number": ("INT", {"max": 1 << 30})}}

    def forward(self, latent: Any, number: int) -> tuple[Any]:
        return (latent,)


class TestbedSave:
    """Saves a picture's exact values in the output folder."""

    __test__ = False
    CATEGORY = "testbed"
    FUNCTION = "save"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"images": ("IMAGE", {})}}

    def save(self, images: torch.Tensor) -> dict[str, Any]:
        import folder_paths

        folder = Path(folder_paths.get_output_directory())
        folder.mkdir(exist_ok=True)
        torch.save(images, folder / "picture.pt")
        return {}


class TestbedWait:
    """Holds the queue until it is cancelled, so that what is queued behind it is validated but not run."""

    __test__ = False
    CATEGORY = "testbed"
    FUNCTION = "wait"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    def wait(self) -> None:
        import comfy.model_management

        while True:
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.05)


def psnr(found: torch.Tensor, expected: torch.Tensor) -> float:
    """In dB, for values from 0 to 1."""
    return float(-10 * (found.double() - expected.double()).square().mean().log10())


class AnyType(str):
    """Older ComfyUI accepts a link only if its type is not unequal to the socket's."""

    def __ne__(self, other: object) -> bool:
        return False


class TestbedDigest:
    """Reports the exact bytes of an IMAGE, LATENT, CONDITIONING or AUDIO: a PNG hides the last bits."""

    __test__ = False
    CATEGORY = "testbed"
    FUNCTION = "report"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": (AnyType("*"), {})}}

    def report(self, value: Any) -> dict[str, Any]:
        return {"ui": {"digest": [digest(value)]}}


class TestbedCardPeak:
    """Reports the peak of torch's tensors on the CUDA card once `after` is made, or 0 without such a card."""

    __test__ = False
    CATEGORY = "testbed"
    FUNCTION = "report"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"after": (AnyType("*"), {})}}

    def report(self, after: Any) -> dict[str, Any]:
        import comfy.model_management

        device = comfy.model_management.get_torch_device()
        return {
            "ui": {"peak_bytes": [torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0]}
        }


def digest(value: Any) -> dict[str, Any]:
    """The sha256 and finiteness of all tensors in `value`, and the first one's shape, dtype and sample."""
    tensors = [tensor.detach().cpu().contiguous() for tensor in _tensors(value)]
    if not tensors:
        raise ValueError(f"TestbedDigest found no tensor in a {type(value).__name__}.")
    sha256 = hashlib.sha256()
    for tensor in tensors:
        sha256.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    first = tensors[0].reshape(-1)
    return {
        "sha256": sha256.hexdigest(),
        "some_values": first[:: max(1, len(first) // 64)].float().nan_to_num().tolist(),
        "shape": list(tensors[0].shape),
        "dtype": str(tensors[0].dtype).removeprefix("torch."),
        "finite": all(bool(tensor.isfinite().all()) for tensor in tensors),
    }


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        for key in sorted(value, key=lambda key: (key != "samples", key)):
            yield from _tensors(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


NODE_CLASS_MAPPINGS = {
    each.__name__: each
    for each in (
        TestbedConditioning,
        TestbedLatent,
        TestbedAgain,
        TestbedSave,
        TestbedWait,
        TestbedDigest,
        TestbedCardPeak,
    )
}

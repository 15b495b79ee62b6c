"""A pack that times a sampler's steps and reads the card's memory, the same way for stock and Stagehand.

POST /testbed/card answers with what happened since it was last asked. POST /testbed/fill takes all of a real
card but `free_bytes`. With TESTBED_NO_CUDNN set, the server starts with cuDNN off, as ComfyUI does on newer
AMD cards.
"""

import ctypes
import os
import sys
import time
from typing import Any

import comfy.k_diffusion.sampling
import comfy.model_management as management
import comfy.samplers
import server
import torch
from aiohttp import web

if os.environ.get("TESTBED_NO_CUDNN"):
    torch.backends.cudnn.enabled = False

# On an H100, torch's first attention call overrides ComfyUI's choice of kernel. So a server's first picture
# would have other bits than the same picture has later, with stock nodes too.
torch.nn.functional.scaled_dot_product_attention(
    *torch.ones(3, 1, 1, 8, 8, device=management.get_torch_device())
)

STEP_SECONDS: list[float] = []


def timed_euler(model: Any, x: torch.Tensor, sigmas: torch.Tensor, callback: Any, **options: Any) -> Any:
    def now() -> float:
        # Only for compute: a copy ahead for the next step goes on, as it would with nobody watching.
        torch.cuda.current_stream(x.device).synchronize()
        return time.perf_counter()

    ends = [now()]

    def after_step(state: dict[str, Any]) -> None:
        ends.append(now())
        STEP_SECONDS.append(ends[-1] - ends[-2])
        callback(state)

    return comfy.k_diffusion.sampling.sample_euler(model, x, sigmas, callback=after_step, **options)


class TestbedTimedEuler:
    """A sampler, and no patch on the model, which could change how it is planned or loaded."""

    CATEGORY = "testbed"
    FUNCTION = "make"
    STAGEHAND_WEIGHTLESS = True
    RETURN_TYPES = ("SAMPLER",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    def make(self) -> tuple[Any]:
        return (comfy.samplers.KSAMPLER(timed_euler),)


NODE_CLASS_MAPPINGS = {"TestbedTimedEuler": TestbedTimedEuler}


@server.PromptServer.instance.routes.post("/testbed/card")
async def read_card(request: web.Request) -> web.Response:
    device = management.get_torch_device()
    stats = torch.cuda.memory_stats(device)
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    answer = {
        "step_seconds": list(STEP_SECONDS),
        "free_bytes": free_bytes,
        "peak_bytes": stats["allocated_bytes.all.peak"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
        "stranded_bytes": stats["reserved_bytes.all.current"] - stats["allocated_bytes.all.current"],
        "outside_torch_bytes": total_bytes - free_bytes - stats["reserved_bytes.all.current"],
        "dynamic_vram": getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False),
        "allocator": torch.cuda.get_allocator_backend(),
        "cudnn": torch.backends.cudnn.enabled,
    }
    STEP_SECONDS.clear()
    torch.cuda.reset_peak_memory_stats(device)
    return web.json_response(answer)


@server.PromptServer.instance.routes.post("/testbed/fill")
async def fill_card(request: web.Request) -> web.Response:
    """Through the driver and in this process, so that it looks like a smaller card and no other program."""
    size_bytes = (
        torch.cuda.mem_get_info(management.get_torch_device())[0] - (await request.json())["free_bytes"]
    )
    driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    if size_bytes <= 0 or driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size_bytes)):
        raise web.HTTPConflict(text=f"The card has no {size_bytes:,} bytes to take.")
    return web.json_response({})

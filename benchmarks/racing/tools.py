"""How each tool loads the model and takes a step. All of this runs in the entrant's own process."""

import importlib
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from testbed import comfyui
from testbed.workflows import vram

WAN = (1536, 8960)  # dim and ffn_dim of Wan 2.1 1.3B
TEXT_TOKENS = 512  # Wan pads its prompts to that

Step = Callable[[], torch.Tensor]
Serve = Callable[..., None]  # takes a tool's step and perhaps a lodger's, and never returns
Load = Callable[[Serve], None]


@dataclass(frozen=True)
class Setup:
    path: Path
    blocks: int
    tokens: int
    device: str
    dtype: torch.dtype
    holding: str = ""  # where the weights wait, if not on the device
    budget_gb: float = 0  # on the device, for weights and working memory
    lora: Path | None = None

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The latent, of which a token is 2x2, and the text."""
        seeded = torch.Generator().manual_seed(0)
        latent = torch.randn(1, 16, 1, 32, self.tokens // 8, generator=seeded)
        return latent, torch.randn(1, TEXT_TOKENS, 4096, generator=seeded)


def stock(setup: Setup) -> Load:
    """Its lodger is the peers' resident model, on the same tensors: a third copy would not fit in RAM."""
    flags = []
    if setup.budget_gb:
        # Not the card's total: the contexts and the other entrants' models would come out of stock's budget.
        free_gb = torch.cuda.mem_get_info()[0] / (1 << 30)
        flags = ["--reserve-vram", str(free_gb - setup.budget_gb)]
    nodes = _start_comfyui(setup, flags)
    sampler = importlib.import_module("comfy_extras.nodes_custom_sampler").SamplerCustomAdvanced

    def load(serve: Serve) -> None:
        (model,) = nodes.UNETLoader().load_unet(setup.path.name, "default")
        run = sampler.execute if hasattr(sampler, "define_schema") else sampler().sample
        lodger = cache(lambda: _peers_resident(model.model.diffusion_model.state_dict(), setup))
        _sample(run, model, setup, lambda step: serve(step, lambda: lodger()()))

    return load


def stagehand(setup: Setup) -> Load:
    nodes = _start_comfyui(setup, [])
    stock_samplers = importlib.import_module("comfy_extras.nodes_custom_sampler")
    nodes.NODE_CLASS_MAPPINGS["SamplerCustomAdvanced"] = stock_samplers.SamplerCustomAdvanced
    configs, loader, samplers = (
        comfyui.import_from_pack(f"nodes.{n}") for n in ("config_nodes", "loader_node", "sampler_nodes")
    )
    holding = setup.holding or "cuda"
    settings = vram(f"{holding} {holding} {'cuda' if setup.budget_gb else holding} cuda")
    on_card = setup.device != "cpu"
    limit = (setup.budget_gb, 0) if on_card else (0, setup.budget_gb)
    comfyui.import_from_pack("placement.devices.host").PROCESS.growth_bytes()  # takes the idle size

    def load(serve: Serve) -> None:
        config = configs.ModelConfigNode.execute(
            setup.path.name, configs.VRAMConfigNode.execute(**settings)[0]
        )
        model = loader.LoaderNode.execute(config[0], "auto", configs.VRAMLimitNode.execute(*limit)[0])[0]
        if setup.lora:
            (model,) = nodes.LoraLoaderModelOnly().load_lora_model_only(model, setup.lora.name, 0.8)
            assert model.patches
        _sample(samplers.SamplerCustomNode.execute, model, setup, serve)

    return load


def streamed_bytes() -> int:
    """0 for any other tool."""
    state = sys.modules.get(f"{comfyui.PACK}.placement.comfyui.session.state")
    return sum(model.plan.streamed_bytes for model in state.SESSION.ledger.models) if state else 0


def _start_comfyui(setup: Setup, flags: list[str]) -> Any:
    dtype = "--bf16-unet" if setup.dtype == torch.bfloat16 else "--fp32-unet"
    comfyui.import_comfyui(comfyui.locate(), [*["--cpu"] * (setup.device == "cpu"), dtype, *flags])
    folders = importlib.import_module("folder_paths")
    folders.add_model_folder_path("diffusion_models", str(setup.path.parent))
    if setup.lora:
        folders.add_model_folder_path("loras", str(setup.lora.parent))
    logging.disable(logging.WARNING)
    return importlib.import_module("nodes")


def _sample(node: Callable[..., Any], model: Any, setup: Setup, serve: Serve) -> None:
    """One real sampling run, whose steps are taken when they are asked for."""
    import comfy.samplers
    from comfy_execution.utils import CurrentNodeContext
    from comfy_extras.nodes_custom_sampler import Guider_Basic, Noise_EmptyNoise

    def stepper(denoiser: Any, x: torch.Tensor, sigmas: torch.Tensor, extra_args: Any, **rest: Any) -> Any:
        serve(lambda: denoiser(x, sigmas[:1], **extra_args))
        return x

    latent, text = setup.inputs()
    guider = Guider_Basic(model)
    guider.set_conds([[text, {}]])
    sampling = {"sampler": comfy.samplers.KSAMPLER(stepper), "sigmas": torch.tensor([0.5, 0.0])}
    with CurrentNodeContext("benchmark", "1"):  # as in a server, where Stagehand also measures the stage
        node(noise=Noise_EmptyNoise(), guider=guider, latent_image={"samples": latent}, **sampling)


def diffsynth(setup: Setup) -> Load:
    from diffsynth.configs import VRAM_MANAGEMENT_MODULE_MAPS
    from diffsynth.core import load_model

    model_class, config = _peer_model(setup)
    classes = VRAM_MANAGEMENT_MODULE_MAPS[f"{model_class.__module__}.WanModel"]
    stages = ("offload", "onload", "preparing")
    held = {f"{stage}_{key}": "disk" for stage in stages for key in ("device", "dtype")}
    options: dict[str, Any] = {
        "module_map": {_named(source): _named(target) for source, target in classes.items()},
        "vram_config": held | {"computation_device": setup.device, "computation_dtype": setup.dtype},
    }

    def load(serve: Serve) -> None:
        model = load_model(model_class, str(setup.path), config, setup.dtype, setup.device, **options)
        maps = {vars(each)["disk_map"] for each in model.modules() if vars(each).get("disk_map")}
        step = _peer_step(model, setup)

        def step_and_unmap() -> torch.Tensor:
            result = step()
            for each in maps:  # mapped pages cannot be dropped, which would warm every cold step
                each.flush_files()
            return result

        serve(step_and_unmap)

    return load


def accelerate(setup: Setup) -> Load:
    from accelerate import dispatch_model, init_empty_weights

    model_class, config = _peer_model(setup)

    def load(serve: Serve) -> None:
        with init_empty_weights():
            model = model_class(**config).to(setup.dtype).eval()
        # As Transformers offloads a safetensors file: it is read where it lies.
        index = {
            name: {"safetensors_file": str(setup.path), "weight_name": name} for name in model.state_dict()
        }
        places = {name: "disk" for name, _ in model.named_children()}
        dispatch_model(model, places, main_device=setup.device, offload_index=index, force_hooks=True)
        serve(_peer_step(model, setup))

    return load


def _peers_resident(weights: dict[str, torch.Tensor], setup: Setup) -> Step:
    from accelerate import init_empty_weights

    model_class, config = _peer_model(setup)
    with init_empty_weights():
        model = model_class(**config).eval()
    model.load_state_dict({name: each.to(setup.dtype) for name, each in weights.items()}, assign=True)
    return _peer_step(model, setup)


def _peer_model(setup: Setup) -> tuple[Any, dict[str, Any]]:
    """DiffSynth's Wan, which has the names of ComfyUI's. accelerate has no model of its own."""
    from diffsynth.models.wan_video_dit import WanModel

    sizes = {"dim": WAN[0], "ffn_dim": WAN[1], "num_heads": WAN[0] // 128, "num_layers": setup.blocks}
    fixed = {"in_dim": 16, "out_dim": 16, "text_dim": 4096, "freq_dim": 256, "patch_size": (1, 2, 2)}
    return WanModel, {**sizes, **fixed, "eps": 1e-6, "has_image_input": False}


def _peer_step(model: Any, setup: Setup) -> Step:
    from diffsynth.pipelines.wan_video import model_fn_wan_video

    latent, text, timestep = (
        each.to(setup.device, setup.dtype) for each in (*setup.inputs(), torch.tensor([500.0]))
    )
    return lambda: model_fn_wan_video(model, latents=latent, timestep=timestep, context=text)


def _named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)

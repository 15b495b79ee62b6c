"""Model files of the published width and a share of the depth, and one sampling run on them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from testbed import architectures, benchmarking, models, workflows
from testbed.architectures import Shapes
from testbed.graphs import Graph, Link, Node
from testbed.random_weights import write_safetensors

Size = tuple[int, int, int]  # width, height and frames
LORA_RANK = 32


@dataclass(frozen=True)
class Model:
    title: str
    file: str
    shapes: Shapes
    dtype: torch.dtype
    text_tokens: int
    text_width: int
    pooled_width: int = 0

    @property
    def size_bytes(self) -> int:
        return architectures.count_parameters(self.shapes) * self.dtype.itemsize

    def write(self, scratch: Path) -> Path:
        benchmarking.require_disk(scratch, self.size_bytes)
        path = scratch / "models" / "diffusion_models" / self.file
        write_safetensors(path, models.in_dtype(self.shapes, self.dtype))
        return path

    def write_lora(self, scratch: Path, within: str) -> None:
        """For every linear layer with `within` in its name, under the model's own file name."""
        layers = {
            f"diffusion_model.{name.removesuffix('.weight')}": shape
            for name, shape in self.shapes.items()
            if within in name and name.endswith(".weight") and len(shape) == 2
        }
        models.write_lora(scratch / "models" / "loras" / self.file, layers, LORA_RANK, seed=1)


def flux(depth: float, text_tokens: int) -> Model:
    double, single = max(1, round(19 * depth)), max(1, round(38 * depth))
    shapes = architectures.flux(double, single, context=4096)
    title = f"Flux ({double + single} of 57 blocks)"
    return Model(title, "flux.safetensors", shapes, torch.bfloat16, text_tokens, 4096, 768)


def wan(depth: float, text_tokens: int) -> Model:
    """In float16, which ComfyUI computes it in, so that streaming is all that differs from resident."""
    dim, ffn_dim, layers = workflows.WAN_14B
    blocks = max(1, round(layers * depth))
    shapes = architectures.wan(dim, ffn_dim, blocks)
    title = f"Wan 14B ({blocks} of {layers} blocks)"
    return Model(title, "wan.safetensors", shapes, torch.float16, text_tokens, 4096)


def narrow_wan(text_tokens: int) -> Model:
    shapes = architectures.wan(*models.MEDIUM_WAN)
    return Model("a narrow Wan", "wan.safetensors", shapes, torch.float16, text_tokens, 4096)


def thin_wan(text_tokens: int) -> Model:
    """So that its tokens take more than its weights, at a length that a virtual card can compute."""
    shapes = architectures.wan(512, 1408, 2)
    return Model("a thin Wan", "wan.safetensors", shapes, torch.float16, text_tokens, 4096)


def sd15(full_size: bool) -> Model:
    title = "SD 1.5" if full_size else "a small SD 1.5"
    return Model(title, "sd15.safetensors", architectures.sd15_unet(full_size), torch.float16, 77, 768)


def size_text(size: Size) -> str:
    return "x".join(str(each) for each in size if each > 1)


def add_loader(graph: Graph, folder: str, file: str, holding: str | None = None, **inputs: Node) -> Node:
    """With no `holding` it has no VRAM Config, and with no `inputs` no limit: the default settings."""
    return workflows.add_loader(graph, ((folder, Path(file)),), "auto", holding, 0, **inputs)


def sampling(model: Model, size: Size, steps: int, staged: bool, lora: bool) -> tuple[Graph, Node]:
    """With default settings, on Stagehand's nodes or stock's."""
    graph = Graph()
    if staged:
        source = add_loader(graph, "diffusion_models", model.file)
    else:
        source = graph.add("UNETLoader", unet_name=model.file, weight_dtype="default")
    if lora:
        source = graph.add("LoraLoaderModelOnly", model=source, lora_name=model.file, strength_model=0.8)
    kind = f"{'Stagehand' * staged}SamplerCustomAdvanced"
    return graph, add_sampling(graph, kind, source[0], model, size, steps)


def add_sampling(
    graph: Graph, kind: str, source: Link, model: Model, size: Size, steps: int, is_timed: bool = True
) -> Node:
    """One pass of the model a step. `kind` is SamplerCustomAdvanced or its staged twin."""
    extras = json.dumps({"pooled_output": model.pooled_width} if model.pooled_width else {})
    text = graph.add(
        "TestbedConditioning", seed=1, tokens=model.text_tokens, width=model.text_width, extras=extras
    )
    return graph.add(
        kind,
        noise=graph.add("RandomNoise", noise_seed=1),
        guider=graph.add("BasicGuider", model=source, conditioning=text),
        sampler=graph.add("TestbedTimedEuler")
        if is_timed
        else graph.add("KSamplerSelect", sampler_name="euler"),
        sigmas=graph.add("BasicScheduler", model=source, scheduler="simple", steps=steps, denoise=1.0),
        latent_image=workflows.add_empty_latent(graph, *size),
    )

"""One text-to-image job as two graphs that should give the same picture: stock nodes and staged ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .graphs import Graph, Link, Node, Prompt

# ComfyUI has a loader for each number of files. The last two take no type.
CLIP_LOADERS = ("CLIPLoader", "DualCLIPLoader", "TripleCLIPLoader", "QuadrupleCLIPLoader")
STAGES = ("offload", "onload", "preparing", "computation")
Files = tuple[tuple[str, Path], ...]
WAN_14B = (5120, 13824, 40)  # dim, ffn_dim, layers


@dataclass(frozen=True)
class Job:
    """`files` pairs each file with its ComfyUI folder: one checkpoint, or a file or more for each role."""

    files: Files
    clip_type: str = "auto"
    prompt: str = "a lighthouse on a cliff at dusk"
    negative: str = "blurry"
    size: int = 256
    steps: int = 4
    cfg: float = 1.0

    def names(self, folder: str) -> list[str]:
        return [path.name for kind, path in self.files if kind == folder]


@dataclass(frozen=True)
class Workflow:
    prompt: Prompt
    stages: dict[str, list[Node]]
    digest: Node
    picture: Node | None = None


def stock(job: Job) -> Workflow:
    graph = Graph()
    model, clip, vae = _stock_loaders(graph, job)
    positive, negative = (graph.add("CLIPTextEncode", clip=clip, text=t) for t in (job.prompt, job.negative))
    latent = add_empty_latent(graph, job.size, job.size)
    sampler = add_sampler(graph, "KSampler", model, positive[0], negative[0], latent, job.steps, job.cfg)
    decode = graph.add("VAEDecode", samples=sampler, vae=vae)
    return _finished(
        graph, "stock", {"encode": [positive, negative], "sample": [sampler], "decode": [decode]}
    )


def staged(job: Job, holding: str | None = "disk", ram_gb: float = 0) -> Workflow:
    graph = Graph()
    loader = add_loader(graph, job.files, job.clip_type, holding, ram_gb)
    return _finished(graph, "staged", add_stages(graph, loader, job, (job.size, job.size)))


def add_stages(graph: Graph, loader: Node, job: Job, size: Sequence[int]) -> dict[str, list[Node]]:
    """`size` is the width, the height and, for a video, the frames."""
    text = graph.add("StagehandTextEncode", clip=loader[1], positive=job.prompt, negative=job.negative)
    latent = add_empty_latent(graph, *size)
    sampler = add_sampler(graph, "StagehandSampler", loader[0], text[0], text[1], latent, job.steps, job.cfg)
    decode = graph.add("StagehandVAEDecode", samples=sampler, vae=loader[2])
    return {"encode": [text], "sample": [sampler], "decode": [decode]}


def vram(devices: str = "auto auto auto auto", dtypes: str = "auto auto auto auto") -> dict[str, str]:
    """A VRAM Config's eight settings, each group in stage order."""
    return {
        **{f"{stage}_device": name for stage, name in zip(STAGES, devices.split(), strict=True)},
        **{f"{stage}_dtype": name for stage, name in zip(STAGES, dtypes.split(), strict=True)},
    }


def add_loader(
    graph: Graph,
    files: Files,
    clip_type: str = "auto",
    holding: str | None = "disk",
    ram_gb: float = 0,
    **inputs: Node,
) -> Node:
    """All three holding stages are on `holding`, in the file's dtypes. With None there is no VRAM Config."""
    settings = {}
    if holding:
        stages = vram(f"{holding} {holding} {holding} cuda", "disk disk disk auto")
        settings["vram_config"] = graph.add("StagehandVRAMConfig", **stages)
    configs = {
        f"model_config_{number}": graph.add("StagehandModelConfig", file=path.name, folder=kind, **settings)
        for number, (kind, path) in enumerate(files, 1)
    }
    merged = graph.add("StagehandMergeModelConfigs", **configs)
    limit = {"vram_limit": graph.add("StagehandVRAMLimit", vram_gb=0, ram_gb=ram_gb)} if ram_gb else {}
    return graph.add("StagehandLoader", model_configs=merged, clip_type=clip_type, **limit, **inputs)


def add_empty_latent(graph: Graph, width: int, height: int, frames: int = 1) -> Link:
    # The samplers give an empty latent the channels that the model needs.
    if frames == 1:
        return graph.add("EmptyLatentImage", width=width, height=height, batch_size=1)[0]
    return graph.add("EmptyHunyuanLatentVideo", width=width, height=height, length=frames, batch_size=1)[0]


def add_sampler(
    graph: Graph,
    kind: str,
    model: Link,
    positive: Link,
    negative: Link,
    latent: Link,
    steps: int,
    cfg: float,
) -> Node:
    links = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
    return graph.add(
        kind, **links, seed=1, steps=steps, cfg=cfg, sampler_name="euler", scheduler="simple", denoise=1.0
    )


def _stock_loaders(graph: Graph, job: Job) -> tuple[Link, Link, Link]:
    if checkpoints := job.names("checkpoints"):
        loader = graph.add("CheckpointLoaderSimple", ckpt_name=checkpoints[0])
        return loader[0], loader[1], loader[2]
    encoders = job.names("text_encoders")
    inputs = {f"clip_name{n if len(encoders) > 1 else ''}": name for n, name in enumerate(encoders, 1)}
    if len(encoders) <= 2:
        inputs["type"] = job.clip_type
    model = graph.add("UNETLoader", unet_name=job.names("diffusion_models")[0], weight_dtype="default")
    clip = graph.add(CLIP_LOADERS[len(encoders) - 1], **inputs)
    vae = graph.add("VAELoader", vae_name=job.names("vae")[0])
    return model[0], clip[0], vae[0]


def _finished(graph: Graph, name: str, stages: dict[str, list[Node]]) -> Workflow:
    (decode,) = stages["decode"]
    digest = graph.add("TestbedDigest", value=decode)
    return Workflow(graph.prompt, stages, digest, graph.add("SaveImage", images=decode, filename_prefix=name))

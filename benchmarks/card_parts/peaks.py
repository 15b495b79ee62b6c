"""Planned against measured peaks of VAEs and samplers: by default, with torch's allocator, without cuDNN."""

from collections.abc import Iterator
from pathlib import Path

from testbed import comfyui, models
from testbed.graphs import Graph, Node
from testbed.memory import MIB
from testbed.results import Result
from testbed.server import ComfyServer, ServerError

from . import graphs
from .graphs import Model, Size
from .serving import run_graph, serving, unload_models

UNDER, OVER = -0.05, 0.25
FIXED_MIB = 64  # of the allowance, which the report does not see because it counts tensors
Case = tuple[str, Graph, Node]


def run(result: Result, scratch: Path) -> None:
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    small = result.virtual_cards
    models.write_flux_vae(scratch / "models" / "vae" / models.FLUX_VAE)
    models.write_wan_vae(scratch / "models" / "vae" / models.WAN_VAE, 8 if small else 96)
    # A peak comes within one block, so a few are enough.
    flux = graphs.flux(0, 8) if small else graphs.flux(0.05, 512)
    wan = graphs.narrow_wan(8) if small else graphs.wan(0.05, 512)
    sd15 = graphs.sd15(full_size=not small)
    for model in (sd15, flux, wan):
        model.write(scratch)

    def sized(width: int, height: int, frames: int = 1) -> Size:
        return (width // 256 * 16, height // 256 * 16, min(frames, 5)) if small else (width, height, frames)

    def convolving() -> Iterator[Case]:
        yield decode("Flux VAE", models.FLUX_VAE, sized(1024, 1024))
        yield encode("Flux VAE", models.FLUX_VAE, sized(1024, 1024))
        yield decode("Flux VAE", models.FLUX_VAE, sized(512, 512))
        yield decode("Wan 2.1 VAE", models.WAN_VAE, sized(832, 480, 9))
        yield sample(sd15, sized(1024, 1024))

    def transformers() -> Iterator[Case]:
        for holding in (None, "disk"):
            yield sample(flux, sized(1024, 1024), holding)
            yield sample(wan, sized(832, 480, 81), holding)

    # cuDNN is set as a server starts, as ComfyUI does it.
    with serving(scratch, "cudnn-on", small) as server:
        for case in (*convolving(), *transformers()):
            measure(result, server, *case)
    if not small:  # virtual cards have only one allocator
        with serving(scratch, "torch-allocator", small, ["--disable-cuda-malloc"]) as server:
            for case in convolving():
                measure(result, server, *case)
    with serving(scratch, "cudnn-off", small, env={"TESTBED_NO_CUDNN": "1"}) as server:
        for case in convolving():
            measure(result, server, *case)


def decode(title: str, file: str, size: Size) -> Case:
    graph, (width, height, frames) = Graph(), size
    length = f"{(frames + 3) // 4} " if frames > 1 else ""
    latent = graph.add("TestbedLatent", shape=f"1 16 {length}{height // 8} {width // 8}")
    output = graph.add("StagehandVAEDecode", samples=latent, vae=graphs.add_loader(graph, "vae", file)[2])
    return f"{title} decodes {graphs.size_text(size)}", graph, output


def encode(title: str, file: str, size: Size) -> Case:
    graph = Graph()
    picture = graph.add("EmptyImage", width=size[0], height=size[1], batch_size=1, color=0x808080)
    output = graph.add("StagehandVAEEncode", pixels=picture, vae=graphs.add_loader(graph, "vae", file)[2])
    return f"{title} encodes {graphs.size_text(size)}", graph, output


def sample(model: Model, size: Size, holding: str | None = None) -> Case:
    graph = Graph()
    loader = graphs.add_loader(graph, "diffusion_models", model.file, holding)
    output = graphs.add_sampling(graph, "StagehandSamplerCustomAdvanced", loader[0], model, size, steps=2)
    return f"{model.title} samples {graphs.size_text(size)}{' from disk' * bool(holding)}", graph, output


def measure(result: Result, server: ComfyServer, title: str, graph: Graph, output: Node) -> None:
    try:
        unload_models(server)
        found = run_graph(server, graph, output)
    except ServerError as error:
        result.add(f"{title}: {error}", case=title, error=str(error))
        result.judge(f"{title} on {server.base_dir.name}", False)
        return
    uuid = next(card["uuid"] for card in server.get("/stagehand/devices")["gpus"] if card["main"])
    planned, measured = found.planned["peak_mb"][uuid], found.reported["measured_mb"][uuid]
    case = f"{title}, cuDNN {'on' if found.card['cudnn'] else 'off'}, {found.card['allocator']}"
    figures = f"{case}: {planned:,.0f} MiB planned, {measured:,.0f} measured ({planned / measured - 1:+.0%})"
    result.add(
        f"{figures}, {found.card['peak_reserved_bytes'] / MIB:,.0f} reserved",
        case=case,
        planned_bytes=int(planned * MIB),
        measured_bytes=int(measured * MIB),
        card=found.card,
        planned=found.planned,
        reported=found.reported,
    )
    # The plan covers what the allocator keeps beside the tensors, which the report does not count.
    most = max(measured, found.card["peak_reserved_bytes"] / MIB) * (1 + OVER) + FIXED_MIB
    bounds = f"from {UNDER:+.0%} of that to {OVER:+.0%} of the reserved and {FIXED_MIB} MiB"
    if result.virtual_cards:
        most, bounds = planned, f"from {UNDER:+.0%} up, since virtual cards have no workspace"
    result.judge(f"{figures}, {bounds}", measured * (1 + UNDER) <= planned <= most)
    if not found.digest["finite"]:
        result.judge(f"{case}: the result is finite", False)

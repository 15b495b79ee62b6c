"""One server on a card that is really full, with no flag or limit: each tool keeps its own default reserve.

Under a cap the allocator can take more than the plan says, and nothing fails. Here it cannot.
"""

from pathlib import Path
from statistics import median

from testbed import comfyui, models
from testbed.benchmarking import GIB
from testbed.graphs import Graph, Node
from testbed.memory import MIB
from testbed.results import Result
from testbed.server import ComfyServer, ServerError

from . import graphs
from .graphs import Model, Size
from .serving import run_graph, serving, unload_models, warm_up

FREE_BYTES = 7 * GIB  # about what an 8 GB card has left beside a desktop and the server's context


def run(result: Result, scratch: Path) -> None:
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    small = result.virtual_cards
    model = graphs.narrow_wan(8) if small else graphs.wan(0.3, 512)
    model.write(scratch)
    model.write_lora(scratch, "blocks.")
    models.write_wan_vae(scratch / "models" / "vae" / models.WAN_VAE, 8 if small else 96)
    picture, video = ((32, 32, 1), (32, 32, 9)) if small else ((832, 480, 1), (832, 480, 81))
    with serving(scratch, "full", small) as server:
        if not small:
            server.post("/testbed/fill", {"free_bytes": FREE_BYTES})
        warm_up(server, model, picture, steps=1)
        # Each takes over from the last: merges on a full card, layers that leave for a larger pass, and more
        # that leave for the VAE.
        for staged in (True, False):
            for size, lora in ((picture, False), (picture, True), (video, True)):
                measure(result, server, model, size, staged, lora)
            if staged:
                decode(result, server, model, (*video[:2], 5))
                unload_models(server)


def sampling(model: Model, size: Size, staged: bool, lora: bool) -> tuple[Graph, Node]:
    return graphs.sampling(model, size, 10 if size[2] == 1 else 2, staged, lora)


def measure(result: Result, server: ComfyServer, model: Model, size: Size, staged: bool, lora: bool) -> None:
    case = f"{model.title} {graphs.size_text(size)}, {'Stagehand' if staged else 'stock'}{', LoRA' * lora}"
    run_case(result, server, case, *sampling(model, size, staged, lora))


def decode(result: Result, server: ComfyServer, model: Model, size: Size) -> None:
    graph, latent = sampling(model, size, staged=True, lora=True)
    vae = graphs.add_loader(graph, "vae", models.WAN_VAE)[2]
    output = graph.add("StagehandVAEDecode", samples=latent, vae=vae)
    run_case(
        result, server, f"{model.title} {graphs.size_text(size)}, Stagehand, LoRA, decoded", graph, output
    )


def run_case(result: Result, server: ComfyServer, case: str, graph: Graph, output: Node) -> None:
    try:
        found = run_graph(server, graph, output)
    except ServerError as error:
        result.add(f"{case}: {error}", case=case, error=str(error))
        result.judge(f"{case}: runs", False)
        return
    step_s = median(found.card["step_seconds"][1:])
    figures = f"{step_s:.3f} s a step, {found.card['stranded_bytes'] / MIB:,.0f} MiB left in torch's pool"
    result.add(f"{case}: {figures}", case=case, step_s=step_s, **vars(found))
    if found.reported:
        holds = found.reported["way"] == found.planned["way"] and not found.reported["out_of_memory"]
        result.judge(f"{case}: finite, as planned, and never out of memory", holds and found.digest["finite"])

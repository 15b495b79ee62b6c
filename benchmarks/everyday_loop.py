"""What users do all day with a model that fits, timed beside stock: a new seed, prompt, LoRA strength and
checkpoint, and the first checkpoint again.

A stock server and a staged one with automatic placement take each step in turn. A time runs from the request
to the end of the run, so it includes planning. Each round's other checkpoint is new to both servers.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.arguments import whole_number
from testbed.graphs import Graph, Node

if TYPE_CHECKING:
    from testbed.server import ComfyServer

MOST_RATIO, GRACE_SECONDS = 1.05, 0.05
FIRST = "first picture"
SIDES = ("stock", "staged")


@dataclass(frozen=True)
class Request:
    checkpoint: str
    lora: str
    size: int
    steps: int
    seed: int = 0
    prompt: str = "a lighthouse on a cliff"
    strength: float = 1.0


def graph_of(request: Request, staged: bool) -> tuple[Graph, Node]:
    graph = Graph()
    if staged:
        loader = workflows.add_loader(graph, (("checkpoints", Path(request.checkpoint)),), holding=None)
    else:
        loader = graph.add("CheckpointLoaderSimple", ckpt_name=request.checkpoint)
    strengths = dict.fromkeys(("strength_model", "strength_clip"), request.strength)
    lora = graph.add("LoraLoader", model=loader[0], clip=loader[1], lora_name=request.lora, **strengths)
    if staged:
        text = graph.add("StagehandTextEncode", clip=lora[1], positive=request.prompt, negative="blurry")
        positive, negative = text[0], text[1]
    else:
        positive, negative = (
            graph.add("CLIPTextEncode", clip=lora[1], text=text)[0] for text in (request.prompt, "blurry")
        )
    latent = workflows.add_empty_latent(graph, request.size, request.size)
    kinds = ("StagehandSampler", "StagehandVAEDecode") if staged else ("KSampler", "VAEDecode")
    sampler = workflows.add_sampler(graph, kinds[0], lora[0], positive, negative, latent, request.steps, 7.0)
    graph.prompt[sampler.id]["inputs"]["seed"] = request.seed
    return graph, graph.add("TestbedDigest", value=graph.add(kinds[1], samples=sampler, vae=loader[2]))


def loop(first: Request, others: list[str]) -> Iterator[tuple[str, Request]]:
    request = first
    yield FIRST, request
    for number, other in enumerate(others, 1):
        changes = {
            "new seed": {"seed": number},
            "new prompt": {"prompt": f"{first.prompt}, take {number}"},
            "new LoRA strength": {"strength": 1 / (1 + number)},
            "another checkpoint": {"checkpoint": other},
            "and back": {"checkpoint": first.checkpoint},
        }
        for step, change in changes.items():
            request = replace(request, **change)  # type: ignore[arg-type]
            yield step, request


@contextmanager
def alone(server: "ComfyServer", other: "ComfyServer") -> Iterator[None]:
    """ComfyUI collects garbage up to ten seconds after a run, which would be timed as part of a later one."""
    import psutil

    own, paused = psutil.Process(server.pid), psutil.Process(other.pid)
    while paused.cpu_percent(0.1):
        pass
    paused.suspend()
    try:
        while own.cpu_percent(0.1):
            pass
        yield
    finally:
        paused.resume()


def timed(server: "ComfyServer", request: Request, staged: bool) -> tuple[float, str]:
    """The seconds, and the picture's hash."""
    graph, digest = graph_of(request, staged)
    start = time.monotonic()
    run = server.run(graph.prompt)
    end = next(event.time for event in run.events if event.type == "execution_success")
    if not run.digest(digest)["finite"]:
        sys.exit("error: a picture holds values that are not finite.")
    return end - start, run.digest(digest)["sha256"]


def race(device: str, folder: Path, requests: list[tuple[str, Request]]) -> dict[str, bool]:
    from testbed.server import ComfyServer, on_virtual_cards

    launcher = on_virtual_cards("--timed") if device == "virtual" else None
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    same = True
    with ExitStack() as stack:
        servers = {}
        for side in SIDES:
            base = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            server = ComfyServer(base, ["--cpu"] * (device == "cpu"), launcher, folder)
            servers[side] = stack.enter_context(server)
        for number, (step, request) in enumerate(requests):
            pictures = set()
            for side, other in (SIDES, SIDES[::-1])[:: 1 if number % 2 else -1]:
                with alone(servers[side], servers[other]):
                    took, picture = timed(servers[side], request, side == "staged")
                seconds[step][side].append(took)
                pictures.add(picture)
            same &= len(pictures) == 1

    name = {"cpu": "the CPU", "virtual": "a virtual card", "cuda": "the GPU"}[device]
    print(f"\nOn {name}, medians:\n{'':20}{'stock, s':>10}{'staged, s':>11}{'ratio':>7}  range of the ratio")
    targets = {f"on {name}, every picture is stock's": same}
    for step, by_side in seconds.items():
        stock, staged = (statistics.median(by_side[side]) for side in SIDES)
        ratios = [ours / theirs for theirs, ours in zip(*(by_side[side] for side in SIDES), strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{step:20}{stock:10.3f}{staged:11.3f}{staged / stock:7.2f}  {spread}")
        if step != FIRST:
            target = f"on {name}, {step}: at most {MOST_RATIO}x stock's time plus {GRACE_SECONDS} s"
            targets[target] = staged <= stock * MOST_RATIO + GRACE_SECONDS
    return targets


def parse_arguments() -> argparse.Namespace:
    parser = benchmarking.argument_parser(__doc__)
    parser.add_argument("--size", type=whole_number(16, 16), default=64, help="pixels, default %(default)s")
    parser.add_argument("--full-size", action="store_true", help="SD 1.5's whole UNet, not one level of it")
    parser.add_argument("--rounds", type=whole_number(), default=7, help="default %(default)s")
    parser.add_argument(
        "--device", choices=["cpu", "virtual", "cuda"], action="append", help="default: cpu and virtual"
    )
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    from testbed import models

    benchmarking.print_machine(())
    with benchmarking.models_folder(options.models) as folder:
        kind = "full" if options.full_size else "small"
        first, *others = names = [f"sd15_{kind}_{seed}.safetensors" for seed in range(1 + options.rounds)]
        benchmarking.require_disk(
            folder, len(names) * benchmarking.GIB * (4 if options.full_size else 1) // 2
        )
        models.write_sd15_lora(
            folder / "loras" / (lora := f"sd15_{kind}_lora.safetensors"), options.full_size
        )
        for seed, name in enumerate(names):
            if not (path := folder / "checkpoints" / name).exists():
                models.write_sd15(path, seed, options.full_size)
        requests = list(loop(Request(first, lora, options.size, options.steps), others))
        targets: dict[str, bool] = {}
        for device in options.device or ["cpu", "virtual"]:
            targets |= race(device, folder, requests)
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

"""The everyday loop: a stock server and a staged one take each small change to a workflow in turn."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import psutil

from . import benchmarking, models, workflows
from .graphs import Graph, Node
from .server import ComfyServer, ServerError

MOST_RATIO, GRACE_SECONDS = 1.05, 0.05
TARGET = f"at most {MOST_RATIO}x stock's time plus {GRACE_SECONDS} s"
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


Loop = list[tuple[str, Request]]  # with the name of each step


@dataclass
class Times:
    """Of one kind of step, in each round."""

    stock_s: list[float] = field(default_factory=list)
    staged_s: list[float] = field(default_factory=list)
    same_pictures: bool = True

    @property
    def is_on_target(self) -> bool:
        return median(self.staged_s) <= median(self.stock_s) * MOST_RATIO + GRACE_SECONDS

    def __str__(self) -> str:
        stock_s, staged_s = median(self.stock_s), median(self.staged_s)
        ratios = [ours / theirs for theirs, ours in zip(self.stock_s, self.staged_s, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return f"stock {stock_s:.3f} s, staged {staged_s:.3f} s, {staged_s / stock_s:.2f}x ({spread})"


def prepare(folder: Path, full_size: bool, size: int, steps: int, rounds: int) -> Loop:
    """Writes the files that are missing. Each round's other checkpoint is new to both servers."""
    kind = "full" if full_size else "small"
    first, *others = names = [f"sd15_{kind}_{seed}.safetensors" for seed in range(1 + rounds)]
    benchmarking.require_disk(folder, len(names) * benchmarking.GIB * (4 if full_size else 1) // 2)
    models.write_sd15_lora(folder / "loras" / (lora := f"sd15_{kind}_lora.safetensors"), full_size)
    for seed, name in enumerate(names):
        if not (path := folder / "checkpoints" / name).exists():
            models.write_sd15(path, seed, full_size)
    return list(_loop(Request(first, lora, size, steps), others))


def race(
    folder: Path, loop: Loop, flags: Sequence[str], launcher: Sequence[str | Path] | None
) -> dict[str, Times]:
    found: dict[str, Times] = {}
    with ExitStack() as stack:
        servers = {}
        for side in SIDES:
            base = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            servers[side] = stack.enter_context(ComfyServer(base, flags, launcher, folder))
        for number, (step, request) in enumerate(loop):
            times, pictures = found.setdefault(step, Times()), set()
            for side, other in (SIDES, SIDES[::-1])[:: 1 if number % 2 else -1]:
                with _alone(servers[side], servers[other]):
                    seconds, picture = _timed(servers[side], request, side == "staged")
                (times.staged_s if side == "staged" else times.stock_s).append(seconds)
                pictures.add(picture)
            times.same_pictures &= len(pictures) == 1
    return found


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


def _loop(first: Request, others: list[str]) -> Iterator[tuple[str, Request]]:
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
def _alone(server: ComfyServer, other: ComfyServer) -> Iterator[None]:
    """ComfyUI collects garbage up to ten seconds after a run, which would be timed as part of a later one."""
    own, paused = psutil.Process(server.pid), psutil.Process(other.pid)
    _wait_until_idle(paused)
    paused.suspend()
    try:
        _wait_until_idle(own)
        yield
    finally:
        paused.resume()


def _wait_until_idle(process: psutil.Process) -> None:
    while process.cpu_percent(0.1):
        pass


def _timed(server: ComfyServer, request: Request, staged: bool) -> tuple[float, str]:
    """The seconds from the request to the end of the run, and the picture's hash."""
    graph, digest = graph_of(request, staged)
    start = time.monotonic()
    run = server.run(graph.prompt)
    end = next(event.time for event in run.events if event.type == "execution_success")
    if not run.digest(digest)["finite"]:
        raise ServerError("A picture holds values that are not finite.")
    return end - start, run.digest(digest)["sha256"]

"""The everyday loop: a stock server and a staged one take each small change to a workflow in turn."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import psutil

from . import benchmarking, models, workflows
from .graphs import Graph, Node
from .server import ComfyServer, ServerError, fully_loading_flags, on_virtual_cards

MOST_RATIO, GRACE_SECONDS = 1.05, 0.05
TARGET = f"at most {MOST_RATIO}x stock's time plus {GRACE_SECONDS} s"
FIRST = "first picture"
STOCK, STAGED = "stock", "staged"
LOADING_FULLY = "stock without dynamic VRAM"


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

    seconds: dict[str, list[float]] = field(default_factory=dict)  # by side
    same_pictures: bool = True

    @property
    def is_on_target(self) -> bool:
        stock_s = min(median(each) for side, each in self.seconds.items() if side != STAGED)
        return median(self.seconds[STAGED]) <= stock_s * MOST_RATIO + GRACE_SECONDS

    def __str__(self) -> str:
        ours = self.seconds[STAGED]
        texts = [f"{STAGED} {median(ours):.3f} s"]
        for side, theirs in sorted(self.seconds.items()):
            if side != STAGED:
                ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                texts.append(f"{median(ours) / median(theirs):.2f}x {side}'s {median(theirs):.3f} ({spread})")
        return ", ".join(texts)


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


@contextmanager
def serving(folder: Path, device: str) -> Iterator[dict[str, ComfyServer]]:
    """A server for each side. `device` is cpu, virtual or cuda."""
    launcher = on_virtual_cards("--timed") if device == "virtual" else None
    flags = {side: ["--cpu"] * (device == "cpu") for side in (STOCK, STAGED)}
    if device == "cuda" and fully_loading_flags():
        flags[LOADING_FULLY] = fully_loading_flags()

    def start(side: str) -> ComfyServer:
        base = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return stack.enter_context(ComfyServer(base, flags[side], launcher, folder))

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            servers = dict(zip(flags, pool.map(start, flags), strict=True))
        yield servers


def race(servers: Mapping[str, ComfyServer], loop: Loop) -> dict[str, Times]:
    reference = LOADING_FULLY if LOADING_FULLY in servers else STOCK  # dynamic VRAM rounds merges otherwise
    processes = {side: psutil.Process(server.pid) for side, server in servers.items()}
    found: dict[str, Times] = {}
    for number, (step, request) in enumerate(loop):
        times, pictures = found.setdefault(step, Times()), {}
        for side in list(servers)[:: 1 if number % 2 else -1]:
            with _alone(processes[side], list(processes.values())):
                seconds, pictures[side] = _timed(servers[side], request, side == STAGED)
            times.seconds.setdefault(side, []).append(seconds)
        times.same_pictures &= pictures[STAGED] == pictures[reference]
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
def _alone(own: psutil.Process, servers: Sequence[psutil.Process]) -> Iterator[None]:
    """ComfyUI collects garbage up to ten seconds after a run, which would be timed as part of a later one."""
    _wait_until_idle(servers)
    with ExitStack() as stack:
        for other in servers:
            if other is not own:
                other.suspend()
                stack.callback(other.resume)
        yield


def _wait_until_idle(processes: Sequence[psutil.Process]) -> None:
    def used_s() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    before_s = -1.0
    while before_s < (before_s := used_s()):
        time.sleep(0.1)


def _timed(server: ComfyServer, request: Request, staged: bool) -> tuple[float, str]:
    """The seconds from the request to the end of the run, and the picture's hash."""
    graph, digest = graph_of(request, staged)
    start = time.monotonic()
    run = server.run(graph.prompt)
    end = next(event.time for event in run.events if event.type == "execution_success")
    if not run.digest(digest)["finite"]:
        raise ServerError("A picture holds values that are not finite.")
    return end - start, run.digest(digest)["sha256"]

"""Many mixed prompts on one server, with faults, to see that pictures stay right and nothing piles up."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from . import models
from .graphs import Graph
from .memory import MIB
from .server import ComfyServer, Refused, ServerError
from .workflows import add_empty_latent, add_sampler, vram

GROWTH_LIMIT_MIB = 100
HANG_SECONDS = 300
_FILES = {
    "wan": ((models.WAN, models.WAN_B, models.WAN_FP8_SCALED), models.WAN_LORA),
    "sd15": ((models.SD15,), models.SD15_LORA),
}
# Offload, onload and preparing. None is no VRAM Config.
_PLANS = (
    None,
    "cuda cuda cuda",
    "cpu cpu cuda",
    "cpu cpu cpu",
    "disk cpu cuda",
    "disk disk cuda",
    "disk disk disk",
)
_MODES = (None, "auto", "single", "split", "parallel")
# About how many files a run opens, modules it calls, buffers it takes and questions it asks the driver.
_POINTS = {
    "read error": 400,
    "out of memory": 600,
    "cancelled": 400,
    "host refusal": 1200,
    "driver error": 200,
    "full card": 30,
}
# What the error must say, if a fault ends its prompt. A driver's error may end none.
_SIGNS = {
    "read error": ("Injected read error",),
    "out of memory": ("Injected", "ran out of memory"),
    "host refusal": ("The system refused memory", "ran out of memory"),
    "full card": ("can be had",),
}
_LAST_BITS = 0.01  # of a latent's size, in 16 bits

Digest = dict[str, Any]


@dataclass(frozen=True)
class Picture:
    """All that the result may depend on."""

    family: str
    file: str
    has_lora: bool
    side: int


@dataclass(frozen=True)
class Placement:
    plan: str | None = None
    staged_nodes: bool = True
    vram_gb: float = 0
    mode: str | None = None


@dataclass(frozen=True)
class Level:
    private_bytes: int  # without library pages, which the system drops when it likes and would hide growth
    threads: int
    files: int


@dataclass
class Outcome:
    ends: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)  # after the warm-up, and at the end


def soak(
    server: ComfyServer,
    prompts: int,
    seed: int,
    families: Sequence[str] = tuple(_FILES),
    warm_up: int = 20,
    tell: Callable[[str], object] = len,
    sparser: int = 1,
) -> Outcome:
    """The warm-up is stock's pictures, then `warm_up` prompts on top of `prompts`.

    Analyses and /free, which take a third of the time, come `sparser` times less often.
    """
    server.post("/testbed/freeze")
    # For new caches in ComfyUI. They have cycles, so the frozen ones would keep their models for good.
    server.post("/free", {"free_memory": True})
    chance, outcome = random.Random(seed), Outcome()
    pictures = [
        Picture(family, file, has_lora, side)
        for family in families
        for file in _FILES[family][0]
        for has_lora in (False, True)
        for side in (32, 48)
    ]
    # ComfyUI's own loading gives other bits under dynamic VRAM, so there the reference is a resident model.
    reference = Placement("cuda cuda cuda") if "DynamicVRAM support detected" in server.log else None
    expected = {each: _digests(server.run(_graph(each, reference, 0)).history) for each in pictures}
    if len({each[1]["sha256"] for each in expected.values()}) < len(pictures):
        outcome.faults.append("Two different graphs give one picture, so the check would prove little.")
    with ThreadPoolExecutor(1) as beside:
        for number in range(1, warm_up + prompts + 1):
            picture, other = chance.choice(pictures), chance.choice(pictures)
            graph = _graph(picture, _placement(chance), number)
            request = {"prompt": _graph(other, _placement(chance), number)}
            analyses = (
                [beside.submit(server.post, "/stagehand/analyze", request)] if number % sparser == 0 else []
            )
            kind = chance.choice([*_POINTS, None, None, None, None])
            after = int(math.expm1(chance.random() * math.log(_POINTS[kind]))) if kind else 0
            end = _run(server, graph, expected[picture], kind, after, frees=chance.random() < 0.15 / sparser)
            for analysis in analyses:
                analysis.result(HANG_SECONDS)
            server.post("/history", {"clear": True})  # ComfyUI would keep 10,000 prompts there
            tell(f"{number}: {picture.file}, {kind or 'no fault'}: {end}")
            if end.startswith("WRONG"):
                outcome.faults.append(f"Prompt {number} ({picture}, {kind} after {after}): {end}")
            outcome.ends[end.partition(":")[0]] += number > warm_up
            if number in (warm_up, warm_up + prompts):
                outcome.levels.append(_level(server))
    if held := _held_on_cards(server):
        outcome.faults.append(f"{held:.1f} MiB are left on the cards after /free.")
    outcome.faults += _growth(*outcome.levels)
    outcome.ends = +outcome.ends
    return outcome


def _placement(chance: random.Random) -> Placement:
    plan = chance.choice(_PLANS)
    return Placement(plan, chance.random() < 0.7, chance.choice((0, 0, 2)), chance.choice(_MODES))


def _run(
    server: ComfyServer, graph: Any, expected: list[Digest], kind: str | None, after: int, frees: bool
) -> str:
    """How the prompt ended."""
    server.post("/testbed/fault", {"kind": kind, "after": after})
    try:
        prompt_id = server.queue(graph)
        if frees:
            server.post("/free", {"unload_models": True, "free_memory": after % 2 == 0})
        run = server.wait(prompt_id, HANG_SECONDS)
        error = run.error and run.error["exception_message"]
    except Refused as refusal:
        run, error = None, str(refusal)
    struck = kind if server.post("/testbed/fault")["struck"] else None
    if error:
        return (
            struck if struck and any(sign in error for sign in _SIGNS.get(struck, ())) else f"WRONG: {error}"
        )
    assert run is not None
    if not run.ok:
        return "cancelled" if struck == "cancelled" else "WRONG: cancelled unasked"
    found = _digests(run.history)
    if not all(each["finite"] for each in found):
        return "WRONG: not finite"
    if found == expected:
        return f"finished despite {struck}" if struck else "finished"
    # After running out of memory a stage may go on in another way, which moves the last bits.
    stages = server.get(f"/stagehand/runs/{run.prompt_id}")["stages"] if struck else []
    cut = {each["kind"] for each in stages if each["way"] != "whole"}
    is_right = _is_near(found[0], expected[0]) if "sample" in cut else bool(cut) and found[0] == expected[0]
    return f"finished in pieces after {struck}" if is_right else "WRONG: another picture"


def _is_near(found: Digest, expected: Digest) -> bool:
    values = expected["some_values"]
    return math.dist(found["some_values"], values) <= _LAST_BITS * math.hypot(*values)


def _digests(history: dict[str, Any]) -> list[Digest]:
    return [history["outputs"][key]["digest"][0] for key in sorted(history["outputs"], key=int)]


def _graph(picture: Picture, placement: Placement | None, number: int) -> Any:
    """With no placement it is stock's."""
    graph = Graph()
    add, is_video = graph.add, picture.family == "wan"
    model, clip, vae = (
        _stagehand_models(graph, picture, placement) if placement else _stock_models(graph, picture)
    )
    if picture.has_lora:
        model = add(
            "LoraLoaderModelOnly", model=model, lora_name=_FILES[picture.family][1], strength_model=1.0
        )[0]
    prefix = "Stagehand" if placement and placement.staged_nodes else ""
    if is_video:
        text = add("TestbedConditioning", seed=1, tokens=8, width=4096)
    elif prefix:
        text = add("StagehandTextEncode", clip=clip, positive="a red fox")
    else:
        text = add("CLIPTextEncode", clip=clip, text="a red fox")
    empty = add_empty_latent(graph, picture.side, picture.side, 5 if is_video and picture.side > 32 else 1)
    latent = add("TestbedAgain", latent=empty, number=number)[0]
    # ComfyUI does not batch these two lengths, so one card and two give the same bits.
    negative, cfg = (
        (add("TestbedConditioning", seed=2, tokens=7, width=4096), 2.0) if is_video else (text, 1.0)
    )
    sampler = add_sampler(graph, f"{prefix or 'K'}Sampler", model, text[0], negative[0], latent, 2, cfg)
    for value in (sampler, add(f"{prefix}VAEDecode", samples=sampler, vae=vae)):
        add("TestbedDigest", value=value)
    return graph.prompt


def _stock_models(graph: Graph, picture: Picture) -> tuple[Any, Any, Any]:
    if picture.family == "wan":
        model = graph.add("UNETLoader", unet_name=picture.file, weight_dtype="default")
        return model[0], None, graph.add("VAELoader", vae_name=models.WAN_VAE)[0]
    loader = graph.add("CheckpointLoaderSimple", ckpt_name=picture.file)
    return loader[0], loader[1], loader[2]


def _stagehand_models(graph: Graph, picture: Picture, placement: Placement) -> tuple[Any, Any, Any]:
    add, settings, options = graph.add, {}, {}
    if placement.plan:
        settings["vram_config"] = add("StagehandVRAMConfig", **vram(f"{placement.plan} cuda"))
    if placement.vram_gb:
        options["vram_limit"] = add("StagehandVRAMLimit", vram_gb=placement.vram_gb, ram_gb=0)
    if placement.mode:
        options["policy"] = add("StagehandPolicy", mode=placement.mode)

    def loader(file: str) -> Any:
        config = add("StagehandModelConfig", file=file, **settings)
        return add("StagehandLoader", model_configs=config, clip_type="auto", **options)

    first = loader(picture.file)
    return first[0], first[1], (loader(models.WAN_VAE) if picture.family == "wan" else first)[2]


def _level(server: ComfyServer) -> Level:
    """Each time after the same small run, which takes the place of all that ComfyUI had cached."""
    picture = Picture("wan", models.WAN, False, 32)
    for number, staged_nodes in enumerate((False, True)):
        server.run(_graph(picture, Placement("disk disk disk", staged_nodes), (1 << 29) + number))
    time.sleep(2)  # ComfyUI collects garbage after it says that it is done
    process = psutil.Process(server.pid)
    files = process.num_fds() if hasattr(process, "num_fds") else len(process.open_files())
    return Level(server.memory.private_bytes(), process.num_threads(), files)


def _held_on_cards(server: ComfyServer) -> float:
    def held_mb() -> float:
        cards = server.get("/stagehand/devices")["gpus"]
        return float(sum(card["reclaimable_mb"] or 0 for card in cards if card["device"]))

    with suppress(ServerError):
        server.free({"free_memory": True}, done=lambda: not held_mb(), timeout=20)
    return held_mb()


def _growth(before: Level, after: Level) -> list[str]:
    grown_mib = (after.private_bytes - before.private_bytes) / MIB
    faults = {
        f"Memory grew by {grown_mib:.0f} MiB.": grown_mib > GROWTH_LIMIT_MIB,
        f"Threads went from {before.threads} to {after.threads}.": after.threads > before.threads,
        f"Open files went from {before.files} to {after.files}.": after.files > before.files,
    }
    return [fault for fault, holds in faults.items() if holds]

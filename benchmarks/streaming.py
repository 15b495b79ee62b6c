"""Streaming speed and memory beside stock ComfyUI, DiffSynth and accelerate, on Wan 2.1 1.3B.

It uses a CUDA card if there is one. It needs 13 GiB of disk and, in float32, 20 GiB of RAM.
"""

import argparse
import importlib.util
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment, workflows
from testbed.arguments import whole_number

HEATS = ("starts", "peers", "budgets", "capped", "picture")
NEEDS = {"starts": "diffsynth", "peers": "diffsynth", "budgets": "matplotlib"}
LORA_RANK = 32
PICTURE_SIDE = 368  # 529 tokens
PLOT = comfyui.CACHE / "budgets.png"


def argument_parser(program: str | None = None) -> argparse.ArgumentParser:
    parser = benchmarking.argument_parser(__doc__)
    parser.prog = program or parser.prog
    add = parser.add_argument
    add("--only", choices=HEATS, action="append", help="may be repeated; capped needs a card")
    add("--rounds", type=whole_number(), default=6, help="default %(default)s; half as many of fresh starts")
    add("--tokens", type=whole_number(16, 16), help="default 512, and 8192 on a card")
    add("--blocks", type=whole_number(10, 10), default=30, help="default %(default)s")
    add(
        "--cap-gb", type=float, default=2.0, help="the VRAM that the capped heat allows (default %(default)s)"
    )
    add("--cpu", action="store_true", help="leave a card unused")
    return parser


def chosen_heats(only: list[str] | None) -> list[str]:
    """A bundle installs nothing, so there the heats whose packages are missing are left out."""
    missing = {heat: name for heat, name in NEEDS.items() if importlib.util.find_spec(name) is None}
    for heat in only or HEATS:
        if heat in missing and only:
            sys.exit(f"error: the {heat} heat needs {missing[heat]}. Run benchmarks/streaming.py by itself.")
        if heat in missing:
            print(f"The {heat} heat is skipped: it needs {missing[heat]}.")
    return [heat for heat in only or HEATS if heat not in missing]


def write_wan(folder: Path, blocks: int, dtype: Any) -> Path:
    from racing.tools import WAN
    from testbed import architectures, models

    path = folder / "diffusion_models" / f"wan_{blocks}_blocks_{dtype.itemsize * 8}_bit.safetensors"
    if not path.exists():
        size_bytes = dtype.itemsize * architectures.count_parameters(architectures.wan(*WAN, blocks))
        benchmarking.require_disk(folder, size_bytes)
        models.write_wan(path, *WAN, blocks, dtype=dtype)
    return path


def first_picture(folder: Path, steps: int, rounds: int, on_card: bool) -> dict[str, bool]:
    """From queueing on a server that has just started, with a cold cache, to the saved picture."""
    from flux_memory import write_models

    from racing.entrant import CAN_DROP, drop_cache
    from testbed.measurement import measure

    files = write_models(folder, double=4, single=12)
    job = workflows.Job(files, clip_type="stable_diffusion", size=PICTURE_SIDE, steps=steps)
    sides = {"Stagehand": workflows.staged(job), "stock": workflows.stock(job)}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    pictures = set()
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            for _, path in files if CAN_DROP else ():
                drop_cache(path)
            found = measure(
                sides[name], comfyui.CACHE / "benchmarks" / name, benchmarking.FLAGS[on_card:], files
            )
            seconds[name].append(found.queued_s)
            pictures.add(found.digest["sha256"])
            stages = ", ".join(f"{stage} {cost.seconds:.1f}" for stage, cost in found.stages.items())
            print(f"{name}: {found.queued_s:.1f} s ({stages})", flush=True)
    ratio = median(own / stock for own, stock in zip(*seconds.values(), strict=True))
    return {
        f"first picture: {ratio:.2f}x stock, at most 0.8": ratio <= 0.8,
        "it is stock's": len(pictures) == 1,
    }


def main() -> int:
    options = argument_parser().parse_args()
    environment.enter(Path(__file__).with_name("requirements.txt"))
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    import torch

    from racing import heats
    from racing.tools import WAN, Setup
    from testbed import architectures, models

    on_card = torch.cuda.is_available() and not options.cpu
    # The file is in the dtype that computes, so that streaming is all that differs from resident.
    has_bfloat16 = torch.cuda.is_bf16_supported() if on_card else torch.cpu._is_avx512_bf16_supported()
    dtype, tokens = torch.bfloat16 if has_bfloat16 else torch.float32, options.tokens or 512 * 16**on_card
    benchmarking.print_machine([] if on_card else ["--cpu"])
    print(f"{torch.cuda.get_device_name() if on_card else 'No card'}, {dtype}, {tokens} tokens")
    chosen, fresh_rounds = chosen_heats(options.only), -(-options.rounds // 2)
    targets: dict[str, bool] = {}
    with benchmarking.models_folder(options.models) as folder:
        path = write_wan(folder, options.blocks, dtype)
        setup = Setup(path, options.blocks, tokens, "cuda" if on_card else "cpu", dtype)
        if "starts" in chosen:
            targets |= heats.starts(setup, fresh_rounds)
        if "peers" in chosen:
            lora = folder / "loras" / "wan_lora.safetensors"
            models.write_wan_lora(lora, architectures.wan(*WAN, options.blocks), LORA_RANK)
            targets |= heats.peers(setup, lora, options.rounds)
        if "budgets" in chosen:
            blocks = options.blocks // 10
            tenth = replace(setup, path=write_wan(folder, blocks, dtype), blocks=blocks)
            targets |= heats.budgets(setup, tenth, options.rounds, PLOT)
        if "capped" in chosen and on_card:
            targets |= heats.capped(setup, options.cap_gb, options.rounds)
        elif "capped" in chosen:
            print("\nThe capped heat is skipped: it needs a CUDA card.")
        if "picture" in chosen:
            targets |= first_picture(folder, options.steps, fresh_rounds, on_card)
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

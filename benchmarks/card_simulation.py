"""A SIMULATION of streaming on a 12 GB card: the cost model's step times for the plans of full-size models.

The plans are the real ones, made from sparse files. No card is used, and the rates are assumed.
"""

import argparse
import asyncio
import importlib
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment

MOST_RATIO, MOST_PARALLEL = 1.02, 0.55
MODES = ("auto", "split", "parallel")
PAIRS = ([("RTX 4070", 12)] * 2, [("RTX 3090", 24)] * 2, [("RTX 3060", 12), ("RTX 3090", 24)])
MACHINE = {
    "gpus": [
        {"uuid": "GPU-12", "name": "A 12 GB card", "device": "cuda:0", "total_mb": 12282, "free_mb": 11600}
        | {"compute_capability": "8.9"}
    ],
    "host": {"total_mb": 65536, "available_mb": 60000},
}
# The bus in GB/s and matrix work in TFLOP/s.
CARDS = {
    "RTX 3060, PCIe 3.0": (12, 24),
    "RTX 4070, PCIe 4.0": (24, 55),
    "RTX 4070, PCIe 3.0": (12, 55),
    "RTX 4070 Ti, PCIe 4.0": (24, 76),
}
JOBS = {
    "Flux 1024x1024": ("flux", (1024, 1024, 1)),
    "Wan 14B 832x480x1": ("wan", (832, 480, 1)),
    "Wan 14B 832x480x81": ("wan", (832, 480, 81)),
}


def register_nodes(folder: Path) -> None:
    """The few that the graphs use, so that no server is needed."""
    nodes, folder_paths = map(importlib.import_module, ("nodes", "folder_paths"))
    for kind in ("diffusion_models", "text_encoders", "vae"):
        folder_paths.add_model_folder_path(kind, str(folder / kind))
    video = importlib.import_module("comfy_extras.nodes_hunyuan").EmptyHunyuanLatentVideo
    own = asyncio.run(comfyui.import_from_pack("nodes.extension").Stagehand().get_node_list())
    nodes.NODE_CLASS_MAPPINGS.update({node.GET_SCHEMA().node_id: node for node in (video, *own)})


def sampling_stage(
    files: Any, size: tuple[int, int, int], described: Any = MACHINE, mode: str | None = None
) -> Any:
    from testbed import full_size

    machine = comfyui.import_from_pack("placement.devices.machine_json").from_json(described)
    analyzer = comfyui.import_from_pack("placement.comfyui.analysis.analyzer")
    graph = full_size.graph(files, *size, policy={"mode": mode} if mode else None, holding=None)
    plan = analyzer.analyze(graph.prompt, machine).plan
    return next(stage for stage in plan.stages if stage.footprint.kind == "sample")


def two_cards(files: Any) -> dict[str, bool]:
    print("\nWan 14B 832x480x81, 20 steps with loading, by the cards' published figures")
    print(f"{'':32}{'no Policy, s':>13}", *(f"{mode:>10}" for mode in MODES))
    targets = {}
    for cards in PAIRS:
        gpus = [
            {"uuid": f"GPU-{n}", "name": name, "device": f"cuda:{n}", "compute_capability": "8.6"}
            | {"total_mb": size_gb * 1024, "free_mb": size_gb * 1024 - 600}
            for n, (name, size_gb) in enumerate(cards)
        ]
        stages = (
            sampling_stage(files, (832, 480, 81), MACHINE | {"gpus": gpus}, mode) for mode in (None, *MODES)
        )
        alone_s, *others = (stage.duration.seconds for stage in stages)
        title = " and ".join(name for name, _ in cards)
        print(f"{title:32}{alone_s:13.0f}", *(f"{seconds / alone_s:10.3f}" for seconds in others))
        if cards[0] == cards[1]:
            targets[f"{title}: both conditions at once within {MOST_PARALLEL}x"] = (
                others[-1] <= MOST_PARALLEL * alone_s
            )
    return targets


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    logging.disable(logging.WARNING)
    from testbed import full_size

    typical = comfyui.import_from_pack("placement.planning.streaming").TYPICAL_RATES
    pass_time = comfyui.import_from_pack("placement.planning.cost").pass_time
    targets = {}
    print("Simulated, not measured. A pass is one call of the model, from page-locked RAM.")
    with benchmarking.models_folder(None) as folder:
        files = {"flux": full_size.write_flux(folder), "wan": full_size.write_wan(folder)}
        register_nodes(folder)
        for job, (family, size) in JOBS.items():
            stage = sampling_stage(files[family], size)
            streamed_gib, arena_mib = stage.streamed_bytes / benchmarking.GIB, stage.traffic.arena_bytes >> 20
            print(f"\n{job}: {streamed_gib:.1f} GiB streamed through an arena of {arena_mib} MiB")
            print(f"{'':24}{'compute, s':>11}{'bus, s':>8}{'pass, s':>9}{'ratio':>7}")
            for card, (bus, compute) in CARDS.items():
                time = pass_time(stage.traffic, replace(typical, bus=bus * 1e9, compute=compute * 1e12))
                ratio = time.seconds / max(time.compute_s, time.bus_s)
                print(f"{card:24}{time.compute_s:11.2f}{time.bus_s:8.2f}{time.seconds:9.2f}{ratio:7.3f}")
                targets[f"{job}, {card}: within {MOST_RATIO}x the larger of compute and bus"] = (
                    ratio <= MOST_RATIO
                )
        targets |= two_cards(files["wan"])
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

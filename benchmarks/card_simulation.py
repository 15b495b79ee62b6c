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

MOST_RATIO = 1.02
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


def sampling_stage(files: Any, size: tuple[int, int, int]) -> Any:
    from testbed import full_size

    machine = comfyui.import_from_pack("placement.devices.machine_json").from_json(MACHINE)
    analyzer = comfyui.import_from_pack("placement.comfyui.analysis.analyzer")
    plan = analyzer.analyze(full_size.graph(files, *size, holding=None).prompt, machine).plan
    return next(stage for stage in plan.stages if stage.footprint.kind == "sample")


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
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

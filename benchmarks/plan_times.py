"""The time that /stagehand/analyze plans for a sampler on the CPU, against the one that it takes.

Each case has a fresh server, which has made one run at another size.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment

FLAGS = ("--cpu",)


def main() -> int:
    options = benchmarking.argument_parser(__doc__).parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), list(FLAGS))
    import torch
    from card_parts import graphs
    from card_parts.times import MOST_ERROR, planned_and_measured

    from testbed import architectures
    from testbed.server import ComfyServer

    wan = architectures.wan(1536, 8960, 6)
    cases = [
        (graphs.flux(0.05, 128), (256, 256, 1), (448, 448, 1)),
        (
            graphs.Model("Wan 1.3B (6 of 30 blocks)", "wan.safetensors", wan, torch.bfloat16, 128, 4096),
            (256, 256, 5),
            (320, 320, 13),
        ),
    ]
    benchmarking.print_machine(FLAGS)
    print("\n| Model | First | Then | Weights | Planned, s | Measured, s | Error |\n" + "|---" * 7 + "|")
    targets = {}
    with benchmarking.models_folder(None) as folder:
        for model, *sizes in cases:
            model.write(folder)
            for holding in (None, "disk"):
                base = folder / f"{model.file}-{holding}"
                with ComfyServer(base, FLAGS, None, folder / "models") as server:
                    planned_s, measured_s = planned_and_measured(
                        server, model, holding, (sizes[0], sizes[1]), options.steps
                    )
                error, weights = (planned_s or 0) / measured_s - 1, "from disk" if holding else "resident"
                cells = [
                    model.title,
                    *map(graphs.size_text, sizes),
                    weights,
                    f"{planned_s or 0:.1f}",
                    f"{measured_s:.1f}",
                ]
                print(f"| {' | '.join(cells)} | {error:+.0%} |", flush=True)
                targets[f"{model.title}, {weights}: within {MOST_ERROR:.0%}"] = abs(error) <= MOST_ERROR
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

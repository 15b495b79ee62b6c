"""What each of the stream's three shortcuts gains: the same work with it and without it, in turn.

The part for reads needs Linux, and a tenth more free disk than the machine has RAM.
"""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment
from testbed.arguments import whole_number
from testbed.benchmarking import GIB

if TYPE_CHECKING:
    from racing.tools import Load, Setup

BLOCKS, TOKENS, LORA_RANK = 3, 512, 32
RANGE_BYTES = 32 << 20


def without_low_rank(setup: "Setup") -> "Load":
    from racing import tools

    load = tools.stagehand(setup)
    comfyui.import_from_pack("placement.comfyui.models.low_rank")._terms_of = lambda patches: []
    return load


def without_cast_buffer(setup: "Setup") -> "Load":
    from racing import tools

    load = tools.stagehand(setup)
    binder = comfyui.import_from_pack("placement.runtime.binder")
    empty = binder.CastBuffer
    binder.CastBuffer = lambda planned_bytes=0: empty()
    return load


def steps(folder: Path, rounds: int) -> dict[str, bool]:
    import torch
    from streaming import write_wan

    from racing import heats, tools
    from racing.figures import Ratio, print_steps
    from testbed import architectures, models

    def from_disk(dtype: torch.dtype) -> "Setup":
        return tools.Setup(write_wan(folder, BLOCKS, dtype), BLOCKS, TOKENS, "cpu", dtype, "disk")

    lora = folder / "loras" / "shortcuts_lora.safetensors"
    models.write_wan_lora(lora, architectures.wan(*tools.WAN, BLOCKS), LORA_RANK)
    cases = {
        "low-rank merging": (without_low_rank, replace(from_disk(torch.float32), lora=lora)),
        "the cast buffer": (without_cast_buffer, from_disk(torch.bfloat16)),
    }
    targets = {}
    for name, (tool, setup) in cases.items():
        entries = {"with": (tools.stagehand, setup, heats.WARM), "without": (tool, setup, heats.WARM)}
        having, lacking = heats.race(entries, rounds).values()
        ratio = Ratio(lacking, having, "warm")
        print_steps({f"without {name} / with it": ratio})
        targets[f"without {name} a step takes {ratio.median:.2f}x, more than 1.05"] = ratio.median > 1.05
        targets[f"{name} leaves the bits as they are"] = having.digests == lacking.digests
    return targets


def reads(folder: Path, rounds: int) -> dict[str, bool]:
    """Reads a file that is larger than RAM from end to end, as each step of such a model does."""
    import psutil

    count = int(psutil.virtual_memory().total * 1.1) // RANGE_BYTES
    benchmarking.require_disk(folder, count * RANGE_BYTES)
    path, buffer = folder / "larger_than_ram.bin", memoryview(bytearray(os.urandom(RANGE_BYTES)))
    reader = comfyui.import_from_pack("placement.weights.reading").RangeReader()

    def one_pass(may_go_around: bool) -> tuple[float, float]:
        if not may_go_around:
            reader.start_over()
        start, before = time.perf_counter(), psutil.Process().io_counters().read_bytes
        for index in range(count):
            with path.open("rb", buffering=0) as stream:
                reader.read(stream, buffer, index * RANGE_BYTES)
        return time.perf_counter() - start, (psutil.Process().io_counters().read_bytes - before) / GIB

    passes: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    try:
        with path.open("wb") as file:
            file.writelines([buffer] * count)
            os.fsync(file.fileno())
        for _ in range(rounds):
            for may_go_around, found in passes.items():
                one_pass(may_go_around)  # the cache takes a pass to settle
                found.append(one_pass(may_go_around))
    finally:
        path.unlink(missing_ok=True)
    print(f"\nOne pass over {count * RANGE_BYTES / GIB:.1f} GiB:")
    for may_go_around, found in passes.items():
        cells = ", ".join(f"{seconds:.1f} s and {size:.1f} GiB" for seconds, size in found)
        print(f"{'with' if may_go_around else 'without'} direct reads: {cells} from the drive")
    lacking, having = (median(size for _, size in found) for found in passes.values())
    return {
        f"direct reads take {having:.1f} GiB from the drive, against {lacking:.1f}": having < lacking * 0.9
    }


def main() -> int:
    parser = benchmarking.argument_parser(__doc__)
    parser.add_argument(
        "--rounds", type=whole_number(), default=9, help="default %(default)s; a third for reads"
    )
    options = parser.parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    benchmarking.print_machine(["--cpu"])
    with benchmarking.models_folder(options.models) as folder:
        targets = steps(folder, options.rounds)
        if sys.platform == "linux":
            targets |= reads(folder, -(-options.rounds // 3))
    return benchmarking.verdict(targets)


if __name__ == "__main__":
    sys.exit(main())

"""Every transformer family in slices: how close the result is, and how much working memory is left.

Each has its published width and few blocks. The result is computed at 105 tokens, and the memory is traced
at 32,760 for a GPU in bfloat16. Families that this ComfyUI lacks are left out.
"""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment

LEAST_DB = 90
SMALL, VIDEO, PICTURE = (3, 5, 7), (21, 30, 52), (1, 180, 182)  # frames, rows and columns of tokens


def traced_peak(family: Any, model: Any, slices: Any) -> tuple[int, str]:
    import torch

    from testbed.transformer_families import call

    weightless = comfyui.import_from_pack("placement.tracing.weightless")
    caller = comfyui.import_from_pack("placement.slices.evaluator").Caller()
    caller.is_rehearsal = True
    with weightless.Weightless(1 << 20, weightless.Kernels.GPU).on() as mode:
        size = VIDEO if family.axes == 3 and not family.has_one_frame else PICTURE
        inputs = family.inputs(1, *size, torch.bfloat16)
        _, obstacle = call(model, inputs, slices, caller)
        return mode.take_peak().tensor_bytes, obstacle


def compare(family: Any) -> tuple[float, str, str]:
    """The result's dB, the share of the memory, and what runs whole."""
    import torch

    from testbed.transformer_families import call, decibels

    slices = comfyui.import_from_pack("placement.slices.evaluator").Slices
    model = family.build()
    with torch.inference_mode():
        results = [call(model, family.inputs(1, *SMALL, torch.float32), way)[0] for way in (slices(4), None)]
    found, expected = (each if isinstance(each, torch.Tensor) else each[0] for each in results)
    model.to(torch.bfloat16).dtype = torch.bfloat16
    try:
        whole_bytes, _ = traced_peak(family, model, None)
    except torch._subclasses.fake_tensor.DynamicOutputShapeException:
        return (
            decibels(found, expected),
            "",
            "all of it: its shapes depend on values, so it cannot be planned",
        )
    sliced_bytes, obstacle = traced_peak(family, model, slices(32))
    return decibels(found, expected), f"{sliced_bytes / whole_bytes:.0%}", obstacle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", metavar="TEXT", help="families with that in their name")
    only = parser.parse_args().only or [""]
    environment.enter()
    flags = ["--cpu", "--use-pytorch-cross-attention"]
    comfyui.import_comfyui(comfyui.locate(), flags)
    logging.disable(logging.WARNING)
    from testbed.transformer_families import OTHERS, TESTED

    benchmarking.print_machine(flags)
    print(f"\n{'':28}{'dB':>5}{'memory':>8}  what runs whole")
    targets = {}
    for name, family in (TESTED | OTHERS).items():
        if not family.is_available or not any(text in name for text in only):
            continue
        closeness, memory, obstacle = compare(family)
        print(f"{name:28}{closeness:5.0f}{memory:>8}  {obstacle}", flush=True)
        targets[name] = closeness >= LEAST_DB
    return benchmarking.verdict({f"every family is within {LEAST_DB} dB": all(targets.values())})


if __name__ == "__main__":
    sys.exit(main())

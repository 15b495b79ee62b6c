"""The keys and values of the prompt and reference pictures, which Qwen Image 2.1 keeps between steps.

A trace has no sampler around it, so it shows the model without them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...planning.footprints import WorkingMemory
from ...units import MIB

_MOST_ON_CARD_BYTES = 256 * MIB  # a prompt's. A picture's would displace gigabytes of weights.
_PASSING_BLOCKS = 2  # on their way from RAM


def prefix_tokens(cond: Mapping[str, Any]) -> int:
    text = getattr(cond.get("cross_attn"), "shape", ())
    pictures = (getattr(each, "shape", (0,)) for each in cond.get("reference_latents") or ())
    return int(sum(text[1:2]) + sum(math.prod(shape[-2:]) for shape in pictures))


@dataclass(frozen=True)
class PrefixCache:
    size_bytes: int
    blocks: int
    store: str  # "gpu" or "cpu", as ComfyUI's option has it

    @classmethod
    def of(cls, blocks: int, width_bytes: int, tokens: int, asked: str) -> "PrefixCache":
        size_bytes = 2 * blocks * tokens * width_bytes
        fitting = "gpu" if size_bytes <= _MOST_ON_CARD_BYTES else "cpu"
        return cls(size_bytes, blocks, fitting if asked == "auto" else asked)

    def added_to(self, working: WorkingMemory, on_cpu: bool) -> WorkingMemory:
        in_ram_bytes = 0 if on_cpu or self.store == "gpu" else self.size_bytes
        held_bytes = _PASSING_BLOCKS * in_ram_bytes // self.blocks if in_ram_bytes else self.size_bytes
        return replace(
            working.holding(held_bytes),
            host_bytes=working.host_bytes + in_ram_bytes,
            filling_bytes=working.filling_bytes + in_ram_bytes,
        )

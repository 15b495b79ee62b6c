"""The changes to a graph's inputs that may make it fit, or run faster. advice.py tries them."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ...config import Tier
from ...planning.plan import Change
from ...planning.wording import picture_text
from ...units import GIB
from .prompt import Node, Prompt

_LENGTHS = ("length", "num_frames", "frames_number", "video_frames")
_CONSTANTS = ("PrimitiveInt", "INTConstant")
_SIDE_STEP, _LEAST_SIDE = 16, 64
_LIMIT_STEP_GB = 0.25
_FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class Remedy:
    text: str  # as a command: "set slicing to auto on Sampler (node 3)"
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Scale:
    """Remedies of one kind, numbered from the most drastic to the mildest."""

    count: int
    at: Callable[[int], Remedy]
    mildest: str  # what to call the mildest that works: "the largest size that fits"


class Remedies:
    def __init__(self, prompt: Prompt, node_ids: Collection[str]) -> None:
        self._prompt = prompt
        self._nodes = [prompt.node(each) for each in sorted(node_ids) if prompt.has(each)]

    def settings(self) -> Iterator[Remedy]:
        """Those that give Stagehand a choice which the graph has taken from it."""
        for node in self._nodes:
            for name in ("slicing", "tiling"):
                if node.class_type.startswith("Stagehand") and node.constants.get(name) == "never":
                    yield Remedy(f"set {name} to auto on {node.name}", (Change(node.id, name, "auto"),))
        for node in self._of_type("StagehandVRAMConfig"):
            names = [f"{tier.value}_device" for tier in Tier if tier is not Tier.COMPUTATION]
            if names := [name for name in names if node.constants.get(name, "auto") != "auto"]:
                changes = tuple(Change(node.id, name, "auto") for name in names)
                yield Remedy(f"set {', '.join(names)} to auto in {node.name}", changes)

    def limits(self, vram_bytes: int, ram_bytes: int) -> Iterator[Scale]:
        """Up to those sizes."""

        def raised(node: Node, name: str, most_gb: float, index: int) -> Remedy:
            size_gb = most_gb - index * _LIMIT_STEP_GB
            value = int(size_gb * 1024) if name.endswith("_mb") else size_gb
            return Remedy(f"raise {name} to {value:g} in {node.name}", (Change(node.id, name, value),))

        for node in self._of_type("StagehandVRAMLimit", "StagehandPolicy"):
            for name, size_bytes in (
                ("vram_gb", vram_bytes),
                ("ram_gb", ram_bytes),
                ("cpu_memory_mb", ram_bytes),
            ):
                now_gb = node.constants.get(name, 0) / (1024 if name.endswith("_mb") else 1)
                most_gb = size_bytes / GIB // _LIMIT_STEP_GB * _LIMIT_STEP_GB
                if 0 < now_gb < most_gb:
                    count = math.ceil((most_gb - now_gb) / _LIMIT_STEP_GB)
                    yield Scale(count, partial(raised, node, name, most_gb), "the least that fits")

    def narrower_weights(self) -> Iterator[Remedy]:
        effect = "which changes the picture a little"
        for node in self._of_type("StagehandVRAMConfig"):
            if not any("float8" in str(value) for value in node.constants.values()):
                changes = tuple(Change(node.id, f"{name}_dtype", _FP8) for name in ("offload", "onload"))
                yield Remedy(f"hold the weights in fp8 in {node.name}, {effect}", changes)
        for node in self._of_type("UNETLoader"):
            if node.constants.get("weight_dtype") == "default":
                change = Change(node.id, "weight_dtype", "fp8_e4m3fn")
                yield Remedy(f"set weight_dtype to fp8_e4m3fn on {node.name}, {effect}", (change,))

    def sizes(self) -> list[Scale]:
        """Batch, length and picture size, as far as the graph has them."""
        scales = self._count(("batch_size",), "batch"), self._count(_LENGTHS, "length"), self._picture()
        return [each for each in scales if each and each.count > 0]

    def _count(self, names: Sequence[str], noun: str) -> Scale | None:
        inputs = [
            (node, found) for node in self._nodes for name in names if (found := self._number(node, name))
        ]
        if not inputs:
            return None
        node, largest = max(inputs, key=lambda each: each[1].value)
        options = node.specs[next(name for name in names if name in node.specs)].options
        values = range(max(1, options.get("min", 1)), largest.value, max(1, options.get("step", 1)))

        def at(index: int) -> Remedy:
            value = values[index]
            changes = (Change(each.node_id, each.input, value) for _, each in inputs if each.value > value)
            unit = "" if noun == "batch" else " frame" + "s" * (value > 1)
            return Remedy(
                f"lower the {noun} from {largest.value} to {value}{unit}", tuple(dict.fromkeys(changes))
            )

        return Scale(len(values), at, f"the largest {noun} that fits")

    def _picture(self) -> Scale | None:
        """All pictures shrink by one factor, so that their shapes and a later upscale's stay as they are."""
        found = ((node, self._number(node, "width"), self._number(node, "height")) for node in self._nodes)
        pictures = [(node, width, height) for node, width, height in found if width and height]
        if not pictures:
            return None
        _, *largest = max(pictures, key=lambda each: each[1].value * each[2].value)
        steps = (each.specs["width"].options.get("step", 1) for each, _, _ in pictures)
        step, longest = max(_SIDE_STEP, *steps), max(largest[0].value, largest[1].value)
        sides = range(math.ceil(_LEAST_SIDE / step) * step, longest, step)

        def at(index: int) -> Remedy:
            def scaled(side: Change) -> Change:
                value = max(1, round(side.value * sides[index] / longest / step)) * step
                return Change(side.node_id, side.input, min(value, side.value))

            old, new = (
                picture_text(1, height.value, width.value)
                for width, height in (largest, map(scaled, largest))
            )
            changes = dict.fromkeys(scaled(side) for _, *both in pictures for side in both)
            return Remedy(f"lower the size from {old} to {new}", tuple(changes))

        return Scale(len(sides), at, "the largest size that fits")

    def _number(self, node: Node, name: str) -> Change | None:
        """Where the value of a whole-number input is typed, and what it is now."""
        if name not in node.specs:
            return None
        if (link := node.links.get(name)) and self._prompt.has(link.node_id):
            node, name = self._prompt.node(link.node_id), "value"
            if node.class_type not in _CONSTANTS:
                return None
        value = node.constants.get(name)
        return Change(node.id, name, value) if isinstance(value, int) and value > 0 else None

    def _of_type(self, *class_types: str) -> list[Node]:
        return [node for node in self._nodes if node.class_type in class_types]

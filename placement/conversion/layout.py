"""Finding room on the canvas for the nodes that conversion adds. Nothing that was there moves."""

from collections.abc import Iterable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from .shapes import Shape

# The editor's measures. A node's title bar lies above its position.
_TITLE, _SLOT, _WIDGET, _COLLAPSED_WIDTH = 30, 20, 24, 190
WIDTH, GAP = 270, 10
_STEP, _REACH = 20, 60


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def shifted(self, x: float, y: float) -> "Box":
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def touches(self, other: "Box", gap: float = GAP) -> bool:
        beside = self.right + gap <= other.left or other.right + gap <= self.left
        return not (beside or self.bottom + gap <= other.top or other.bottom + gap <= self.top)


def pair(value: Any) -> list[float]:
    """Reads a position or size, which older editors saved as {"0": x, "1": y}."""
    return [value["0"], value["1"]] if isinstance(value, dict) else list(value[:2])


def least_height(shape: Shape, widgets: int) -> int:
    rows = max(len(shape.types.keys() - shape.widgets.keys()), len(shape.outputs))
    return rows * _SLOT + widgets * _WIDGET + (14 if widgets else 6)


def box_of(node: dict[str, Any]) -> Box:
    x, y = pair(node.get("pos", (0, 0)))
    collapsed = (node.get("flags") or {}).get("collapsed")
    width, height = (_COLLAPSED_WIDTH, 0) if collapsed else pair(node.get("size", (WIDTH, 100)))
    return Box(x, y - _TITLE, x + width, y + height)


def settle(node: dict[str, Any], others: Iterable[dict[str, Any]]) -> None:
    """Moves the node to the nearest place that is free. In a crowd it stays where it is."""
    wanted = box_of(node)
    near = [box for box in map(box_of, others) if box.touches(wanted, _REACH * _STEP + GAP)]
    for x, y in _offsets():
        moved = wanted.shifted(x, y)
        blocker = next((index for index, box in enumerate(near) if box.touches(moved)), None)
        if blocker is None:
            node["pos"] = [moved.left, moved.top + _TITLE]
            return
        near.insert(0, near.pop(blocker))  # likely to be in the way again


@cache
def _offsets() -> list[tuple[int, int]]:
    """Nearest first. A step sideways counts for less, so that a node stays level with the one it serves."""
    steps = range(-_REACH * _STEP, _REACH * _STEP + 1, _STEP)
    return sorted(product(steps, steps), key=lambda offset: offset[0] ** 2 + 3 * offset[1] ** 2)

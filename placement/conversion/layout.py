"""Finding room on the canvas for the nodes that conversion adds. No node that was there moves."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from .shapes import Shape

# The editor's measures. A node's title bar lies above its position.
_TITLE, _SLOT, _WIDGET, _COLLAPSED_WIDTH = 30, 20, 24, 190
WIDTH, GAP = 270, 10
_GROUP_FONT, _TITLE_LINE = 24, 1.4
_STEP, _REACH = 20, 60


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def shifted(self, x: float, y: float) -> "Box":
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def holds(self, other: "Box") -> bool:
        return self.around(other, 0) == self

    def holds_centre_of(self, other: "Box") -> bool:
        """This is how the editor tells a group's nodes."""
        x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
        return self.holds(Box(x, y, x, y))

    def around(self, other: "Box", gap: float = GAP) -> "Box":
        left, top = min(self.left, other.left), min(self.top, other.top)
        return Box(left, top, max(self.right, other.right + gap), max(self.bottom, other.bottom + gap))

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


def settle_all(graph: dict[str, Any], added: Sequence[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    """Finds places for the graph's last nodes, each given with the node whose group it belongs in."""
    taken = [box_of(each) for each in graph["nodes"][: len(graph["nodes"]) - len(added)]]
    groups = [each for each in graph.get("groups") or () if "bounding" in each]
    for node, served in added:
        around = [each for each in groups if _frame_of(each).holds_centre_of(box_of(served))]
        home = min(around, key=lambda each: each["bounding"][2] * each["bounding"][3], default=None)
        obstacles = [*taken, *(_title_of(each) if each in around else _frame_of(each) for each in groups)]
        wanted = box_of(node)
        place = home and _place_in(home, wanted, obstacles)
        place = place or _nearest(wanted, obstacles) or wanted  # in a crowd it stays where it is
        node["pos"] = [place.left, place.top + _TITLE]
        taken.append(place)


def _place_in(group: dict[str, Any], wanted: Box, obstacles: Sequence[Box]) -> Box | None:
    """A full group grows down or to the right, or else up, as long as it takes in nothing else."""
    frame, title = _frame_of(group), _title_of(group)

    def can_grow_to(grown: Box) -> bool:
        return not any(each.touches(grown, 0) and not each.touches(frame, 0) for each in obstacles)

    def fits_if_grown(box: Box) -> bool:
        return box.left >= frame.left and box.top >= frame.top and can_grow_to(frame.around(box))

    place = _nearest(wanted, obstacles, frame.holds) or _nearest(wanted, obstacles, fits_if_grown)
    if place:
        grown = frame.around(place, 0 if frame.holds(place) else GAP)
    else:
        place = wanted.shifted(frame.left + GAP - wanted.left, title.bottom - GAP - wanted.bottom)
        grown = frame.around(place)._replace(top=place.top - GAP - (title.bottom - title.top))
        if not can_grow_to(grown) or any(each != title and each.touches(place, 0) for each in obstacles):
            return None
    if grown != frame:
        group["bounding"] = [grown.left, grown.top, grown.right - grown.left, grown.bottom - grown.top]
    return place


def _frame_of(group: dict[str, Any]) -> Box:
    x, y, width, height = group["bounding"]
    return Box(x, y, x + width, y + height)


def _title_of(group: dict[str, Any]) -> Box:
    frame = _frame_of(group)
    return frame._replace(bottom=frame.top + _TITLE_LINE * group.get("font_size", _GROUP_FONT))


def _nearest(
    wanted: Box, obstacles: Iterable[Box], allows: Callable[[Box], bool] = lambda box: True
) -> Box | None:
    near = [box for box in obstacles if box.touches(wanted, _REACH * _STEP + GAP)]
    for x, y in _offsets():
        moved = wanted.shifted(x, y)
        blocker = next((index for index, box in enumerate(near) if box.touches(moved)), None)
        if blocker is not None:
            near.insert(0, near.pop(blocker))  # likely to be in the way again
        elif allows(moved):
            return moved
    return None


@cache
def _offsets() -> list[tuple[int, int]]:
    """Nearest first. A step sideways counts for less, so that a node stays level with the one it serves."""
    steps = range(-_REACH * _STEP, _REACH * _STEP + 1, _STEP)
    return sorted(product(steps, steps), key=lambda offset: offset[0] ** 2 + 3 * offset[1] ** 2)

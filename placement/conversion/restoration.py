"""What the way back to stock reads of a graph, and what it gives. Neither depends on the graph's format."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .rules import Moved, NewNode, Skipped, Stays
from .shapes import Install

Output = tuple[str, int]  # a node's id, and which of its outputs


@dataclass(frozen=True)
class StagedNode:
    """Any node of the graph that is to be restored."""

    id: str
    class_type: str
    values: Mapping[str, Any]
    links: Mapping[str, Output]
    used_outputs: Set[int]
    promoted: Set[str] = frozenset()  # the widgets that are shown on a subgraph's node
    origin: Any = None

    def is_open(self, name: str) -> bool:
        return name in self.links or name in self.promoted

    def setting(self, name: str, default: Any) -> Any:
        """Reads an input that decides which nodes to make."""
        if self.is_open(name):
            raise Stays(
                f"The {name} of node {self.id} is set from elsewhere. Set it there, and convert again."
            )
        return self.values.get(name, default)

    def taken(self, name: str) -> Moved:
        return Moved(name, self.id)


class Place(NamedTuple):
    """The old nodes that a stock node takes after."""

    heir_of: str | None  # whose id it gets
    looks_of: str


@dataclass
class Restoration:
    places: dict[NewNode, Place] = field(default_factory=dict)
    # Where links from an old output now come from: a new node, or whatever fed an old input.
    outputs: dict[Output, tuple[NewNode, int] | Moved] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Skipped] = field(default_factory=list)  # of what was converted, and is not quite the same

    def give(self, output: Output, new: NewNode, index: int) -> None:
        """Has a new node's output take the place of an old one. A loader goes where its file was chosen."""
        self.outputs[output], old_id = (new, index), output[0]
        moved = (each for each in new.inputs.values() if isinstance(each, Moved))
        looks_of = next((each.node_id for each in moved if each.name == "file"), None) or old_id
        is_taken = any(each.heir_of == old_id for each in self.places.values())
        self.places.setdefault(new, Place(None if is_taken else old_id, looks_of))

    def note(self, node: StagedNode, text: str) -> None:
        self.notes.append(Skipped(node.id, f"{node.class_type}: {text}"))


def stock_node(install: Install, class_type: str, inputs: Mapping[str, Any], origin: Any = None) -> NewNode:
    """Its other inputs are what they were before conversion, or else their defaults."""
    shape = install.shape_of(class_type)
    if shape is None:
        raise Stays(f"This ComfyUI has no {class_type}. Update it, and convert again.")
    required = (name for name in shape.types if name in shape.widgets and name not in shape.optional)
    defaults = {name: shape.widgets[name] for name in required}
    remembered = {name: each for name, each in settings_of(origin, class_type).items() if name in shape.types}
    return NewNode(class_type, {**defaults, **remembered, **inputs})


def was_a(origin: Any, class_type: str) -> bool:
    return isinstance(origin, dict) and origin.get("class_type") == class_type


def settings_of(origin: Any, class_type: str) -> Mapping[str, Any]:
    """Those that the stock node had before it was converted, if it was of that class."""
    settings = origin.get("settings") if was_a(origin, class_type) else None
    return settings if isinstance(settings, dict) else {}

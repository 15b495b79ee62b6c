"""What conversion must know of the ComfyUI that it converts for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# The editor adds this widget after a seed. It is saved with the others, but never sent to the server.
SEED_CONTROL = "control_after_generate"
_WIDGET_TYPES = ("COMBO", "INT", "FLOAT", "STRING", "BOOLEAN")


@dataclass(frozen=True)
class Shape:
    """A node class as the editor draws it. Each mapping is in order."""

    types: Mapping[str, str]  # of all inputs
    widgets: Mapping[str, Any]  # with their defaults
    choices: Mapping[str, Sequence[Any]]
    outputs: Sequence[tuple[str, str]]  # name and type
    optional: Collection[str] = ()

    @classmethod
    def of(cls, node_class: Any) -> "Shape":
        declared = node_class.INPUT_TYPES()
        types, widgets, choices = {}, {}, {}
        for name, (kind, *rest) in {**declared.get("required", {}), **declared.get("optional", {})}.items():
            options = rest[0] if rest else {}
            choices[name] = options.get("options", ()) if isinstance(kind, str) else kind
            types[name] = kind if isinstance(kind, str) else "COMBO"
            if types[name] in _WIDGET_TYPES and not options.get("forceInput"):
                widgets[name] = options.get("default", next(iter(choices[name]), ""))
                if options.get(SEED_CONTROL):
                    widgets[SEED_CONTROL] = "randomize"
        names = getattr(node_class, "RETURN_NAMES", None) or node_class.RETURN_TYPES
        outputs = list(zip(names, node_class.RETURN_TYPES, strict=True))
        return cls(types, widgets, choices, outputs, tuple(declared.get("optional", ())))


@dataclass(frozen=True)
class Install:
    shape_of: Callable[[str], Shape | None]  # None for a class that it lacks
    multiplies_fp8: bool  # on its main device
    # Why a file of that name and folder cannot be staged, where its loader should then stay.
    fault_of: Callable[[str, str], str | None] = lambda name, folder: None
    # The folder that a ModelConfig with that name and folder finds its file in.
    folder_of: Callable[[str, str], str | None] = lambda name, folder: None
    # What `auto` comes to for a Loader of these files, each with its folder and part.
    clip_type_of: Callable[[Sequence[tuple[str, str, str]]], str | None] = lambda files: None

    def shape(self, class_type: str) -> Shape:
        shape = self.shape_of(class_type)
        assert shape is not None
        return shape

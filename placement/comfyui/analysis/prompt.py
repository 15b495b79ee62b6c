"""A graph in ComfyUI's API format, checked so that the rest of the analyzer can trust its form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import nodes

from ...errors import Finding, StagehandError
from ...graph_format import check_api_graph, is_link
from .. import compat

_CONVERSIONS = {"INT": int, "FLOAT": float, "STRING": str, "BOOLEAN": bool}


class Link(NamedTuple):
    node_id: str
    output: int


@dataclass(frozen=True)
class Input:
    type: str
    options: Mapping[str, Any]
    required: bool


@dataclass(frozen=True)
class Node:
    id: str
    class_type: str
    cls: Any
    specs: Mapping[str, Input]
    nesting: Any
    constants: Mapping[str, Any]
    links: Mapping[str, Link]
    faults: tuple[Finding, ...]

    @property
    def is_stock(self) -> bool:
        module = getattr(self.cls, "RELATIVE_PYTHON_MODULE", None) or self.cls.__module__
        return module.split(".")[0] in ("nodes", "comfy_extras")

    @property
    def outputs(self) -> list[str]:
        return [each if isinstance(each, str) else "COMBO" for each in self.cls.RETURN_TYPES]

    @property
    def name(self) -> str:
        return f"{self.class_type} (node {self.id})"

    def call(self, method: str, inputs: dict[str, Any]) -> Any:
        return compat.call_method(self.cls, method, inputs, self.nesting)

    def run(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        result = self.call("execute" if hasattr(self.cls, "define_schema") else self.cls.FUNCTION, inputs)
        return tuple(result["result"] if isinstance(result, dict) else getattr(result, "args", result))


class Prompt:
    def __init__(self, graph: Any) -> None:
        """Raises for what is not a graph at all. Faults inside one are findings."""
        check_api_graph(graph)
        self._graph = graph
        self._classes = {
            node_id: cls
            for node_id, entry in graph.items()
            if (cls := nodes.NODE_CLASS_MAPPINGS.get(entry["class_type"]))
        }
        values = (value for entry in graph.values() for value in entry.get("inputs", {}).values())
        self.links = {Link(*value) for value in values if is_link(value)}
        self._declared: dict[Any, dict[str, Any]] = {}

    def unknown_types(self) -> list[Finding]:
        advice = "Install the pack that has it, or update ComfyUI."
        return [
            Finding(
                "unknown_node", f"This ComfyUI has no node {entry['class_type']!r:.80}. {advice}", node_id
            )
            for node_id, entry in sorted(self._graph.items())
            if node_id not in self._classes
        ]

    def output_ids(self) -> list[str]:
        return _in_order(
            each for each, cls in self._classes.items() if getattr(cls, "OUTPUT_NODE", False) is True
        )

    def ids_of(self, class_type: str) -> list[str]:
        return _in_order(each for each, entry in self._graph.items() if entry["class_type"] == class_type)

    def last_ids(self) -> list[str]:
        """Those that nothing links to, then the rest, which only a cycle leaves unread."""
        linked = {link.node_id for link in self.links}
        return sorted(_in_order(self._classes), key=linked.__contains__)

    def entry(self, node_id: str) -> dict[str, Any]:
        return {"class_type": "", "inputs": {}, **self._graph.get(node_id, {})}

    def has(self, node_id: str) -> bool:
        return node_id in self._classes

    def node(self, node_id: str) -> Node:
        cls, entry = self._classes[node_id], self._graph[node_id]
        given = entry.get("inputs", {})
        if cls not in self._declared:  # some list a folder every time
            self._declared[cls] = cls.INPUT_TYPES()
        declared, nesting = compat.input_specs(cls, self._declared[cls], given)
        specs = {
            name: Input(
                spec[0] if isinstance(spec[0], str) else "COMBO", spec[1] if len(spec) > 1 else {}, required
            )
            for group, required in (("required", True), ("optional", False))
            for name, spec in declared.get(group, {}).items()
        }
        constants, links, faults = {}, {}, []
        checks_itself = hasattr(cls, "VALIDATE_INPUTS") and not hasattr(cls, "define_schema")
        for name in sorted(given.keys() | specs.keys()):
            try:
                if isinstance(given.get(name), list) and (name in specs or is_link(given[name])):
                    links[name] = self._link(given[name])
                elif name in specs and name in given:
                    constants[name] = _constant(given[name], specs[name], checks_itself)
                elif name in specs and specs[name].required:
                    raise StagehandError("is missing. Connect it or give it a value.", "bad_link")
            except StagehandError as error:
                faults.append(Finding(error.code, f"{entry['class_type']}: {name:.40} {error}", node_id))
        return Node(node_id, entry["class_type"], cls, specs, nesting, constants, links, tuple(faults))

    def _link(self, value: list[Any]) -> Link:
        if not is_link(value):
            raise StagehandError('is a list but not a link. Write a link as ["node id", output].', "bad_link")
        source = self._classes.get(value[0])
        if value[0] not in self._graph:
            raise StagehandError(
                f"links to node {value[0]:.40}, which is not there. Connect it again.", "bad_link"
            )
        if source and not 0 <= value[1] < len(source.RETURN_TYPES):
            cause = f"links to output {value[1]} of node {value[0]:.40}, which has no such output."
            raise StagehandError(f"{cause} Connect it again.", "bad_link")
        return Link(*value)


def _in_order(node_ids: Any) -> list[str]:
    return sorted(node_ids, key=lambda node_id: (len(node_id), node_id))


def _constant(value: Any, spec: Input, checks_itself: bool) -> Any:
    """Converted and checked as ComfyUI's validation does it."""
    value = value.get("__value__", value) if isinstance(value, dict) else value
    try:
        value = _CONVERSIONS[spec.type](value) if spec.type in _CONVERSIONS else value
    except (TypeError, ValueError, OverflowError):
        raise StagehandError(f"is {value!r:.40}. Give a number.", "bad_value") from None
    if spec.type in ("INT", "FLOAT") and not checks_itself:
        least, most = spec.options.get("min", -math.inf), spec.options.get("max", math.inf)
        if not least <= value <= most:
            raise StagehandError(f"is {value!s:.40}. Give a number from {least} to {most}.", "bad_value")
    return value

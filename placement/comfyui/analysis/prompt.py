"""A graph in ComfyUI's API format, checked so that the rest of the analyzer can trust its form."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import nodes

from ...errors import Finding, StagehandError
from ...graph_format import check_api_graph, is_link, with_sources
from ...weights.lent import LENT_PATH
from .. import compat
from ..session.state import SESSION

LORA_LOADERS = ("LoraLoader", "LoraLoaderModelOnly")

_CONVERSIONS = {"INT": int, "FLOAT": float, "STRING": str, "BOOLEAN": bool}
_MAX_TITLE = 80
_SEEDS = ("seed", "noise_seed")
_STRENGTHS = ("strength_model", "strength_clip")
_MAX_STRENGTH = 100  # beyond it ComfyUI drops the outputs that need the node, which changes the plan


class NodeLink(NamedTuple):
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
    links: Mapping[str, NodeLink]
    faults: tuple[Finding, ...]
    title: str  # as the editor shows it

    @property
    def is_stock(self) -> bool:
        module = getattr(self.cls, "RELATIVE_PYTHON_MODULE", None) or self.cls.__module__
        return module.split(".")[0] in ("nodes", "comfy_extras")

    @property
    def agrees_to_be_run(self) -> bool:
        """Another pack's node does so with `STAGEHAND_WEIGHTLESS = True`."""
        return bool(getattr(self.cls, "STAGEHAND_WEIGHTLESS", False))

    @property
    def outputs(self) -> list[str]:
        return [each if isinstance(each, str) else "COMBO" for each in self.cls.RETURN_TYPES]

    @property
    def name(self) -> str:
        return f"{self.title} (node {self.id})"

    def call(self, method: str, inputs: dict[str, Any]) -> Any:
        return compat.call_method(self.cls, method, inputs, self.nesting)

    def run(self, inputs: dict[str, Any], through: Callable[[Any], Any] | None = None) -> tuple[Any, ...]:
        return compat.run_node(self.cls, inputs, self.nesting, through)


class Prompt:
    def __init__(self, graph: Any) -> None:
        """Raises for what is not a graph at all. Faults inside one are findings."""
        check_api_graph(graph)
        self._graph = graph
        classes = {key: nodes.NODE_CLASS_MAPPINGS.get(entry["class_type"]) for key, entry in graph.items()}
        self._classes = {node_id: cls for node_id, cls in classes.items() if cls}
        self.links: set[NodeLink] = set()
        self._sources: dict[str, list[str]] = {}
        self._users: dict[str, list[str]] = {}
        for node_id, entry in graph.items():
            for link in (NodeLink(*each) for each in entry.get("inputs", {}).values() if is_link(each)):
                self.links.add(link)
                self._sources.setdefault(node_id, []).append(link.node_id)
                self._users.setdefault(link.node_id, []).append(node_id)
        self._declared: dict[Any, dict[str, Any]] = {}

    def unknown_types(self) -> list[Finding]:
        message = "This ComfyUI has no node {!r:.80}. Install the pack that has it, or update ComfyUI."
        unknown = sorted(self._graph.keys() - self._classes.keys())
        return [
            Finding("unknown_node", message.format(self._graph[key]["class_type"]), key) for key in unknown
        ]

    def output_ids(self) -> list[str]:
        classes = self._classes.items()
        return _in_order(each for each, cls in classes if getattr(cls, "OUTPUT_NODE", False) is True)

    def ids_of(self, class_type: str) -> list[str]:
        return _in_order(each for each, entry in self._graph.items() if entry["class_type"] == class_type)

    def last_ids(self) -> list[str]:
        """The nodes that nothing links to, then the rest, which only a cycle leaves unread."""
        return sorted(_in_order(self._classes), key=self.is_linked_to)

    def is_linked_to(self, node_id: str) -> bool:
        return node_id in self._users

    def sources_of(self, node_ids: Iterable[str]) -> set[str]:
        """Those nodes, and all that lead to them."""
        return reached(node_ids, self._sources)

    def users_of(self, node_ids: Iterable[str]) -> set[str]:
        """Those nodes, and all that they lead to."""
        return reached(node_ids, self._users)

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
        specs = {}
        for group in ("required", "optional"):
            for name, (kind, *options) in declared.get(group, {}).items():
                kind = kind if isinstance(kind, str) else "COMBO"
                specs[name] = Input(kind, options[0] if options else {}, required=group == "required")
        constants, links, faults = {}, {}, []
        meta = entry.get("_meta")
        title = str((isinstance(meta, dict) and meta.get("title")) or entry["class_type"])[:_MAX_TITLE]
        checks_itself = compat.validates_itself(cls)
        for name in sorted(given.keys() | specs.keys()):
            try:
                if isinstance(given.get(name), list) and (name in specs or is_link(given[name])):
                    links[name] = self._link(given[name])
                elif name in specs and name in given:
                    constants[name] = _constant(given[name], specs[name], checks_itself)
                elif name in specs and specs[name].required:
                    raise StagehandError("is missing. Connect it or give it a value.", "bad_link")
            except StagehandError as error:
                faults.append(Finding(error.code, f"{title}: {name:.40} {error}", node_id))
        return Node(node_id, entry["class_type"], cls, specs, nesting, constants, links, tuple(faults), title)

    def _link(self, value: list[Any]) -> NodeLink:
        if not is_link(value):
            raise StagehandError('is a list but not a link. Write a link as ["node id", output].', "bad_link")
        source = self._classes.get(value[0])
        if value[0] not in self._graph:
            cause = f"links to node {value[0]:.40}, which is not there."
            raise StagehandError(f"{cause} Connect it again.", "bad_link")
        if source and not 0 <= value[1] < len(source.RETURN_TYPES):
            cause = f"links to output {value[1]} of node {value[0]:.40}, which has no such output."
            raise StagehandError(f"{cause} Connect it again.", "bad_link")
        return NodeLink(*value)


def reached(node_ids: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    found = set(node_ids)
    waiting = list(found)
    while waiting:
        fresh = set(edges.get(waiting.pop(), ())) - found
        found |= fresh
        waiting += fresh
    return found


def planned_inputs(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A node's inputs as far as a plan depends on them: no seed, and of a LoRA only whether it is on."""
    inputs = dict(entry.get("inputs", {}))
    for name, value in inputs.items():
        if name in _SEEDS and type(value) is int:
            inputs[name] = 0
        elif entry["class_type"] in LORA_LOADERS and name in _STRENGTHS and _is_usual_strength(value):
            inputs[name] = float(value != 0)
    return inputs


def _is_usual_strength(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _MAX_STRENGTH


def upstream_paths(get_node: Callable[[str], Any], node_id: str) -> set[str] | None:
    """The files of the ModelConfig nodes that lead to this node; None if another node supplies a name."""
    paths: set[str] = set()
    for node in with_sources(get_node, node_id):
        if node["class_type"] == "StagehandModelConfig":
            if is_link(name := node["inputs"]["file"]):
                return None
            paths.update(SESSION.folders.matches(name).values())
        elif node["class_type"] == "StagehandManage":
            paths.add(LENT_PATH)
    return paths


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

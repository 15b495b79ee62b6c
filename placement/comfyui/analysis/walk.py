"""Visiting the nodes that a run would execute, in an order that depends on the graph alone."""

import logging
from collections.abc import Generator, Iterable
from typing import Any

from ...errors import Finding
from ...pacing import current_pace
from .node_rules import outputs_of
from .other_packs import chosen_branch
from .prompt import Node, NodeLink, Prompt, reached
from .values import UNKNOWN
from .workload_builder import WorkloadBuilder

log = logging.getLogger(__name__)

# A visit asks for the value behind a link, and says whether the run is sure to need it.
NodeVisit = Generator[tuple[NodeLink, bool], Any, list[Any]]


def walk(prompt: Prompt, builder: WorkloadBuilder, roots: Iterable[str]) -> set[str]:
    """Reads the graph, and returns the nodes that are sure to run. Long chains need its own stack."""
    outputs: dict[str, list[Any]] = {}
    needs: dict[str, list[str]] = {}
    roots = list(roots)
    for root in roots:
        visits: dict[str, NodeVisit] = {} if root in outputs else {root: _visit(builder, prompt.node(root))}
        waiting: dict[str, NodeLink] = {}
        while visits:
            node_id = next(reversed(visits))
            link = waiting.pop(node_id, None)
            try:
                link, is_sure = visits[node_id].send(link and _value(outputs, link))
            except StopIteration as done:
                outputs[node_id] = done.value
                del visits[node_id]
                continue
            waiting[node_id] = link
            if is_sure:
                needs.setdefault(node_id, []).append(link.node_id)
            if link.node_id in visits:
                cause = f"Node {node_id} leads back to itself through node {link.node_id}."
                builder.faults.append(Finding("cycle", f"{cause} Remove a link of that loop.", node_id))
            elif link.node_id not in outputs and prompt.has(link.node_id):
                visits[link.node_id] = _visit(builder, prompt.node(link.node_id))

    return reached(roots, needs)


def _value(outputs: dict[str, list[Any]], link: NodeLink) -> Any:
    return outputs[link.node_id][link.output] if link.node_id in outputs else UNKNOWN


def _visit(builder: WorkloadBuilder, node: Node) -> NodeVisit:
    inputs = dict(node.constants)
    lazy = [name for name in node.links if name in node.specs and node.specs[name].options.get("lazy")]
    for name, link in node.links.items():
        if name not in lazy:
            inputs[name] = yield link, True

    chosen: list[str] = []
    while lazy and (wanted := _wanted(node, {**dict.fromkeys(lazy), **inputs})) != []:
        for name in list(lazy) if wanted is None else wanted:
            inputs[name] = yield node.links[name], wanted is not None
            chosen.append(name)
            lazy.remove(name)

    current_pace().check()
    builder.sign(node, inputs)
    if node.faults:
        builder.faults += node.faults
        return [UNKNOWN] * len(node.outputs)
    if len(chosen) == 1 and _is_switch(node):
        return [inputs[chosen[0]], *[UNKNOWN] * len(node.outputs)]
    return outputs_of(builder, node, inputs)


def _wanted(node: Node, inputs: dict[str, Any]) -> list[str] | None:
    """The lazy inputs that the node asks for next, or None if that depends on the run."""
    if any(value is UNKNOWN for name, value in inputs.items() if not _is_lazy(node, name)):
        return None
    if not (node.is_stock or node.agrees_to_be_run):
        name = chosen_branch(node, inputs)
        return None if name is None else [name] * (name in node.links and inputs[name] is None)
    try:
        asked = node.call("check_lazy_status", inputs)
        names = [each[0] if isinstance(each, tuple) else each for each in asked or ()]
        return [name for name in dict.fromkeys(names) if name in node.links and inputs[name] is None]
    except Exception:
        log.debug("Stagehand: %s did not say which inputs it needs.", node.name, exc_info=True)
        return None


def _is_lazy(node: Node, name: str) -> bool:
    return name in node.specs and bool(node.specs[name].options.get("lazy"))


def _is_switch(node: Node) -> bool:
    return any(word in node.class_type.lower() for word in ("switch", "ifelse"))

"""Builds graphs in ComfyUI's API format."""

from dataclasses import dataclass
from itertools import count
from typing import Any

Link = list[str | int]
Prompt = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Node:
    id: str

    def __getitem__(self, output: int) -> Link:
        return [self.id, output]

    # Without this, unpacking a node would count through its outputs for ever.
    __iter__ = None


class Graph:
    def __init__(self) -> None:
        self.prompt: Prompt = {}

    def add(self, class_type: str, /, **inputs: Any) -> Node:
        """Adds a node. An input is a plain value, `node[n]`, or a node, which stands for its first output."""
        node = Node(next(str(n) for n in count(len(self.prompt) + 1) if str(n) not in self.prompt))
        linked = {name: value[0] if isinstance(value, Node) else value for name, value in inputs.items()}
        self.prompt[node.id] = {"class_type": class_type, "inputs": linked}
        return node

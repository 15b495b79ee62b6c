"""ComfyUI's official workflows, from their installed package."""

import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

# Of a model, unlike those of LoRAs and saved conditioning.
STOCK_LOADER = re.compile(r"(?!Stagehand|Lora|Conditioning)(.*Loader(Simple)?|Load.*Model)")
DIFFUSION_LOADERS = {"UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader"}


def graphs_of(workflow: Any) -> list[Any]:
    return [workflow, *workflow.get("definitions", {}).get("subgraphs", ())]


def nodes_of(workflow: Any) -> list[Any]:
    return [node for graph in graphs_of(workflow) for node in graph["nodes"]]


@cache
def local_templates() -> dict[str, Any]:
    """By name, those that load a diffusion model."""
    paths = sorted((files("comfyui_workflow_templates_json") / "templates").iterdir(), key=str)
    found = {path.name: json.loads(path.read_bytes()) for path in paths if path.name.endswith(".json")}
    workflows = {name: each for name, each in found.items() if isinstance(each, dict) and "nodes" in each}
    return {
        name.removesuffix(".json"): each
        for name, each in workflows.items()
        if any(node["type"] in DIFFUSION_LOADERS for node in nodes_of(each))
    }

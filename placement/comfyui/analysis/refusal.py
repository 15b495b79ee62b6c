"""Which nodes refuse a run at the queue, and in what words. The editor marks each that does."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...errors import MEMORY_CODES, Finding
from ...planning.wording import OVERRIDE
from .prompt import Prompt

# These refuse only for a fault of their own, and the silent ones never.
_SETTINGS = tuple(f"Stagehand{name}" for name in ("VRAMConfig", "ModelConfig", "Policy"))
_SILENT = tuple(f"Stagehand{name}" for name in ("MergeModelConfigs", "VRAMLimit", "Release", "SelfCheck"))
# ComfyUI drops a validator's message if the request leaves out the input that the validator names.
_OPTIONAL = {
    "StagehandPolicy": "primary_device",
    "StagehandVAEDecode": "device",
    "StagehandVAEEncode": "device",
}


def refusals_by_node(prompt: Prompt, needed: Collection[str], blockers: Sequence[Finding]) -> dict[str, str]:
    """Each blocker is told at its own node, or at the nearest that can refuse. What follows falls with it."""
    classes = {name: prompt.entry(name)["class_type"] for name in sorted(needed, key=lambda n: (len(n), n))}
    able = [name for name in classes if _can_refuse(prompt.entry(name))]
    working = [name for name in able if classes[name] not in _SETTINGS]
    lines: dict[str, list[str]] = {}
    for blocker in {each.message: each for each in reversed(blockers)}.values():
        at = str(blocker.node_id)
        near = prompt.sources_of([at]) | prompt.users_of([at])
        teller = at if at in able else min(working, key=lambda name: name not in near, default=None)
        if teller:
            lines.setdefault(teller, []).insert(0, ("" if teller == at else f"Node {at}: ") + blocker.message)
    override = f" {OVERRIDE}" * all(each.code in MEMORY_CODES for each in blockers)
    refusals = {name: "\n".join(own) + override for name, own in lines.items()}
    if refusals:
        pointer = f"Stagehand refuses the run, for the reasons given at node {next(iter(refusals))}."
        refusals |= dict.fromkeys(_for_other_outputs(prompt, working, list(refusals)), pointer)
    return refusals


def _can_refuse(entry: dict[str, Any]) -> bool:
    class_type = entry["class_type"]
    is_heard = class_type not in _OPTIONAL or _OPTIONAL[class_type] in entry["inputs"]
    return class_type.startswith("Stagehand") and class_type not in _SILENT and is_heard


def _for_other_outputs(prompt: Prompt, able: Sequence[str], refusing: list[str]) -> Iterator[str]:
    """The plan is for the whole run, so no part of it that uses Stagehand may go ahead alone."""
    fallen = prompt.users_of(refusing)
    for output in prompt.output_ids():
        sources = set() if output in fallen else prompt.sources_of([output])
        if name := next((each for each in able if each in sources), None):
            fallen |= prompt.users_of([name])
            yield name


def with_card_names(message: str, request: dict[str, Any]) -> str:
    """Adds the name that the editor saved for a card of another machine."""
    try:
        workflow = request["extra_data"]["extra_pnginfo"]["workflow"]
        graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", ())]
        saved = (node["properties"].get("card_names", {}) for graph in graphs for node in graph["nodes"])
        names = {uuid: name for each in saved for uuid, name in each.items() if uuid != name}
    except (LookupError, TypeError, AttributeError):  # only the editor sends one
        return message
    for uuid, name in names.items():
        message = message.replace(f" is {uuid},", f" is {name!s:.80} ({uuid}),")
    return message

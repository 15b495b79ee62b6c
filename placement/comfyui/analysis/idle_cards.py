"""The changes to a graph that would put an idle card to work. advice.py tries them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...config import Role
from ...devices.machine import Machine
from ...planning.plan import Change, Plan
from ...policy import Mode
from .prompt import Prompt
from .remedies import Remedy

_POLICY = "StagehandPolicy"
_LAST_BITS = ", which can move the picture's last bits"


def policy_changes(prompt: Prompt, plan: Plan) -> Iterator[Remedy]:
    """The mildest first. A Policy that names one device, or a way to share, is the user's choice."""
    models = (each.footprint for each in plan.components if each.footprint.managed)
    loaders = (prompt.node(each.node_id) for each in models if each.role == Role.DIFFUSION.value)
    loader = next((each for each in loaders if "policy" in each.specs), None)
    if loader is None or len(plan.machine.cards) < 2 or plan.machine.main.type != "cuda":
        return
    for policy in map(prompt.node, prompt.ids_of(_POLICY)):
        if policy.constants.get("mode") in (Mode.AUTO.value, Mode.MANUAL.value):
            change = Change(policy.id, "mode", Mode.PARALLEL.value)
            yield Remedy(f"set mode to parallel in {policy.name}{_LAST_BITS}", (change,))
        return
    new_id = f"{loader.id}.policy"
    for mode, remark in ((Mode.AUTO, ""), (Mode.PARALLEL, _LAST_BITS)):
        changes = Change(new_id, "mode", mode.value, _POLICY), Change(loader.id, "policy", [new_id, 0])
        yield Remedy(f"connect a Policy with mode {mode.value} to {loader.name}{remark}", changes)


def with_all_cards_shown(machine: Machine) -> Machine:
    first = 1 + max(device.index for device in machine.visible)
    cards = (
        card if card.device else replace(card, device=torch.device("cuda", first + number))
        for number, card in enumerate(machine.cards)
    )
    return replace(machine, cards=tuple(cards))

"""Keeping a run's conditions on the card. ComfyUI uploads them anew for each step.

That upload queues behind the next step's streamed weights. The host waits for it, and only then sets the step
up, with the arena full and the bus idle.
"""

from typing import Any, NamedTuple

import torch
from comfy.conds import CONDCrossAttn, CONDRegular

from ..estimate.sampling import MAX_KEPT_CONDITION_BYTES

Conditions = list[list[dict[str, Any]] | None]  # as a step gets them


class _KeptCondition(NamedTuple):
    in_ram: torch.Tensor
    on_card: torch.Tensor


class CardConditions:
    """For one sampling run. Nodes and models may edit a condition in place, so neither gets a kept tensor."""

    def __init__(self) -> None:
        self._kept: list[_KeptCondition] = []

    def on(self, card: torch.device, conds: Conditions) -> Conditions:
        """The same conditions, with tensors from the card if they are small enough to stay there."""
        tables = [cond["model_conds"] for each in conds for cond in each or ()]
        # ComfyUI batches conditions that share a device, so all of one name move or none does.
        staying = {name for table in tables for name, each in table.items() if not _can_move(each)}
        moving = [each for table in tables for name, each in table.items() if name not in staying]
        if sum(each.cond.nbytes for each in moving) > MAX_KEPT_CONDITION_BYTES:
            return conds
        pairs = zip(moving, self._kept_for([each.cond for each in moving], card), strict=True)
        moved = {id(each): each._copy_with(kept.on_card.clone()) for each, kept in pairs}

        def on_card(cond: dict[str, Any]) -> dict[str, Any]:
            table = {name: moved.get(id(each), each) for name, each in cond["model_conds"].items()}
            return {**cond, "model_conds": table}

        return [each and list(map(on_card, each)) for each in conds]

    def forget(self) -> None:
        self._kept = []

    def _kept_for(self, tensors: list[torch.Tensor], card: torch.device) -> list[_KeptCondition]:
        found = [next((kept for kept in self._kept if _is_same(kept.in_ram, each)), None) for each in tensors]
        self.forget()  # the outdated ones go before new ones come
        pairs = zip(found, tensors, strict=True)
        self._kept = [kept or _KeptCondition(each.clone(), each.to(card)) for kept, each in pairs]
        return self._kept


def _can_move(condition: Any) -> bool:
    is_batched = type(condition) in (CONDRegular, CONDCrossAttn)
    return is_batched and type(condition.cond) is torch.Tensor and condition.cond.is_cpu


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)

"""One slice: the parts of all expressions that it needs, and the program that computes them."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .boxes import Box, contains, merged, part_of, shape_of
from .expression import CannotSlice, Expression, Needs, Rule
from .leaves import InStrips

Demand = dict[Expression, dict[Box, Needs]]  # the latest expression first


def demand_of(targets: Sequence[Expression], box: Box) -> Demand:
    asked = {target: [box] for target in targets}
    waiting = [(-target.serial, target) for target in asked]
    heapq.heapify(waiting)
    demand: Demand = {}
    while waiting:
        _, expression = heapq.heappop(waiting)
        rule, boxes = expression.rule, asked.pop(expression)
        boxes = [rule.widened(each) for each in boxes]
        if len(boxes) > 1:
            boxes = [rule.widened(each) for each in merged(boxes)]
        demand[expression] = parts = {each: rule.needs(each) for each in boxes}
        for needs in parts.values():
            for position, needed in needs:
                if (operand := expression.operands[position]) not in asked:
                    asked[operand] = []
                    heapq.heappush(waiting, (-operand.serial, operand))
                asked[operand].append(needed)
    return demand


class _Step(NamedTuple):
    rule: Rule
    box: Box
    inputs: list[tuple[int, Box]]  # parts of the results of earlier steps


class Program:
    """It holds no expression. So a stored one that only the targets needed goes strip by strip, as the
    programs that read it finish, and the targets take its place."""

    def __init__(self, targets: Sequence[Expression], box: Box) -> None:
        self._steps: list[_Step] = []
        numbers: dict[Expression, list[int]] = {}

        def find(expression: Expression, part: Box) -> tuple[int, Box]:
            return next(n for n in numbers[expression] if contains(self._steps[n].box, part)), part

        for expression, parts in reversed(demand_of(targets, box).items()):
            rule = expression.rule
            for part, needs in parts.items():
                inputs = [find(expression.operands[position], needed) for position, needed in needs]
                numbers.setdefault(expression, []).append(len(self._steps))
                self._steps.append(
                    _Step(rule.around(part) if isinstance(rule, InStrips) else rule, part, inputs)
                )
        self._outputs = [find(target, box) for target in targets]

    @property
    def rules(self) -> list[Rule]:
        return [step.rule for step in self._steps]

    def send_for_strips(self) -> None:
        """Must come before `run`, and may come long before."""
        for rule in self.rules:
            if isinstance(rule, InStrips):
                rule.send_for()

    def run(self) -> list[torch.Tensor]:
        steps = self._steps
        last_uses = {source: number for number, step in enumerate(steps) for source, _ in step.inputs}
        last_uses |= {source: len(steps) for source, _ in self._outputs}
        live: dict[int, torch.Tensor] = {}

        def parts(wanted: list[tuple[int, Box]]) -> list[torch.Tensor]:
            return [part_of(live[source], steps[source].box, part) for source, part in wanted]

        for number, (rule, box, inputs) in enumerate(steps):
            live[number] = rule.compute(box, parts(inputs))
            if live[number].shape != shape_of(box):
                raise CannotSlice("a layer or kernel gives a slice another shape than the whole would have")
            for source, _ in inputs:
                if last_uses[source] == number:
                    live.pop(source, None)
        return parts(self._outputs)

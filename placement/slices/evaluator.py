"""Deciding which expressions get their values, and computing those slice by slice."""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from .boxes import Box, part_of, shape_of, volume, whole_box
from .cutting import choose_cut
from .demand import Program
from .expression import Expression, upstream
from .layer_calls import LayerCall
from .leaves import InStrips, Strip, tensor_of
from .part_rules import broadcast
from .shelf import Shelf

_MAX_RECOMPUTED_LAYERS = 3  # an embedding


@dataclass(frozen=True)
class Slices:
    count: int  # for each item of the batch
    in_ram: bool = False  # where the hidden state waits
    head_groups: int = 1  # above 1, queries, keys and values wait there too


class Caller:
    """What the evaluator needs from its caller."""

    is_rehearsal = False  # only the first and last slices run, which is enough to measure a pass

    def hold(self, layer: str) -> None:
        """The layer is about to be called for each slice, and should keep its weights until `let_go`."""

    def let_go(self, layer: str) -> None:
        pass

    def phase(self, slices: int) -> AbstractContextManager[object]:
        """Around all slices of one result."""
        return nullcontext()

    def standing_for(self, slices: float) -> AbstractContextManager[object]:
        """Around the last slice of a rehearsal, whose work counts for those that were left out."""
        return nullcontext()


class Evaluator:
    def __init__(self, slices: Slices, device: torch.device, caller: Caller, shelf: Shelf | None) -> None:
        self.slices, self.device = slices, device
        self.state_values = 0  # of the hidden state, once the pass has shown it
        self.last_layer = ""  # that the model has called
        self.obstacles: dict[str, str] = {}  # what needed a large tensor whole, and after which layer
        self._caller, self._shelf = caller, shelf
        self._held: dict[str, weakref.WeakSet[LayerCall]] = {}

    def has(self, device: torch.device) -> bool:
        """Whether it computes there. A model that is split does so on several cards."""
        return device.type == self.device.type

    def is_large(self, expression: Expression) -> bool:
        return 0 < self.state_values < 2 * expression.numel

    def note_obstacle(self, what: str, needed: Iterable[Expression]) -> None:
        if any(map(self.is_large, needed)):
            self.obstacles.setdefault(what, self.last_layer)

    def settle(self, live: set[Expression]) -> None:
        """Stores those of the model's tensors that are better kept than computed again.

        After a block that is its output, which keeps the block's input, keys and values alive.
        """
        while due := [each for each in live if each.is_pending and _is_due(each, live)]:
            oldest = min(due, key=lambda each: each.serial)
            self.store([each for each in due if each.shape == oldest.shape])

    def whole(self, expressions: Sequence[Expression]) -> list[Expression]:
        """The same values, each in one piece on the compute device."""
        targets = [
            each if each.is_pending or tensor_of(each) is not None else broadcast(each, each.shape)
            for each in expressions
        ]
        self.store(targets, in_one_piece=True)
        # One may have been stored in strips for the sake of another.
        return targets if all(tensor_of(each) is not None for each in targets) else self.whole(targets)

    def store(self, expressions: Sequence[Expression], in_one_piece: bool = False) -> None:
        while pending := [each for each in dict.fromkeys(expressions) if each.is_pending]:
            targets = [each for each in pending if each.shape == pending[0].shape]
            cut = choose_cut(targets, self.slices.count, self.state_values or targets[0].numel)
            if cut.shared:
                self.note_obstacle("an operation across tokens", [cut.shared])
                self.store([cut.shared], in_one_piece=True)
                continue
            self._let_go_of_finished()
            # The model may be under autocast by now, which it was not when these were recorded.
            with self._caller.phase(len(cut.boxes)), torch.autocast(self.device.type, enabled=False):
                self._compute(targets, cut.boxes, in_one_piece)
            self._let_go_of_finished()

    def close(self) -> None:
        """Ends the pass. What is computed later holds no layer."""
        if self._shelf:
            self._shelf.end_pass()
        for layer in self._held:
            self._caller.let_go(layer)
        self._held, self._caller, self._shelf = {}, Caller(), None

    def _compute(self, targets: list[Expression], boxes: list[Box], in_one_piece: bool) -> None:
        skipped = boxes[1:-1] if self._caller.is_rehearsal else []
        programs = deque(
            (box, Program(targets, box)) for box in ([boxes[0], boxes[-1]] if skipped else boxes)
        )
        self._hold_layers(program for _, program in programs)
        results = [InStrips() for _ in targets]
        for target, result in zip(targets, results, strict=True):
            target.rule, target.operands = result, ()
        everything = whole_box(targets[0].shape)
        wholes: list[torch.Tensor] = []

        def run(box: Box, program: Program) -> None:
            for number, piece in enumerate(program.run()):
                if in_one_piece:
                    if len(wholes) == number:  # on the card that computes it, in a model that has several
                        wholes.append(piece.new_empty(shape_of(everything), dtype=targets[number].dtype))
                    part_of(wholes[number], everything, box).copy_(piece)
                else:
                    results[number].strips.append((box, self._strip(piece)))
            if self._shelf:
                self._shelf.end_slice()

        programs[0][1].send_for_strips()
        while programs:
            if len(programs) > 1:
                programs[1][1].send_for_strips()
            elif skipped:
                for target, result in zip(targets, () if in_one_piece else results, strict=False):
                    result.strips += [(box, self._unfilled_strip(box, target.dtype)) for box in skipped]
                with self._caller.standing_for(_share(boxes[1:], boxes[-1])):
                    run(*programs.popleft())
                break
            run(*programs.popleft())
        for result, whole in zip(results, wholes, strict=False):
            result.strips.append((everything, whole))

    def _strip(self, piece: torch.Tensor) -> Strip:
        # A copy, since a piece may be a view of something larger, or of a tensor that the model writes to.
        copy = piece.clone(memory_format=torch.contiguous_format)
        return self._shelf.put(copy) if self._shelf else copy

    def _unfilled_strip(self, box: Box, dtype: torch.dtype) -> Strip:
        return self._shelf.reserve(shape_of(box), dtype) if self._shelf else self._empty(box, dtype)

    def _empty(self, box: Box, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape_of(box), dtype=dtype, device=self.device)

    def _hold_layers(self, programs: Iterable[Program]) -> None:
        for call in (rule for program in programs for rule in program.rules if isinstance(rule, LayerCall)):
            if call.layer.name not in self._held:
                self._held[call.layer.name] = weakref.WeakSet()
                self._caller.hold(call.layer.name)
            self._held[call.layer.name].add(call)

    def _let_go_of_finished(self) -> None:
        """A layer is finished when no expression is left that would call it."""
        for layer in [layer for layer, calls in self._held.items() if not calls]:
            del self._held[layer]
            self._caller.let_go(layer)


def latest_layer_call(expressions: Iterable[Expression]) -> Expression | None:
    calls = (each for each in upstream(expressions) if isinstance(each.rule, LayerCall))
    return max(calls, key=lambda each: each.serial, default=None)


def _is_due(root: Expression, live: set[Expression]) -> bool:
    own = list(upstream([root], live))
    kept_values = sum(each.numel for each in own if isinstance(each.rule, InStrips))
    layers = sum(isinstance(each.rule, LayerCall) for each in own)
    return 2 * kept_values >= root.numel or layers > _MAX_RECOMPUTED_LAYERS


def _share(boxes: Sequence[Box], one: Box) -> float:
    return sum(volume(box) for box in boxes) / volume(one)

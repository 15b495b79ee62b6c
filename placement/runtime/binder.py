"""Putting real weights into each module for its call, and placeholders back afterwards."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..errors import StagehandError
from ..planning.stage_plan import StagePlan
from ..planning.visits import visits_of
from .cast_buffer import CastBuffer
from .forms import leaves
from .layer import Layer
from .ledger import MemoryBackend
from .loans import Loans
from .order import LayerOrder
from .slot import Slot
from .stopwatch import Stopwatch
from .stream import Stream


class Binder:
    """Hooks every module that owns weights. Blocks would not do: some models call a block's children
    without calling the block."""

    def __init__(
        self,
        layers: list[Layer],
        open_stream: Callable[[LayerOrder], Stream | None],
        backend: MemoryBackend,
        is_in_pass: Callable[[], bool],
    ) -> None:
        self._is_in_pass = is_in_pass
        self._outside_forward = backend.outside_forward
        self.stopwatch = Stopwatch()
        self.stalled_s = 0.0  # that this thread has waited for the stream
        self._stream: Stream | None = None
        self._cast_buffer = CastBuffer()
        self._layers = layers
        self._open_stream = open_stream
        self._opened = False
        self._order = LayerOrder([layer.name for layer in layers if layer.borrows])
        self._hooks: dict[Layer, list[RemovableHandle]] = {}
        self._depth: dict[Layer, int] = {}
        # What layers compute with, for as long as their visit lasts.
        self._visiting: dict[Layer, dict[Slot, torch.Tensor]] = {}
        self._held: set[Layer] = set()
        self._loans = Loans()
        self._last_taken: Layer | None = None  # since the last call
        self._is_preparing = self._sees_every_call = False
        self._is_at_rest = False  # every layer is unbound and hooked
        self._layer_of = {slot: layer for layer in layers for slot in layer.all_slots}
        for slot in self._layer_of:
            slot.taker = weakref.ref(self)
        self.unbind_all()

    def follow(self, plan: StagePlan) -> None:
        self._cast_buffer = CastBuffer(plan.cast_buffer_bytes)
        self._order.open_visits = plan.open_visits
        if calls := plan.working.calls:
            borrowers = {layer.name for layer in self._layers if layer.borrows}
            self._order.expect(visits_of(calls, borrowers, plan.open_visits))

    def buffer_bytes(self, device: torch.device) -> int:
        arena = self._stream.size_bytes if self._stream and self._stream.device == device else 0
        return arena + self._cast_buffer.bytes_on(device)

    def bind_resident(self) -> None:
        """Binds and unhooks the layers that need no work per call, as in a stock model."""
        self._sees_every_call = self._is_at_rest = False
        for layer in self._layers:
            slots = layer.slots
            is_ready = all(slot.ready or (layer.fixture and not slot.overlay) for slot in slots)
            if is_ready and not self._cast_buffer.widens(layer):
                self._unhook(layer)
                for slot in slots:
                    slot.bind(slot.value())

    @contextmanager
    def called(self, layer: Layer) -> Iterator[None]:
        """Binds a layer for code that does its work without calling its module."""
        self._enter(layer, ())
        yield
        self._leave(layer, ())

    @torch.compiler.disable
    def take(self, slot: Slot, index: int) -> torch.Tensor | None:
        """Gives a fused kernel one tensor of a weight, in a visit like that of a call."""
        if self._is_preparing or not self._is_in_pass():
            return None
        layer = self._layer_of[slot]
        with self._outside_forward():
            if not (layer.borrows and slot.managed) or slot.is_edited:
                return slot.read(index, slot.device)
            if layer is not self._last_taken or layer not in self._visiting:
                self._visit(layer, layer.slots, ())
            self._last_taken = layer
            return self._loans.lend(layer, leaves(self._visiting[layer][slot])[index])

    def keep_for_pointer(self, values: torch.Tensor) -> bool:
        """Until a linear or convolution layer has been called, and the next visit begins."""
        if not self._is_in_pass():
            self._is_at_rest = False  # the placeholder keeps the values until it is unbound
            return False
        self._loans.keep_for_pointer(values)
        if not self._sees_every_call:
            self._sees_every_call = True
            for layer in self._layers:
                if layer.borrows and layer not in self._hooks:
                    self.unbind(layer)
        return True

    def hold(self, layer: Layer) -> None:
        """Makes the layer's next visit last until `let_go`."""
        self._held.add(layer)

    def let_go(self, layer: Layer) -> None:
        self._held.discard(layer)
        self._end_visit(layer)

    def forget_values(self) -> None:
        """Ends every visit, for when patches change between the calls of one."""
        for layer in list(self._visiting):
            self._end_visit(layer)

    def unbind(self, layer: Layer) -> None:
        for slot in layer.all_slots:
            slot.unbind()
        if layer not in self._hooks:
            self._hook(layer)

    def unbind_all(self) -> None:
        """Unbinds every layer and closes the stream, also after a cancel has skipped torch's hooks."""
        self._depth.clear()
        self._held.clear()
        for layer in () if self._is_at_rest else self._layers:
            self.unbind(layer)
        self._is_at_rest = True
        self._close_buffers()
        self._visiting.clear()
        self._loans, self._last_taken = Loans(), None
        self.stopwatch.collect()

    def close(self) -> None:
        """Leaves its layers unbound and unhooked, for another binder."""
        self.unbind_all()
        self._is_at_rest = False
        for layer in self._layers:
            self._unhook(layer)

    def _enter(self, layer: Layer, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Returns the call's arguments if they are to change."""
        self._is_at_rest = False
        self._depth[layer] = self._depth.get(layer, 0) + 1
        if self._depth[layer] > 1:
            return None
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args):
            raise StagehandError(
                f"{layer.file.title} comes from a Stagehand Loader, which cannot train: a layer's "
                "weights are gone before the backward pass. Load this model with a stock loader."
            )
        slots = layer.slots
        if layer.borrows:
            self._visit(layer, slots, args)
            for slot, value in self._visiting[layer].items():
                slot.bind(value)
            self._last_taken = None
            self._loans.expire_pointers()
        elif args and (table := layer.table()):
            with self.stopwatch.timing(table.device):
                wanted, positions = args[0].unique(return_inverse=True)
                table.bind(table.rows(wanted))
            return positions, *args[1:]
        else:
            with self._timing(slots):
                for slot in slots:
                    slot.bind(slot.value())
        return None

    def _timing(self, slots: list[Slot]) -> AbstractContextManager[None]:
        waiting = next((slot for slot in slots if not slot.ready), None)
        return self.stopwatch.timing(waiting.device) if waiting else nullcontext()

    def _visit(self, layer: Layer, slots: list[Slot], args: tuple[Any, ...]) -> None:
        """Begins a visit to the layer, or goes on with one, and ends those that are over."""
        self._loans.drop_expired()
        if layer not in self._held or layer not in self._visiting:
            self._order.ran(layer.name, layer.is_bank)
        for other in list(self._visiting):
            is_over = not (other is layer or self._depth.get(other) or self._stays(other))
            if is_over or (other is layer and any(slot.is_edited for slot in slots)):
                self._end_visit(other)
        if layer not in self._visiting:
            self._is_preparing = True
            try:
                with self._timing(slots):
                    self._visiting[layer] = self._prepared(layer, args)
            finally:
                self._is_preparing = False

    def _prepared(self, layer: Layer, args: tuple[Any, ...]) -> dict[Slot, torch.Tensor]:
        if not self._opened:
            self._stream, self._opened = self._open_stream(self._order), True
        start_s = time.perf_counter()
        fetched = self._stream.acquire(layer.name) if self._stream else {}
        self.stalled_s += time.perf_counter() - start_s
        fetched = {slot: values for slot, values in fetched.items() if not slot.is_edited}
        return self._cast_buffer.values(layer, fetched, args)

    def _leave(self, layer: Layer, args: tuple[Any, ...]) -> None:
        self._depth[layer] = max(0, self._depth.get(layer, 0) - 1)
        if not self._depth[layer]:
            self.unbind(layer)
            if not (layer in self._visiting and self._stays(layer)):
                self._end_visit(layer)

    def _stays(self, layer: Layer) -> bool:
        return layer in self._held or self._order.will_repeat(layer.name) or self._loans.is_out(layer)

    def _end_visit(self, layer: Layer) -> None:
        if self._loans.is_out(layer):
            self._close_buffers()  # the borrower keeps the old ones, and later layers get new ones
        self._loans.forget(layer)
        self._visiting.pop(layer, None)
        if self._stream:
            self._stream.release(layer.name)
        self._cast_buffer.release(layer)

    def _close_buffers(self) -> None:
        self._cast_buffer.close()
        stream, self._stream, self._opened = self._stream, None, False
        if stream:
            stream.close()

    def _hook(self, layer: Layer) -> None:
        module = layer.module()
        if module is None:
            return
        # Weak, so that there is no cycle and a deep copy of the module does not copy the engine.
        targets = weakref.ref(self), weakref.ref(layer)
        self._hooks[layer] = [
            module.register_forward_pre_hook(partial(_on_call, Binder._enter, *targets), prepend=True),
            module.register_forward_hook(partial(_on_call, Binder._leave, *targets), always_call=True),
        ]

    def _unhook(self, layer: Layer) -> None:
        for handle in self._hooks.pop(layer, ()):
            handle.remove()


def is_binding_hook(hook: Any) -> bool:
    return isinstance(hook, partial) and hook.func is _on_call


@torch.compiler.disable  # traced, it would hand one layer's weights to another
def _on_call(
    step: Callable[[Binder, Layer, tuple[Any, ...]], Any],
    binder_ref: weakref.ref[Binder],
    layer_ref: weakref.ref[Layer],
    module: torch.nn.Module,
    args: tuple[Any, ...],
    output: Any = None,
) -> Any:
    binder, layer = binder_ref(), layer_ref()
    # A deep copy of the module inherits the hooks, but has real weights of its own.
    if binder and layer and module is layer.module():
        with binder._outside_forward():
            return step(binder, layer, args)
    return None

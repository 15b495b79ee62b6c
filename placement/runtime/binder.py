"""Putting real weights into each module for its call, and placeholders back afterwards."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..errors import StagehandError
from .layer import Layer
from .ledger import Machine
from .order import LayerOrder
from .stream import Stream


class Binder:
    """Hooks every module that owns weights. Blocks would not do: some models call a block's children
    without calling the block."""

    def __init__(
        self, layers: list[Layer], open_stream: Callable[[LayerOrder], Stream | None], machine: Machine
    ) -> None:
        self._outside_forward = machine.outside_forward
        self.stream: Stream | None = None
        self._layers = layers
        self._open_stream = open_stream
        self._opened = False
        self._order = LayerOrder([layer.name for layer in layers if layer.borrows])
        self._hooks: dict[Layer, list[RemovableHandle]] = {}
        self._depth: dict[Layer, int] = {}
        self.unbind_all()

    def bind_resident(self) -> None:
        """For a long run: layers that need no work per call stay bound and unhooked, as in a stock model."""
        for layer in self._layers:
            slots = layer.slots
            if all(slot.ready or (layer.fixture and not slot.overlay) for slot in slots):
                self._unhook(layer)
                for slot in slots:
                    slot.bind(slot.value())

    def unbind(self, layer: Layer) -> None:
        for slot in layer.all_slots:
            slot.unbind()
        if layer not in self._hooks:
            self._hook(layer)

    def unbind_all(self) -> None:
        """Also mends what a cancel left: ComfyUI's is a BaseException, which skips torch's closing hooks."""
        self._depth.clear()
        for layer in self._layers:
            self.unbind(layer)
        stream, self.stream, self._opened = self.stream, None, False
        if stream:
            stream.close()

    def _enter(self, layer: Layer, args: tuple[Any, ...]) -> None:
        self._depth[layer] = self._depth.get(layer, 0) + 1
        if self._depth[layer] > 1:
            return
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args):
            raise StagehandError(
                f"{layer.component.title} comes from a Stagehand Loader, which cannot train: a layer's "
                "weights are gone before the backward pass. Load this model with a stock loader."
            )
        fetched = {}
        if layer.borrows:
            self._order.ran(layer.name)
            if not self._opened:
                self.stream, self._opened = self._open_stream(self._order), True
            if self.stream:
                fetched = self.stream.acquire(layer)
        for slot in layer.slots:
            slot.bind(slot.value(fetched.get(slot)))

    def _leave(self, layer: Layer) -> None:
        self._depth[layer] = max(0, self._depth.get(layer, 0) - 1)
        if not self._depth[layer]:
            self.unbind(layer)
            if self.stream:
                self.stream.release(layer)

    def _hook(self, layer: Layer) -> None:
        module = layer.module()
        if module is None:
            return
        owner = weakref.ref(self)

        # A deep copy of the module inherits these hooks, but has real weights of its own.
        def before(called: torch.nn.Module, args: tuple[Any, ...]) -> None:
            if called is layer.module() and (binder := owner()):
                with binder._outside_forward():
                    binder._enter(layer, args)

        def after(called: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
            if called is layer.module() and (binder := owner()):
                with binder._outside_forward():
                    binder._leave(layer)

        self._hooks[layer] = [
            module.register_forward_pre_hook(before, prepend=True),
            module.register_forward_hook(after, always_call=True),
        ]

    def _unhook(self, layer: Layer) -> None:
        for handle in self._hooks.pop(layer, ()):
            handle.remove()

"""The working memory of one pass of a model, layer by layer."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from ..measures import Call, Peak
from .kernels import Kernels
from .outline import outline
from .weightless import TooLong, Weightless

MAX_OPERATIONS = 300_000
_MAX_ATTENTION_OPERATIONS = 800
_BETWEEN_LAYERS = "<between layers>"
_ATTENTION = "<attention>"


@dataclass(frozen=True)
class Trace:
    peak: Peak
    layers: Mapping[str, Peak]
    least_bytes: int  # the peak outside attention, which ComfyUI can cut into smaller pieces
    result: Hashable  # its outline
    spans: Mapping[str, Peak]  # the peak from each layer's start to the next one's
    calls: Sequence[Call]


class Tracer:
    def __init__(self, kernels: Kernels) -> None:
        self.on_gpu = kernels is not Kernels.CPU
        self.mode = Weightless(MAX_OPERATIONS, kernels)
        self._calls = [Call(_BETWEEN_LAYERS)]
        self._peaks: dict[str, Peak] = {}
        self._spans: dict[str, Peak] = {}
        self._running = [_BETWEEN_LAYERS]
        self._attention_bytes: dict[Hashable, int] = {}
        self._held: set[str] = set()
        self._operations = 0
        self.repeats = 1.0  # how many times the work that is under way counts

    def run(self, layers: Mapping[str, torch.nn.Module], one_pass: Callable[[], Any]) -> Trace:
        with ExitStack() as hooks, self.mode.on():
            for name, module in layers.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(self._leave))
            result = outline(one_pass())
            self._note_peak()
        peaks = self._peaks
        peak = reduce(Peak.or_more, peaks.values())
        least = max(each.tensor_bytes for name, each in peaks.items() if name != _ATTENTION)
        of_layers = {name: peaks[name] for name in peaks if name in layers}
        return Trace(peak, of_layers, least, result, self._spans, tuple(self._calls))

    def attention(
        self, live: Callable[..., Any], fused: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Traces attention: fused on a GPU, and on the CPU by the first few chunks of `live`."""
        if self.on_gpu:
            return fused(*args, **kwargs)
        mode, key = self.mode, outline(args)
        with self._during(_ATTENTION):
            if key not in self._attention_bytes:
                left, mode.operations_left = mode.operations_left, _MAX_ATTENTION_OPERATIONS
                before, unfinished, arithmetic = mode.live_bytes, 0, mode.arithmetic
                try:
                    live(*args, **kwargs)
                except TooLong:
                    unfinished = 2 * args[0].numel() * args[0].itemsize  # the chunks, and their joined copy
                mode.operations_left, mode.arithmetic = left, arithmetic
                self._attention_bytes[key] = mode.take_peak().tensor_bytes - before + unfinished
            mode.note_peak(self._attention_bytes[key])
            return fused(*args, **kwargs)

    @property
    def operations(self) -> int:
        """Those of the pass so far."""
        self._note_peak()
        return self._operations

    def hold(self, layer: str) -> None:
        self._held.add(layer)

    def let_go(self, layer: str) -> None:
        self._held.remove(layer)
        self._note_peak()
        self._calls.append(Call(layer))

    @contextmanager
    def repeated(self, times: float) -> Iterator[None]:
        self._note_peak()
        self.repeats = times
        yield
        self._note_peak()
        self.repeats = 1.0

    @contextmanager
    def _during(self, name: str) -> Iterator[None]:
        self._enter(name)
        yield
        self._leave()

    def _enter(self, name: str, *hook_arguments: Any) -> None:
        self._note_peak()
        self._running.append(name)
        if name != _ATTENTION:
            self._calls.append(Call(name, holds=name in self._held))

    def _leave(self, *hook_arguments: Any) -> None:
        self._note_peak()
        self._running.pop()

    def _note_peak(self) -> None:
        peak, name = self.mode.take_peak(), self._running[-1]
        self._peaks[name] = peak.or_more(self._peaks.get(name, peak))
        layer, own, after, holds = self._calls[-1]
        self._spans[layer] = peak.or_more(self._spans.get(layer, peak))
        done, self.mode.arithmetic = int(self.mode.arithmetic * self.repeats), 0
        self._operations += done
        own, after = (own + done, after) if name == layer else (own, after + done)
        self._calls[-1] = Call(layer, own, after, holds)

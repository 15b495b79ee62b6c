"""One call of a model, in slices."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..tracing.replaced_calls import calls_replaced
from .evaluator import Evaluator
from .layer_calls import SlicedLayer, layer_call
from .recorder import Recorder

# In a model without attention nothing else would end the chain of expressions, which holds its layers.
_MAX_UNSETTLED_LAYERS = 48


class SlicedPass:
    def __init__(self, evaluator: Evaluator, layers: Sequence[SlicedLayer]) -> None:
        self.recorder = Recorder(evaluator)
        self._evaluator, self._layers = evaluator, layers

    def run(self, model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The first argument is the latent. It and other pictures and videos become lazy."""
        recorder = self.recorder
        try:
            with ExitStack() as stack:
                for layer in self._layers:
                    stack.enter_context(calls_replaced(layer.module, partial(self._call_layer, layer)))
                recorder.latent_values = tree_leaves(args[0])[0].numel()
                args = [self._lazy(args[0], 3), *(self._lazy(each, 4) for each in args[1:])]
                kwargs = {name: self._lazy(each, 4) for name, each in kwargs.items()}
                with recorder.on():
                    result = model(*args, **kwargs)
                del args, kwargs
                result = recorder.computed(result, None)
                recorder.keep_leftovers()
                return result
        finally:
            self._evaluator.close()

    def _lazy(self, value: Any, least_ndim: int) -> Any:
        if type(value) is list:
            return [self._lazy(each, least_ndim) for each in value]
        if isinstance(value, torch.Tensor) and value.ndim >= least_ndim and value.is_floating_point():
            return self.recorder.lazy_copy(value, is_shared=True)
        return value

    def _call_layer(self, layer: SlicedLayer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder, evaluator = self.recorder, self._evaluator
        with recorder.off():
            if not any(map(recorder.owns, tree_leaves((args, kwargs)))):
                return call(*args, **kwargs)
            evaluator.last_layer = layer.name
            if torch.is_autocast_enabled(evaluator.device.type):  # it would be over when the slices run
                return recorder.run_whole("a layer under autocast", call, args, kwargs)
            x = recorder.expression_of(args[0]) if len(args) == 1 and not kwargs else None
            if x is None or (result := layer_call(layer, call, x)) is None:
                what = "a convolution" if layer.is_stock else "a layer with code of its own"
                return recorder.run_whole(what, call, args, kwargs)
            if not evaluator.state_values:  # the first layer is the embedding
                width = getattr(layer.module, "out_features", None) or layer.module.out_channels
                evaluator.state_values = result.numel
                recorder.embedded_tokens = result.numel // width // result.shape[0]
            recorder.unsettled_layers += 1
            if recorder.unsettled_layers > _MAX_UNSETTLED_LAYERS:
                recorder.settle()
            return recorder.lazy(result)

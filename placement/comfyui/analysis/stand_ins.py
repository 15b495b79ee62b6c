"""Models for stock nodes to call while the graph is read. Each pass becomes a stage."""

from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import torch

from ...devices.machine import CPU
from ...planning.footprints import Estimate
from ...tracing.outline import filled
from ...tracing.weightless import apart
from ..compat import formatted_latent
from ..estimate.model_calls import ModelCall
from ..estimate.passes import describe_pass
from ..estimate.text import Encoding
from ..estimate.vae_ways import StockTile, VaePass
from ..redirecting import without_loading
from .prompt import Node
from .values import Model, unknown_conditioning
from .workload_builder import WorkloadBuilder


class NotFollowed(Exception):
    """Its text finishes the sentence "<node> cannot be sized before the run: ..."."""


class _StandIn:
    def __init__(self, builder: WorkloadBuilder, node: Node, model: Model) -> None:
        self._builder, self._node, self._model = builder, node, model


class ClipStandIn(_StandIn):
    text_is_known = True

    def tokenize(self, *args: Any, **kwargs: Any) -> Any:
        tokenize = self._builder.tokenizers[self._node.id] = self._model.twin.built.stock.tokenize
        return tokenize(*args, **kwargs)

    def encode_from_tokens_scheduled(
        self, tokens: Any, unprojected: bool = False, add_dict: Any = None, **ignored: Any
    ) -> Any:
        with apart():
            for each in self._model.each():
                footprint = describe_pass(each.twin, each.footprint.device, Encoding(tokens, each.encoder))
                if not self.text_is_known:
                    ways = [replace(way, estimate=Estimate.UNKNOWN) for way in footprint.ways]
                    footprint = replace(footprint, ways=ways)
                self._builder.add_stage(self._node, footprint, each)
        if footprint.result is None:
            return unknown_conditioning()
        cond, pooled, *extras = filled(footprint.result)
        return [[cond, {"pooled_output": pooled, **(extras[0] if extras else {}), **(add_dict or {})}]]


class _ModuleStandIn(_StandIn):
    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.twin.built.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        with apart():
            footprint = describe_pass(model.twin, model.footprint.device, ModelCall.of(args, kwargs))
            self._builder.add_stage(self._node, footprint, model)
        if footprint.result is None:
            raise NotFollowed("the size of its model's result is not known")
        return filled(footprint.result)

    __call__ = forward


class StandaloneStandIn(_ModuleStandIn):
    """For ComfyUI's object around such a model, whose methods run as they are but load nothing."""

    load_device = CPU

    @property
    def model(self) -> _ModuleStandIn:
        return _ModuleStandIn(self._builder, self._node, self._model)

    def __getattr__(self, name: str) -> Any:
        stock = self._model.twin.built.stock
        if isinstance(method := getattr(type(stock), name, None), FunctionType):
            return MethodType(without_loading(method), self)
        return getattr(stock, name)


class VaeStandIn(_StandIn):
    device: torch.device | None = None
    may_cut = True

    def __getattr__(self, name: str) -> Any:
        if name in ("patcher", "prepare_decode") or "code_tiled" in name:
            raise NotFollowed("it uses the VAE in a way of its own")
        return getattr(self._model.twin.built.stock, name)

    def decode(self, samples: torch.Tensor, vae_options: Any = None) -> torch.Tensor:
        return self._pass(True, samples, None).movedim(1, -1)

    def encode(self, pixels: torch.Tensor) -> Any:
        return self._formatted(self._pass(False, pixels, None))

    def decode_tiled(
        self, samples: torch.Tensor, tile_x: int = 64, tile_t: int | None = None, **others: Any
    ) -> torch.Tensor:
        return self._pass(True, samples, StockTile(tile_x, tile_t)).movedim(1, -1)

    def encode_tiled(
        self, pixels: torch.Tensor, tile_x: int = 512, tile_t: int | None = None, **others: Any
    ) -> Any:
        return self._formatted(self._pass(False, pixels, StockTile(tile_x, tile_t)))

    def _formatted(self, latent: torch.Tensor) -> Any:
        return formatted_latent(self._model.twin.built.stock, latent)

    def _pass(self, decoding: bool, x: torch.Tensor, tile: StockTile | None) -> torch.Tensor:
        model = self._model
        device = self.device or model.footprint.device
        work = VaePass(decoding, tuple(x.shape), tile, self.may_cut, model.footprint.managed, will_run=False)
        with apart():
            footprint = describe_pass(model.twin, device, work)
            self._builder.add_stage(self._node, footprint, model, device=device)
        if not isinstance(footprint.result, tuple):
            raise NotFollowed("the size of the VAE's result is not known")
        return self._builder.counted_already(footprint.result)

"""One call of a model that a stock node calls by itself, such as an upscaler on one tile."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from ...planning.footprints import Way
from ...tracing.outline import filled, outline, size_bytes
from ...tracing.tracer import Tracer
from .. import compat
from ..build.twins import Twin
from .passes import PassFootprint, by_formula, traced
from .traces import attention_traced, trace


@dataclass(frozen=True)
class ModelCall:
    arguments: Hashable  # the outline of the positional ones and the named ones

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "ModelCall":
        return cls(outline((args, kwargs)))


def describe_call(kind: str, title: str, twin: Twin, device: torch.device, work: ModelCall) -> PassFootprint:
    def one_pass(stock: Any, tracer: Tracer) -> Any:
        args, kwargs = filled(work.arguments)
        with attention_traced(twin.built.module, tracer):
            return twin.built.module(*args, **kwargs)

    found = trace(twin, device, ("call", work), one_pass)
    if found is None:
        return PassFootprint(kind, title, [by_formula(compat.least_working_bytes(), Way.WHOLE, 0, 0)])
    working = traced(found, Way.WHOLE, 0, 0, size_bytes(found.result))
    return PassFootprint(kind, title, [working], "Choose a smaller size or another device", found.result)

"""The Loader's CLIP: stock's class, with each pass announced before it starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import comfy.sd
import torch

from ...runtime.python_stack import with_stack_room
from ..build.recipes import Built, Recipe
from ..build.shared_tokenizers import SharedTokenizer
from ..build.twins import Twin
from ..estimate.passes import describe_pass
from ..estimate.text import Encoding
from ..memory import on_device
from ..session.activation import announced
from ..session.managed import AnnouncedPass
from ..session.refusals import despite_refusals
from ..session.state import SESSION
from .encoders import MultiEncoderPatcher
from .patcher import StagedPatcher


def wrap_clip(built: Built, patcher: StagedPatcher, recipe: Recipe) -> Any:
    clip = built.stock
    clip.__class__, clip.patcher, clip.recipe = StagedCLIP, patcher, recipe
    return clip


class StagedCLIP(comfy.sd.CLIP):
    recipe: Recipe

    @property
    def tokenizer(self) -> Any:
        """Other nodes get ComfyUI's own class, and never one that is shared."""
        tokenizer = self.__dict__["tokenizer"]
        return tokenizer.own if isinstance(tokenizer, SharedTokenizer) else tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.__dict__["tokenizer"] = tokenizer

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        clone = comfy.sd.CLIP.clone(self._as_stock(), *args, **kwargs)
        clone.__class__, clone.recipe = StagedCLIP, self.recipe
        return clone

    def tokenize(self, *args: Any, **kwargs: Any) -> Any:
        return comfy.sd.CLIP.tokenize(self._as_stock(), *args, **kwargs)

    def encode_from_tokens(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        return self._encode(super().encode_from_tokens, tokens, *args, **kwargs)

    def encode_from_tokens_scheduled(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        return self._encode(super().encode_from_tokens_scheduled, tokens, *args, **kwargs)

    @with_stack_room
    def generate(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        patcher = self.patcher
        has_several = isinstance(patcher, MultiEncoderPatcher)
        running = self._encoding(tokens, is_generating=True) if has_several else patcher.running()
        with on_device(patcher.load_device), running:
            return super().generate(tokens, *args, **kwargs)

    def _as_stock(self) -> Any:
        """The same attributes in stock's class, whose methods leave the tokenizer shared."""
        stock = object.__new__(comfy.sd.CLIP)
        stock.__dict__ = self.__dict__
        return stock

    @with_stack_room
    def _encode(self, stock: Callable[..., Any], tokens: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._encoding(tokens):
            return despite_refusals(self.patcher.residencies, lambda: stock(tokens, *args, **kwargs))

    @contextmanager
    def _encoding(self, tokens: Any, is_generating: bool = False) -> Iterator[None]:
        def describe(encoder: int | None, device: torch.device) -> AnnouncedPass:
            twin = Twin(self.recipe, SESSION.caches)
            footprint = describe_pass(twin, device, Encoding(tokens, encoder))
            # Each new token runs layers that an encoding does not, such as the language model's head.
            return AnnouncedPass(replace(footprint, idle_layers=frozenset()) if is_generating else footprint)

        patcher, device = self.patcher, self.patcher.load_device
        if isinstance(patcher, MultiEncoderPatcher):
            with patcher.taking_turns(describe):
                yield
        else:
            with announced(patcher.residency, device, lambda: describe(None, device)), patcher.running():
                yield

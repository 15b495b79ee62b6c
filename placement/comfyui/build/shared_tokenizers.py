"""One tokenizer for all text encoders of a layout. Making it takes longer than building the model."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import comfy.sd
import folder_paths

from ...caches import CacheId
from ...weights.file import WeightFile
from ..redirecting import redirected

_TOKENIZERS = CacheId[Any](8, is_large=True)


class SharedTokenizer:
    """Only tokenizes with the shared one. Whatever else is asked could change a tokenizer, so it is asked of
    one that belongs to this text encoder alone, and that serves from then on."""

    def __init__(self, shared: Any, make: Callable[[], Any]) -> None:
        self._in_use, self._make = shared, make

    @cached_property
    def own(self) -> Any:
        self._in_use = self._make()
        return self._in_use

    def tokenize_with_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_use.tokenize_with_weights(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.own.__reduce_ex__(protocol)  # so a copy is of ComfyUI's class


def sharing_tokenizers(loader: Any, files: Sequence[WeightFile], clip_type: Hashable) -> Any:
    """One of ComfyUI's loaders, whose CLIP gets a `SharedTokenizer`."""
    if getattr(loader, "__globals__", None) is not vars(comfy.sd):
        return loader  # another pack's, which may give each file a tokenizer of its choice
    key = clip_type, tuple(folder_paths.get_folder_paths("embeddings")), *(file.layout for file in files)

    def tokenizer(kind: Callable[..., Any], **arguments: Any) -> SharedTokenizer:
        # Copied, since the loader goes on to take its state dict apart.
        make = partial(kind, **{name: copy.copy(value) for name, value in arguments.items()})
        return SharedTokenizer(files[0].caches[_TOKENIZERS].get_or_make(key, make), make)

    def clip(target: Any, *args: Any, **kwargs: Any) -> Any:
        target = copy.copy(target)
        target.tokenizer = partial(tokenizer, target.tokenizer)
        return comfy.sd.CLIP(target, *args, **kwargs)

    return redirected({"CLIP": clip}, loader)

"""Context windows, with which a model sees only part of a long video at a time."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...tracing.outline import Blank, with_blanks


@dataclass(frozen=True)
class Window:
    axis: int
    length: int  # in latent frames
    overlap: int

    @classmethod
    def of(cls, model_options: Mapping[str, Any]) -> "Window | None":
        handler = model_options.get("context_handler")
        sizes: list[Any] = [
            getattr(handler, name, None) for name in ("dim", "context_length", "context_overlap")
        ]
        return cls(*sizes) if all(isinstance(each, int) for each in sizes) else None

    def cuts(self, shape: Sequence[int]) -> bool:
        return self.axis < len(shape) and shape[self.axis] > self.length

    def count(self, shape: Sequence[int]) -> int:
        """The fewest that cover the latent."""
        return 1 + math.ceil((shape[self.axis] - self.length) / max(1, self.length - self.overlap))

    def cut(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], self.length, *shape[self.axis + 1 :])

    def cut_cond(self, cond: Hashable, latent_shape: Sequence[int]) -> Hashable:
        """Cuts the tensors that are as long as the latent, as ComfyUI does."""

        def cut(blank: Blank) -> Blank:
            is_long = self.cuts(blank.shape) and blank.shape[self.axis] == latent_shape[self.axis]
            return Blank(self.cut(blank.shape), blank.dtype) if is_long else blank

        return with_blanks(cond, cut)

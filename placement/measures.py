"""What a trace measures of a pass, and a plan is made from."""

from __future__ import annotations

from typing import NamedTuple


class Peak(NamedTuple):
    """The peak of one part of a pass, weights left out."""

    tensor_bytes: int = 0
    padded_bytes: int = 0  # with the workspace of its kernels

    def plus(self, size_bytes: int) -> Peak:
        return Peak(self.tensor_bytes + size_bytes, self.padded_bytes + size_bytes)

    def times(self, factor: float) -> Peak:
        return Peak(int(self.tensor_bytes * factor), int(self.padded_bytes * factor))

    def towards(self, other: Peak, share: float) -> Peak:
        sizes = (self.tensor_bytes, other.tensor_bytes), (self.padded_bytes, other.padded_bytes)
        return Peak(*(int(own + share * (far - own)) for own, far in sizes))

    def or_more(self, other: Peak) -> Peak:
        return Peak(max(self.tensor_bytes, other.tensor_bytes), max(self.padded_bytes, other.padded_bytes))


class Call(NamedTuple):
    """Operations are the multiplications and additions of matrix products, convolutions and attention."""

    layer: str
    operations: int = 0
    operations_after: int = 0  # until the next call
    holds: bool = False  # the layer keeps its weights until a call that does not say so


class Spill(NamedTuple):
    """The slices of one result, and what goes between RAM and the card for them."""

    operations: int
    size_bytes: int
    slices: int

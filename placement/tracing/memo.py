"""What an operation did to shapes and memory, so that its repeats need not be worked out.

Meta kernels take up to half a millisecond an operation, and a model repeats a few hundred distinct ones.
"""

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..measures import Peak
from .shell import META, Layout, Shell, layout_of

_SCALARS = frozenset({int, float, bool, str, type(None)})
_SEQUENCES = (list, tuple)


def signature(value: Any, tensors: list[torch.Tensor]) -> Hashable:
    """All that a result's layout depends on. Appends the tensors inside the value to `tensors`."""
    kind: Any = type(value)
    if kind in _SCALARS:  # most are, and asking whether something is a tensor is slow
        return kind, value
    if isinstance(value, _SEQUENCES):
        return tuple([signature(each, tensors) for each in value])
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return kind, value.dtype, value.shape, value.stride(), value.storage_offset()
    return kind, value


@dataclass(frozen=True)
class Output:
    dtype: torch.dtype
    layout: Layout
    storage_bytes: int
    operand: int | None  # that it is, or is a view of
    is_operand: bool
    counted: bool

    @classmethod
    def of(
        cls, tensor: torch.Tensor, storages: Sequence[Any], operands: Sequence[Any], counted: Container[int]
    ) -> "Output":
        """Describes a result. `storages` identifies each operand's, and `counted` those with memory."""
        layout = layout_of(tensor)
        for index, operand in enumerate(operands):
            if operand is tensor:
                return cls(tensor.dtype, layout, 0, index, True, False)
        storage = tensor.untyped_storage()
        viewed = storages.index(storage._cdata) if storage._cdata in storages else None
        is_new = viewed is None and storage._cdata in counted
        return cls(tensor.dtype, layout, storage.nbytes(), viewed, False, is_new)

    def shell(self, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        if self.operand is None:
            storage = torch.UntypedStorage(self.storage_bytes, device=META)
        else:
            storage = operands[self.operand].untyped_storage()
        return Shell(storage, self.dtype, self.layout)


@dataclass(frozen=True)
class Memo:
    outputs: tuple[Output, ...]
    container: type | None  # None for a single tensor
    rise: Peak  # of the peak, over what was alive before
    arithmetic: int

"""Tensors that another loader holds in RAM, read as if they were a file."""

import weakref
from collections.abc import Hashable, Mapping

import numpy
import torch

from ..errors import StagehandError
from .file import Extent, WeightFile
from .header import Header, TensorEntry
from .reading import RangeReader

LENT_PATH = ""  # of all such weights


class Loan:
    """Whoever keeps this keeps the tensors. Twins and plans, which outlive a model, do not."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = {name: each.detach().contiguous() for name, each in tensors.items()}


class LentWeights(WeightFile):
    def __init__(self, name: str, loan: Loan, architecture: Hashable) -> None:
        self.path, self.name, self.identity, self.reader = LENT_PATH, name, (), RangeReader()
        self.bytes_read = self.unstreamable_bytes = 0  # neither counts what is in RAM anyway
        self.loan = weakref.ref(loan)
        entries = {name: TensorEntry(each.dtype, tuple(each.shape), 0) for name, each in loan.tensors.items()}
        self.header = Header(entries)
        self.size_bytes = sum(each.size_bytes for each in entries.values())
        self.layout = architecture, hash(tuple(entries.items()))

    def read_into(self, tensor: str, buffer: memoryview, offset: int) -> None:
        if (loan := self.loan()) is None:
            raise StagehandError(f"{self.name} is gone with the model that Stagehand Manage made of it.")
        values = loan.tensors[tensor].view(-1).view(torch.uint8)[offset : offset + len(buffer)]
        numpy.copyto(numpy.asarray(buffer), values.numpy())

    def extent_of(self, tensor: str) -> Extent | None:
        return None

    def forget(self) -> None:
        pass

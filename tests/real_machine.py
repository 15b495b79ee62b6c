"""A real card, for the tests that run on the CPU and on virtual cards alike."""

import pytest
import torch


class Measured:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip(f"Only virtual cards have {name}.")


class RealCard(Measured):
    @property
    def uuid(self):
        return f"GPU-{torch.cuda.get_device_properties(0).uuid}"

    @property
    def used(self):
        return torch.cuda.memory_allocated(0)


class RealMachine(Measured):
    cards = (RealCard(),)

"""A first measure of this machine's rates, which serves the cost model until runs have given better."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice

import comfy.model_management as management
import folder_paths
import torch

from ...config import dtype_name
from ...devices.machine import CPU, Machine
from ...planning.rates import LOADING, SAMPLING_SHARE, Sample, bus_key, compute_key
from ...runtime.host_memory import allocate
from ...runtime.pinning import Pinner
from ...runtime.transfer import Copies, CudaLink
from ...units import MIB
from ...weights.source import Held
from ..memory import free_memory, on_device
from ..session.state import SESSION

_SECONDS = 0.1  # for each rate
_SIDES = (128, 256, 512, 1024, 2048, 4096)
_ROOM_BYTES = 512 * MIB
_COPY_BYTES, _READ_BYTES, _LEAST_FILE_BYTES = 32 * MIB, 8 * MIB, 256 * MIB
_MAX_FILES = 20


def device_rates(device: torch.device, machine: Machine) -> str:
    name, said = machine.id_of(device), []
    if device != CPU:
        free_memory(device, _ROOM_BYTES, keep=lambda each: False)
    with on_device(device):
        for dtype in _dtypes_of(device):
            operations, seconds = _products(device, dtype)
            # A model does more than matrix products.
            _learn(
                compute_key(name, dtype_name(dtype), "sample"), Sample(operations * SAMPLING_SHARE, seconds)
            )
            said.append(f"{operations / seconds / 1e12:.3g} TFLOP/s in {dtype_name(dtype)}")
        if device.type == "cuda":
            _learn(bus_key(name), copies := _uploads(device))
            said.append(f"{copies.amount / copies.seconds / 1e9:.3g} GB/s from RAM")
    return ", ".join(said) + "."


def drive_rate() -> str:
    """From the middle of a model file, which is the least likely to be in the file cache."""
    folders = ("diffusion_models", "checkpoints")
    listed = ((folder, name) for folder in folders for name in folder_paths.get_filename_list(folder))
    paths = filter(None, (folder_paths.get_full_path(*each) for each in islice(listed, _MAX_FILES)))
    path = next((each for each in paths if os.path.getsize(each) >= _LEAST_FILE_BYTES), None)
    if path is None:
        return "There is no large model file to time the drive with."
    scratch, start_s, read_bytes = bytearray(_READ_BYTES), time.perf_counter(), 0
    with open(path, "rb", buffering=0) as stream:
        stream.seek(os.path.getsize(path) // 2)
        while read_bytes < _LEAST_FILE_BYTES // 2 and time.perf_counter() - start_s < 5 * _SECONDS:
            read_bytes += stream.readinto(scratch) or 0
    _learn(LOADING, reads := Sample(read_bytes, time.perf_counter() - start_s))
    return f"{reads.amount / reads.seconds / 1e9:.3g} GB/s."


def _learn(key: str, sample: Sample) -> None:
    if key not in SESSION.rates.book.samples:
        SESSION.rates.add({key: sample})


def _dtypes_of(device: torch.device) -> list[torch.dtype]:
    narrow = {
        torch.float16: management.should_use_fp16(device, prioritize_performance=False),
        torch.bfloat16: management.should_use_bf16(device),
    }
    return [torch.float32, *(dtype for dtype, is_used in narrow.items() if is_used)]


def _products(device: torch.device, dtype: torch.dtype) -> Sample:
    """With the first matrices that are large enough to keep the device busy."""
    for side in _SIDES:
        # Constant operands would draw less power, and let a card run faster than it does for a model.
        matrix = (
            torch.arange(side * side, device=device, dtype=torch.float32).sin_().view(side, side).to(dtype)
        )
        calls, seconds = _timed(lambda: float((matrix @ matrix)[0, 0]), _SECONDS / 10)  # noqa: B023
        if calls <= 2:
            break
    calls, seconds = _timed(lambda: float((matrix @ matrix)[0, 0]), _SECONDS)
    return Sample(2 * side**3 * calls, seconds)


def _uploads(card: torch.device) -> Sample:
    pinner = Pinner(card, SESSION.ledger.backend.pins, None)
    pinner.pin_weights([source := allocate(_COPY_BYTES, pinnable=True).zero_()])
    with closing(CudaLink(card, pinner)) as link:
        copies: Copies = [(Held(source), link.empty(_COPY_BYTES))]
        calls, seconds = _timed(lambda: link.finish(link.fill(copies)), _SECONDS)
    return Sample(calls * _COPY_BYTES, seconds)


def _timed(work: Callable[[], object], least_seconds: float) -> tuple[int, float]:
    """How often it ran and for how long, after a first call that warms up. It must wait for its device."""
    work()
    start_s, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start_s) < least_seconds:
        work()
        calls += 1
    return calls, seconds

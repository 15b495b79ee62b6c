"""Copies to, from and between cards, with the waits that torch's CUDA copies make."""

from __future__ import annotations

from typing import Any

import torch

from . import pinning
from .hardware import card_of, lock, machine
from .memory import enqueue, to_card, to_host
from .streams import current_stream


def copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        # The dispatcher hands a wrapped number to Python as a number.
        source = torch.tensor(source, dtype=target.dtype)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    (to_host(target) if target.is_cuda else target).copy_(to_host(source) if source.is_cuda else source)
    if not target.numel():
        return target
    with lock:
        if not source.is_cuda:
            _upload(target, source, non_blocking)
        elif not target.is_cuda:
            _download(target, source, non_blocking)
        else:
            _copy_between_cards(target, source)
        if target.is_cuda and target.device != source.device:
            card_of(target.device).bytes_received += target.nbytes
    return target


def to_copy(source: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    device = options.get("device") or source.device
    target = torch.empty_like(
        to_host(source) if source.is_cuda else source,
        dtype=options.get("dtype"),
        device="cpu" if device.type == "cuda" else device,
        memory_format=options.get("memory_format") or torch.preserve_format,
    )
    if device.type == "meta":
        return target
    if device.type == "cuda":
        target = to_card(target, card_of(device))
    elif non_blocking:
        # Torch downloads into fresh pinned memory, so the host does not wait.
        enqueue(current_stream(source.device), "copy_", [source], [])
        return target.copy_(to_host(source))
    return copy_(target, source, non_blocking)


def _upload(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    stream = current_stream(target.device)
    enqueue(stream, "copy_", [], [target])
    machine.pageable_upload_bytes += 0 if _is_used_in_place(source) else source.nbytes
    if not non_blocking:
        machine.blocking_upload_bytes += source.nbytes
        stream.synchronize()
    elif _is_used_in_place(source):
        pinning.begin_transfer(stream.timeline, source, upload=True)


def _download(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    stream = current_stream(source.device)
    enqueue(stream, "copy_", [source], [])
    if non_blocking and _is_used_in_place(target):
        pinning.begin_transfer(stream.timeline, target, upload=False)
    else:
        stream.synchronize()


def _copy_between_cards(target: torch.Tensor, source: torch.Tensor) -> None:
    sender = current_stream(source.device)
    receiver = current_stream(target.device)
    if sender is receiver:
        enqueue(sender, "copy_", [source], [target])
        return
    sender.wait_stream(receiver)
    enqueue(sender, "copy_", [source], [target])
    receiver.wait_stream(sender)
    # Synchronising the receiving card has to cover the copy.
    enqueue(receiver, "copy_", [], [])


def _is_used_in_place(host: torch.Tensor) -> bool:
    """Pageable or scattered bytes go through a staging buffer before the call returns."""
    return host.is_contiguous() and pinning.is_registered(host.data_ptr())

"""The peak of a pass: its activations, with the passing copies of the layers that run just then."""

from collections import Counter
from collections.abc import Container, Sequence
from itertools import takewhile

import torch

from ..devices.machine import CPU
from ..measures import Peak
from .footprints import LayerFootprint, WorkingMemory
from .layer_map import LayerDevices
from .visits import Visit


def peak_of(
    layers: Sequence[LayerFootprint],
    device_map: LayerDevices,
    compute: torch.device,
    working: WorkingMemory,
    visits: Sequence[Visit],
    merged_first: Container[str],
    arena_bytes: int,
    cast_buffer_bytes: int,
) -> Peak:
    """The peak with the cast buffer and without the arena, which is 0 unless on the compute device."""
    on_cpu = compute == CPU
    borrowers = {layer.name for layer in layers if layer.borrows}
    # Buffers are made when a layer first needs them, which is after a text encoder's embedding table.
    early = set(takewhile(lambda name: name not in borrowers, working.layers or ())) if working.once else ()
    running: dict[str, Peak] = {}
    kept_bytes: Counter[str] = Counter()  # from one call of a visit to the next
    loading_bytes = 0

    for layer, device in zip(layers, device_map, strict=True):
        is_resident = device == compute
        is_in_arena = layer.borrows and layer.held_bytes <= arena_bytes
        own_bytes = 0 if is_resident or layer.by_rows or is_in_arena else layer.held_bytes
        cast_bytes = 0 if cast_buffer_bytes and layer.borrows else layer.cast_bytes
        copy_bytes, merge_bytes = own_bytes + cast_bytes + layer.unpack_bytes, layer.merge_bytes

        stays_merged = is_resident and merge_bytes and layer.merges_once
        if stays_merged or (layer.waits_merged and device is not None and not on_cpu):
            if layer.name not in merged_first:  # it is still merged before anything runs
                unmerged_bytes = copy_bytes if is_resident else layer.held_bytes
                loading_bytes = max(loading_bytes, merge_bytes + unmerged_bytes)
            merge_bytes = 0
        during = working.peak if working.layers is None else working.layers.get(layer.name)
        if during and not stays_merged:
            unmade_bytes = arena_bytes + cast_buffer_bytes if layer.name in early else 0
            running[layer.name] = during.plus(copy_bytes + merge_bytes - unmade_bytes)
            prepared_bytes = layer.cast_bytes + layer.wide_bytes * on_cpu
            merged_bytes = layer.resident_bytes if merge_bytes else 0
            kept_bytes[layer.name] = max(own_bytes, prepared_bytes, merged_bytes)

    peaks = [working.peak, *running.values(), Peak().plus(loading_bytes - (0 if on_cpu else arena_bytes))]
    for visit in visits:
        if visit.beside:
            others_bytes = sum(kept_bytes[name] for name in visit.beside)
            peaks.append(running.get(visit.layer, Peak()).plus(others_bytes))
            peaks.append(working.peak.plus(others_bytes + kept_bytes[visit.layer]))
    peak = Peak(max(each.tensor_bytes for each in peaks), max(each.padded_bytes for each in peaks))
    return peak.plus(cast_buffer_bytes)

"""What a model leaves free on a card can be used: it does not lie in small gaps among the weights."""

import pytest
import torch

from comfyui_stagehand.placement.runtime import compaction
from jobs import STOCK, Job, bytes_read, held_bytes, staged_models
from testbed import architectures, models
from testbed.memory import MIB
from virtual_gpu.memory import allocation_of
from virtual_gpu.pool import Pool

LORA = "everywhere.safetensors"
BLOCK_BYTES = 32 * MIB


@pytest.fixture
def card(comfy, card, monkeypatch):
    """With smaller chunks and blocks, for a model of 281 MiB."""
    monkeypatch.setattr(compaction, "BLOCK_BYTES", BLOCK_BYTES)
    models.write_wan_lora(comfy.scratch("loras", LORA), architectures.wan(*models.MEDIUM_WAN))
    card.pool = Pool(8 * MIB)
    monkeypatch.setattr(torch.Tensor, "data_ptr", address_in_pool)
    return card


def address_in_pool(tensor):
    """Compaction goes by address. The host's heap, where a virtual card's bytes are, has a random order."""
    if not tensor.is_cuda:
        return torch._C.TensorBase.data_ptr(tensor)
    return allocation_of(tensor).address + tensor.storage_offset() * tensor.itemsize


def build(settings, lora=False, seed=1):
    job = Job("wan", settings, models.WAN_MEDIUM)
    if lora:
        job.patched("LoraLoaderModelOnly", lora_name=LORA, strength_model=1.0)
    return job.latent(seed=seed)


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "merged"])
def test_a_model_that_gives_way_in_part_frees_whole_chunks_and_keeps_its_bits(comfy, card, lora):
    expected = comfy.reference(*build(STOCK, lora, seed=2))
    comfy.run(*build(None, lora))
    (model,) = staged_models(models.WAN_MEDIUM)
    with torch.inference_mode():
        assert model.give_way(card.device, 120 * MIB) >= 120 * MIB
    assert card.stranded <= BLOCK_BYTES < held_bytes()["cuda:0"]
    read = bytes_read()
    assert comfy.digest(*build(None, lora, seed=2)) == expected
    assert bytes_read() == read


def test_a_plan_with_fewer_resident_layers_leaves_no_gaps(comfy, card):
    expected = comfy.reference(*build(STOCK, seed=2))
    comfy.run(*build(None))
    card.capacity = (1024 + 256) * MIB
    assert comfy.digest(*build(None, seed=2)) == expected
    assert card.stranded <= BLOCK_BYTES < held_bytes()["cuda:0"] < 160 * MIB


@pytest.mark.parametrize("is_loaded", [False, True], ids=["as_it_loads", "when_loaded"])
@pytest.mark.parametrize("in_pieces", [False, True], ids=["by_comfyui", "in_pieces"])
@pytest.mark.usefixtures("merging_order")
def test_merges_leave_no_gaps_even_meanwhile(comfy, card, monkeypatch, request, is_loaded, in_pieces):
    if not in_pieces:
        request.getfixturevalue("merging_by_comfyui")
    expected = comfy.reference(*build(STOCK, lora=True))
    if is_loaded:
        comfy.run(*build(None))
    monkeypatch.setattr(compaction, "BLOCK_BYTES", 1 << 40)  # so that none is closed afterwards
    assert comfy.digest(*build(None, lora=True)) == expected
    assert card.stranded < 2 * 8 * MIB


def test_a_weight_that_a_node_keeps_is_not_merged_into(comfy, card):
    def keep(patcher):
        layer = patcher.get_model_object("diffusion_model.blocks.0.ffn.0")
        handles.append(layer.register_forward_hook(lambda each, *_: kept.append(each.weight), prepend=True))

    kept, handles = [], []
    comfy.run(*Job("wan", None, models.WAN_MEDIUM).changed(keep).latent())
    before = kept[0].clone()
    comfy.run(*build(None, lora=True))
    handles[0].remove()
    assert torch.equal(kept[0], before) and not torch.equal(kept[-1], before)


def test_with_no_room_for_a_block_the_weights_stay_where_they_are(comfy, card):
    expected = comfy.reference(*build(STOCK, seed=2))
    comfy.run(*build(None))
    (model,) = staged_models(models.WAN_MEDIUM)
    card.capacity, capacity = 0, card.capacity
    with torch.inference_mode():
        assert model.give_way(card.device, 120 * MIB) >= 120 * MIB
    card.capacity = capacity
    assert card.stranded > BLOCK_BYTES
    assert comfy.digest(*build(None, seed=2)) == expected

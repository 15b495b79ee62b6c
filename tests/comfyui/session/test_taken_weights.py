"""Weights that a fused kernel takes without calling their module are planned, read ahead and released."""

import ctypes
import json
import weakref

import comfy.ldm.wan.model as wan
import pytest
import safetensors.torch
import torch
from comfy import ops, quant_ops
from comfy.ops import cast_bias_weight

from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.runtime import layer as runtime_layer
from comfyui_stagehand.placement.runtime.loans import Loans
from comfyui_stagehand.placement.runtime.stream import Stream
from comfyui_stagehand.placement.tracing.tracer import Tracer
from comfyui_stagehand.placement.units import MIB
from jobs import DISK, PLACEMENTS, STOCK, Job, bytes_read, staged_models, vram
from testbed import models

BLOCKS, WIDE = 12, 8192
LAYER_BYTES = 128 * WIDE * 2


def at_address(tensor):
    """What a kernel finds at the tensor's pointer. A virtual card's memory is the host's."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def by_pointer(x, weight, bias):
    operands = [at_address(each) for each in (weight, bias)]  # both pointers before either is used
    if x.is_cuda:
        torch.cuda.current_stream().synchronize()
    return torch.nn.functional.linear(x, *(each.to(x.device) for each in operands))


def by_dlpack(x, weight, bias):
    assert weight.data_ptr() % 16 == 0
    return torch.nn.functional.linear(x, *(torch.from_dlpack(each.detach()) for each in (weight, bias)))


KERNELS = {"pointer": by_pointer, "dlpack": by_dlpack, "operation": torch.nn.functional.linear}


@pytest.fixture
def fused(comfy, monkeypatch):
    """Gives Wan's feed-forward a kernel for its second layer. Returns the name of a file for that model."""

    def fuse(kernel):
        class FeedForward(torch.nn.Sequential):
            def forward(self, x):
                x = self[1](self[0](x))
                weight, bias = cast_bias_weight(self[2], x)
                # ComfyUI's kernels, too, leave a trace's tensors to torch.
                return (kernel if type(x) is torch.Tensor else torch.nn.functional.linear)(x, weight, bias)

        build = wan.WanAttentionBlock.__init__

        def build_fused(block, *args, **kwargs):
            build(block, *args, **kwargs)
            block.ffn.__class__ = FeedForward

        monkeypatch.setattr(wan.WanAttentionBlock, "__init__", build_fused)
        return name

    models.write_wan(comfy.scratch("diffusion_models", name := "fused.safetensors"), 128, WIDE, BLOCKS)
    monkeypatch.setattr("comfyui_stagehand.placement.planning.streaming._MIN_ARENA_BYTES", 2 * MIB)
    yield fuse
    SESSION.caches.clear()  # of twins with that feed-forward


@pytest.fixture
def misses(monkeypatch):
    names, demand = [], Stream._demand
    monkeypatch.setattr(Stream, "_demand", lambda self, name: names.append(name) or demand(self, name))
    return names


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_taken_weight_is_read_ahead_once_a_pass_and_gives_stocks_result(comfy, fused, misses, kernel):
    name = fused(KERNELS[kernel])
    expected = comfy.digest(*Job("wan", STOCK, name).latent(steps=3))
    assert comfy.digest(*Job("wan", DISK, name).latent(steps=3)) == expected
    assert len(misses) <= 2  # the very first layer, and the jump back to it
    size_bytes = comfy.scratch("diffusion_models", name).stat().st_size
    assert 2 * size_bytes < bytes_read(name) < 3.3 * size_bytes


@pytest.mark.mainly("gpu")
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_taken_weight_has_its_lora(comfy, fused, placement):
    fused(by_pointer)
    plain, expected = (comfy.digest(*Job("wan", STOCK).with_lora(each).latent()) for each in (False, True))
    assert comfy.digest(*Job("wan", PLACEMENTS[placement]).with_lora().latent()) == expected != plain


@pytest.mark.parametrize("kernel", ["pointer", "dlpack"])
@pytest.mark.parametrize("held", ["streamed", "cast"])
def test_taken_weights_are_in_the_plan_and_do_not_pile_up(comfy, card, fused, kernel, held):
    used, plans = [], []

    def watched(*operands):
        result = KERNELS[kernel](*operands)
        used.append(card.used)
        plans.append(staged_models(name)[0].plan)
        return result

    name = fused(watched)
    narrow = {f"{tier}_dtype": "float8_e4m3fn" for tier in ("offload", "onload", "preparing")}
    settings = DISK if held == "streamed" else vram("cuda cuda cuda cuda") | narrow
    comfy.run(*Job("wan", settings, name).latent())
    assert len(used) == 2 * BLOCKS and max(used) - min(used) < LAYER_BYTES
    plan = plans[0]
    assert sum(call.layer.endswith("ffn.2") for call in plan.working.calls) == BLOCKS
    assert max(used) <= plan.weight_bytes[card.device] + plan.working_bytes[card.device] + MIB


@pytest.mark.parametrize("hooked", [False, True])
def test_a_weight_that_is_kept_is_never_overwritten(comfy, fused, hooked):
    kept = []

    def keeping(x, weight, bias):
        kept.append((alias := torch.from_dlpack(weight.detach()), alias.clone()))
        if hooked:  # as hook LoRAs do between two conditions
            staged_models(name)[0].set_overlays({})
        return by_dlpack(x, weight, bias)

    name = fused(keeping)
    comfy.run(*Job("wan", DISK, name).latent(steps=1))
    assert len(kept) == BLOCKS and all(torch.equal(*pair) for pair in kept)


def test_a_pointer_to_a_norms_weight_outlasts_the_next_linear_layer(comfy, monkeypatch):
    kept, alive, keep, attend = [], [], Loans.keep_for_pointer, wan.WanSelfAttention.forward

    def noting(loans, values):
        kept.append(weakref.ref(values))
        keep(loans, values)

    def pointing(attention, x, *args, **kwargs):
        if type(x) is torch.Tensor:
            attention.norm_q.weight.data_ptr()
            for layer in (attention.k, attention.v):
                layer(x)
                alive.append(kept[-1]() is not None)
        return attend(attention, x, *args, **kwargs)

    monkeypatch.setattr(runtime_layer, "_MAX_FIXTURE_BYTES", 0)  # or so small a norm stays, and needs no copy
    monkeypatch.setattr(Loans, "keep_for_pointer", noting)
    monkeypatch.setattr(wan.WanSelfAttention, "forward", pointing)
    narrow = {f"{tier}_dtype": "float8_e4m3fn" for tier in ("offload", "onload", "preparing")}
    comfy.run(*Job("wan", DISK | narrow).latent(steps=1))
    assert alive[:2] == [True, False]


@pytest.mark.skipif(not hasattr(ops, "linear_input_act"), reason="this ComfyUI has no fused INT8 layers")
def test_comfyuis_own_int8_kernel_gets_its_weights_ahead_of_time(comfy, fused, misses):
    path = comfy.scratch("diffusion_models", "fused.safetensors")
    weights = safetensors.torch.load(path.read_bytes())
    for name in [name for name in weights if ".ffn." in name and name.endswith(".weight")]:
        weights |= quant_ops.QuantizedTensor.from_float(weights[name], "TensorWiseINT8Layout").state_dict(
            name
        )
        note = json.dumps({"format": "int8_tensorwise"}).encode()
        weights[name.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(note), dtype=torch.uint8)
    safetensors.torch.save_file({name: each.contiguous() for name, each in weights.items()}, path)
    expected, plans = comfy.digest(*Job("wan", STOCK, path.name).latent()), []
    job = Job("wan", DISK, path.name).each_step(lambda: plans.append(staged_models(path.name)[0].plan))
    assert comfy.digest(*job.latent()) == expected
    assert len(misses) <= 2 and bytes_read(path.name) < 2.3 * path.stat().st_size
    assert sum(call.layer.endswith("ffn.2") for call in plans[0].working.calls) == BLOCKS


def test_banks_of_experts_that_take_turns_are_read_once(comfy, monkeypatch, fused):
    class Experts(torch.nn.Sequential):
        def forward(self, x):
            up, down = self[0].weight.view(8, -1, 128), self[2].weight.view(128, 8, -1)
            linear = torch.nn.functional.linear
            return sum(linear(linear(x, up[n].to(x.dtype)), down[:, n].to(x.dtype)) for n in (1, 4, 6))

    build = wan.WanAttentionBlock.__init__

    def build_with_banks(block, *args, **kwargs):
        build(block, *args, **kwargs)
        block.ffn.__class__ = Experts
        block.ffn[0].num_experts = block.ffn[2].num_experts = 8

    monkeypatch.setattr(wan.WanAttentionBlock, "__init__", build_with_banks)
    # Which experts a pass needs depends on values, so no trace shows the repeats.
    monkeypatch.setattr(Tracer, "_take", lambda *arguments: None)
    name = "fused.safetensors"
    expected, taken = comfy.digest(*Job("wan", STOCK, name).latent(steps=1)), []
    acquire = Stream.acquire
    monkeypatch.setattr(Stream, "acquire", lambda self, layer: taken.append(layer) or acquire(self, layer))
    assert comfy.digest(*Job("wan", DISK, name).latent(steps=1)) == expected
    assert sum(".ffn." in layer for layer in taken) == 2 * BLOCKS

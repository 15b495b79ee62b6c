"""What diffusion models do in ComfyUI after 0.33, as small changes to the installed Wan."""

import functools
import json
from types import SimpleNamespace

import comfy as comfy_package
import comfy.ldm.wan.model as wan
import comfy.lora as stock_lora
import pytest
import safetensors.torch
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.model_base import WAN21
from comfy.model_patcher import ModelPatcher

from comfyui_stagehand.placement.comfyui.estimate import prefix_cache
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from comfyui_stagehand.placement.units import MIB
from jobs import DISK, PLACEMENTS, RAM, RESIDENT, STOCK, Job
from plans import codes, plan, report, stage
from testbed import models
from testbed.transformer_families import decibels

ATTENTION = "diffusion_model.blocks.1.self_attn.chosen"


@pytest.fixture(autouse=True)
def own_twins():
    SESSION.caches.clear()
    yield
    SESSION.caches.clear()


def sampled(job, slicing=None, shape="1 16 3 10 14"):
    sampler = job.sample(latent=job.graph.add("TestbedLatent", shape=shape))
    if slicing:
        job.graph.prompt[sampler.id]["inputs"]["slicing"] = slicing
    return job.graph, sampler


def nearby_attention(q, k, v, heads, mask=None, **options):
    """Sparse: it goes by a query's position."""
    distance = torch.arange(q.shape[1], device=q.device)[:, None] - torch.arange(k.shape[1], device=q.device)
    apart = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (q, k, v))
    made = torch.nn.functional.scaled_dot_product_attention(*apart, attn_mask=distance.abs() < 2)
    return made.transpose(1, 2).flatten(2)


class ChosenAttention(torch.nn.Module):
    """A module without weights, which a file or a patch sets up from JSON bytes."""

    function = None

    def with_config(self, config):
        other = ChosenAttention()
        other.load_state_dict({"config": config})
        return other

    def _load_from_state_dict(self, state_dict, prefix, *args):
        if (config := state_dict.pop(f"{prefix}config", None)) is not None:
            assert json.loads(config.numpy().tobytes()) == {"attention": "nearby"}
            self.function = functools.partial(nearby_attention)


NEARBY = torch.tensor(list(b'{"attention": "nearby"}'), dtype=torch.uint8)


@pytest.fixture
def chosen_attention(monkeypatch):
    def dispatch(*args, preferred_attention, transformer_options, **kwargs):
        if override := transformer_options.get("optimized_attention_override"):
            return override(attention_pytorch.__wrapped__, *args, **kwargs)
        return (preferred_attention.function or attention_pytorch)(*args, **kwargs)

    class SelfAttention(wan.WanSelfAttention):
        def forward(self, x, freqs, transformer_options):
            q, k, v = self.norm_q(self.q(x)), self.norm_k(self.k(x)), self.v(x)
            options = {"preferred_attention": self.chosen, "transformer_options": transformer_options}
            return self.o(dispatch(q, k, v, self.num_heads, **options))

    def build_block(block, *args, **kwargs):
        build(block, *args, **kwargs)
        block.self_attn.__class__, block.self_attn.chosen = SelfAttention, ChosenAttention()

    def add_patches(patcher, patches, *args):
        configs = {key: patch for key, patch in patches.items() if key.endswith(".config")}
        for key, (_, (config,)) in configs.items():
            name = key.removesuffix(".config")
            patcher.add_object_patch(name, patcher.get_model_object(name).with_config(config))
        return add(patcher, {key: patches[key] for key in patches.keys() - configs}, *args)

    build, add = wan.WanAttentionBlock.__init__, ModelPatcher.add_patches
    monkeypatch.setattr(wan.WanAttentionBlock, "__init__", build_block)
    monkeypatch.setattr(ModelPatcher, "add_patches", add_patches)


def configured(settings, **options):
    patches = {f"{ATTENTION}.config": ("config", (NEARBY,))}
    return Job("wan", settings, **options).with_lora().changed(lambda model: model.add_patches(patches))


def test_a_config_patch_gives_stocks_result_and_comes_off_again(comfy, chosen_attention):
    expected = comfy.digest(*sampled(configured(STOCK)))
    plain = comfy.digest(*sampled(Job("wan", STOCK).with_lora()))
    assert expected != plain
    for settings in PLACEMENTS.values():
        assert comfy.digest(*sampled(configured(settings))) == expected
        assert comfy.digest(*sampled(Job("wan", settings).with_lora())) == plain


@pytest.mark.parametrize("source", ["patch", "file"])
def test_slices_keep_the_attention_that_was_chosen(comfy, cards, models_dir, chosen_attention, source):
    weights = safetensors.torch.load_file(models.model_path(models_dir, models.WAN))
    weights[f"{ATTENTION.partition('.')[2]}.config"] = NEARBY
    safetensors.torch.save_file(weights, path := comfy.scratch("diffusion_models", "nearby.safetensors"))

    def job(settings):
        return configured(settings) if source == "patch" else Job("wan", settings, path.name).with_lora()

    shape, least = "1 16 3 32 32", 35 if cards else 90
    expected = comfy.run(*sampled(job(STOCK), None, shape))["samples"]
    dense = comfy.run(*sampled(Job("wan", STOCK).with_lora(), None, shape))["samples"]
    found = comfy.run(*sampled(job(RAM), "always", shape))["samples"]
    ran = stage(report(comfy), "sample")
    assert decibels(found, expected) >= least > decibels(dense, expected)
    assert ran["way"] == "sliced"
    if source == "file":
        assert "unsliced" in codes(plan(*sampled(job(RAM), "always", shape))["warnings"])


@pytest.fixture
def prefix(monkeypatch):
    """Gives Wan a prefix cache. Notes where each real call was told to keep it, or None if it was off."""
    stores, forward = [], wan.WanModel.forward

    def set_patcher(model, patcher):
        vars(model)["patcher"] = patcher
        if hasattr(model, "diffusion_model"):
            model.diffusion_model.reset_prefix_cache(patcher is not None)

    def noting(model, x, *args, transformer_options, **kwargs):
        if "uuids" in transformer_options:
            store = transformer_options.get("qwen_image21_cache", {}).get("device", "auto")
            stores.append(store if model.is_caching else None)
        return forward(model, x, *args, transformer_options=transformer_options, **kwargs)

    added = {
        "forward": noting,
        "inner_dim": 1 << 18,
        "transformer_blocks": range(8),
        "reset_prefix_cache": lambda model, is_on: setattr(model, "is_caching", is_on),
    }

    def add():
        for name, value in added.items():
            monkeypatch.setattr(wan.WanModel, name, value, raising=False)
        patcher = property(lambda model: vars(model).get("patcher"), set_patcher)
        monkeypatch.setattr(WAN21, "current_patcher", patcher, raising=False)
        SESSION.caches.clear()
        return stores

    return add


@pytest.mark.parametrize(("most_mib", "store", "on_card_mib"), [(256, "gpu", 128), (100, "cpu", 32)])
def test_a_prefix_cache_is_planned_and_kept_where_the_plan_has_it(
    comfy, card, monkeypatch, prefix, most_mib, store, on_card_mib
):
    def planned():
        found = stage(plan(*sampled(Job("wan", RESIDENT))), "sample")
        return found["parts_mb"][card.uuid]["working"], found["peak_mb"]["cpu"]

    monkeypatch.setattr(prefix_cache, "_MOST_ON_CARD_BYTES", most_mib * MIB)
    (card_mb, ram_mb), stores = planned(), prefix()  # 8 blocks and 16 tokens: 128 MiB
    assert planned() == pytest.approx((card_mb + on_card_mib, ram_mb + 128 * (store == "cpu")), abs=2)
    comfy.run(*sampled(Job("wan", RESIDENT)))
    assert set(stores) == {store}


def test_a_workflows_own_choice_for_the_prefix_cache_stands(comfy, prefix):
    def keep_in_ram(model):
        model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": "cpu"}

    stores = prefix()
    comfy.run(*sampled(Job("wan", DISK).changed(keep_in_ram)))
    assert set(stores) == {"cpu"}


@pytest.mark.cpu_only
def test_reference_pictures_are_part_of_the_prefix():
    cond = {"cross_attn": torch.empty(1, 7, 4), "reference_latents": [torch.empty(1, 64, 5, 6)] * 2}
    assert prefix_cache.prefix_tokens(cond) == 67 and prefix_cache.prefix_tokens({}) == 0


def run_out_once(monkeypatch):
    """In the middle of a block."""
    gelu, failures = torch.nn.functional.gelu, [torch.cuda.OutOfMemoryError]

    def failing(x, **options):
        if x.is_cuda and x.shape[1] > 100 and failures:
            raise failures.pop()("out of memory")
        return gelu(x, **options)

    monkeypatch.setattr(torch.nn.functional, "gelu", failing)


def test_the_prefix_cache_is_off_in_slices_and_after_memory_has_run_out(comfy, card, monkeypatch, prefix):
    stores = prefix()
    comfy.run(*sampled(Job("wan", RAM), "always"))
    assert set(stores) == {None}
    stores.clear()
    run_out_once(monkeypatch)
    comfy.run(*sampled(Job("wan", RAM)))
    assert stores[0] == "gpu" and set(stores[1:]) == {None}


@pytest.fixture
def allocation_graph(monkeypatch):
    """Has Wan open a graph around its pass. Notes whether that is open for each block's feed-forward."""
    graph = SimpleNamespace(is_open=False, seen=[])
    forward, linear = wan.WanModel.forward_orig, torch.nn.functional.linear

    def in_a_graph(model, x, *args, **kwargs):
        if not x.is_cuda:
            return forward(model, x, *args, **kwargs)
        assert not graph.is_open
        graph.is_open = True
        result = forward(model, x, *args, **kwargs)
        graph.is_open = False
        return result

    def noting(x, weight, *args):
        if x.is_cuda and weight.shape == (256, 128):
            graph.seen.append(graph.is_open)
        return linear(x, weight, *args)

    prefetch = getattr(comfy_package, "model_prefetch", SimpleNamespace())
    monkeypatch.setattr(comfy_package, "model_prefetch", prefetch, raising=False)
    monkeypatch.setattr(prefetch, "cleanup_malloc_graph", lambda: setattr(graph, "is_open", False), False)
    monkeypatch.setattr(wan.WanModel, "forward_orig", in_a_graph)
    monkeypatch.setattr(torch.nn.functional, "linear", noting)
    return graph


@pytest.mark.parametrize(
    ("slicing", "policy", "is_open"),
    [(None, None, True), ("always", None, False), (None, {"mode": "split"}, False)],
    ids=["whole", "sliced", "split_over_cards"],
)
def test_only_whole_steps_on_one_card_run_in_the_allocation_graph(
    comfy, machine, allocation_graph, slicing, policy, is_open
):
    comfy.run(*sampled(Job("wan", None, policy=policy), slicing, "1 16 3 32 32"))
    assert set(allocation_graph.seen) == {is_open}


def test_a_failed_step_leaves_no_allocation_graph_open_for_the_next_try(
    comfy, machine, monkeypatch, allocation_graph
):
    run_out_once(monkeypatch)
    comfy.run(*sampled(Job("wan", RAM)))
    assert stage(report(comfy), "sample")["out_of_memory"] == 1


def test_a_patch_that_sets_weights_of_another_shape_gives_stocks_result(comfy, monkeypatch):
    def calculate_weight(patches, weight, *args, **kwargs):
        kind, (new,) = patches[0][1]
        assert kind == "set"
        return new.to(weight, copy=True)

    def narrower(model):
        generator = torch.Generator().manual_seed(0)
        shapes = {"0.weight": (64, 128), "0.bias": (64,), "2.weight": (128, 64)}
        values = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
        model.add_patches({f"diffusion_model.blocks.0.ffn.{k}": ("set", (v,)) for k, v in values.items()})

    def scaled_by_width(block, x, *args, **kwargs):
        return forward(block, x, *args, **kwargs) * (block.ffn[0].weight.shape[0] / 256)

    forward = wan.WanAttentionBlock.forward
    monkeypatch.setattr(wan.WanAttentionBlock, "forward", scaled_by_width)  # as models do, it reads a shape
    monkeypatch.setattr(stock_lora, "calculate_weight", calculate_weight)
    expected = comfy.digest(*Job("wan", STOCK).changed(narrower).latent())
    for settings in PLACEMENTS.values():
        assert comfy.digest(*Job("wan", settings).changed(narrower).latent()) == expected
    assert comfy.digest(*Job("wan", DISK).latent()) == comfy.digest(*Job("wan", STOCK).latent()) != expected

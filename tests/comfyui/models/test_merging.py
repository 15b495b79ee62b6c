"""A patch is merged no more often than it must be, and is never lost or left on."""

import gc
import weakref

import comfy.lora as stock_lora
import comfy.model_management as management
import pytest
import torch

from harness import call
from jobs import DISK, RAM, STOCK, Job, bytes_read, held_bytes, staged_models, vram
from plans import plan, report, stage
from testbed import architectures, models


@pytest.fixture
def merges(monkeypatch, merging_by_comfyui):
    """The key of each weight that ComfyUI has merged a patch into."""
    keys, calculate = [], stock_lora.calculate_weight

    def spy(patches, weight, key, *args, **kwargs):
        keys.append(key)
        return calculate(patches, weight, key, *args, **kwargs)

    monkeypatch.setattr(stock_lora, "calculate_weight", spy)
    return keys


@pytest.mark.parametrize(
    ("file", "settings", "weight_dtype"),
    [
        (models.WAN, RAM, "default"),
        (models.WAN, vram("second second disk cuda"), "default"),
        (models.WAN_FP8, vram("cpu cpu cpu cuda", "float8_e4m3fn float8_e4m3fn auto auto"), "fp8_e4m3fn"),
        (models.WAN_FP8_SCALED, RAM, "default"),
    ],
    ids=["ram", "second_card", "fp8", "scaled_fp8"],
)
def test_a_lora_is_merged_once_for_weights_that_wait(comfy, machine, merges, file, settings, weight_dtype):
    def build(settings, seed):
        return Job("wan", settings, file, weight_dtype=weight_dtype).with_lora().latent(seed=seed, steps=3)

    expected = [comfy.reference(*build(STOCK, seed)) for seed in (1, 2)]
    merges.clear()
    assert [comfy.digest(*build(settings, seed)) for seed in (1, 2)] == expected
    assert len(merges) == len(set(merges)) == 20


def test_a_step_with_a_lora_gives_the_card_the_same_work_as_one_without(comfy, machine, card):
    def work_of_a_step(lora):
        marks = []
        job = Job("wan", RAM).with_lora(lora)
        job.each_step(lambda: marks.append((card.bytes_received, torch.cuda.default_stream().timeline.tick)))
        comfy.run(*job.latent(steps=4))
        return [after - before for before, after in zip(*marks[-2:], strict=True)]

    assert work_of_a_step(lora=True) == work_of_a_step(lora=False) > [0, 0]


def test_a_merged_copy_takes_the_place_of_the_plain_one_and_never_outlives_its_lora(comfy, machine):
    strengths = [0, 1.0, 0.5, 0, 1.0]

    def build(settings, strength):
        return Job("wan", settings).with_lora(bool(strength), strength).latent()

    expected = [comfy.reference(*build(STOCK, strength)) for strength in strengths]
    found, held = [], []
    for strength in strengths:
        found.append(comfy.digest(*build(RAM, strength)))
        held.append((held_bytes()["cpu"], machine.pinned_bytes))
    assert found == expected and len(set(found)) == 3
    assert len(set(held)) == 1


def test_a_merged_model_that_fits_the_card_takes_no_ram_for_a_backup(comfy, machine):
    def build(settings, strength):
        return Job("wan", settings).with_lora(strength=strength).latent()

    expected = [comfy.reference(*build(STOCK, strength)) for strength in (1.0, 0.5)]
    assert [comfy.digest(*build(None, strength)) for strength in (1.0, 0.5)] == expected
    assert held_bytes().keys() == {"cuda:0"} and machine.pinned_bytes == 0
    in_ram = stage(plan(*build(None, 0.5)), "sample")["parts_mb"]["cpu"]["weights"]
    assert [name.partition(":")[2] for name in in_ram] == ["lora"]


def test_a_merge_that_is_wider_than_its_weights_leaves_those_in_ram(comfy, machine):
    """It could not wait there itself, so each return to the card would read the file."""
    job = Job("wan", vram("auto auto auto cuda", "auto auto float32 float32")).with_lora()
    comfy.run(*job.latent())
    with torch.inference_mode():
        management.unload_all_models()
    read = bytes_read()
    comfy.run(*job.latent(seed=2))
    assert bytes_read() == read


def watch_a_merged_weight(comfy, settings, strength, look):
    """A run on the CPU. `look` gets a weight that has the LoRA, as a hook of another node would."""

    def hook(patcher):
        def look_in(module, args, output):
            look(module.weight)

        layer = patcher.get_model_object("diffusion_model.blocks.0.ffn.0")
        handles.append(layer.register_forward_hook(look_in, prepend=True))

    handles = []
    job = Job("wan", settings, "wide.safetensors")
    job.patched("LoraLoaderModelOnly", lora_name="wide.safetensors", strength_model=strength)
    digest = comfy.digest(*job.changed(hook).latent())
    handles[0].remove()
    return digest


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["as_held", "cast"])
def wide_wan(comfy, request):
    """Wide enough for a merge in place."""
    models.write_wan(comfy.scratch("diffusion_models", "wide.safetensors"), 256, 512, 1, dtype=request.param)
    models.write_wan_lora(comfy.scratch("loras", "wide.safetensors"), architectures.wan(256, 512, 1))


@pytest.mark.cpu_only
@pytest.mark.usefixtures("merging_order")
def test_a_new_strength_on_the_cpu_is_merged_in_the_memory_of_the_last(comfy, wide_wan):
    def note(weight):
        storages.append(weakref.ref(weight.untyped_storage()))

    strengths, storages, found, held, is_first = [1.0, 0.5, 1.0, 0], [], [], [], []
    expected = [watch_a_merged_weight(comfy, STOCK, strength, id) for strength in strengths]
    for strength in strengths:
        found.append(watch_a_merged_weight(comfy, None, strength, note))
        held.append(held_bytes()["cpu"])
        is_first.append(storages[0]() is storages[-1]() is not None)
    assert found == expected and len(set(found)) == 3
    assert is_first == [True, True, True, False]
    assert held[0] == held[1] == held[2] >= held[3]


@pytest.mark.cpu_only
@pytest.mark.parametrize("part", [lambda weight: weight, lambda weight: weight[1:]], ids=["whole", "view"])
def test_a_merged_weight_that_a_node_keeps_is_not_written_over(comfy, wide_wan, part):
    kept = []
    watch_a_merged_weight(comfy, None, 1.0, lambda weight: kept.append(part(weight)))
    before = kept[0].clone()
    watch_a_merged_weight(comfy, None, 0.5, lambda weight: kept.append(part(weight)))
    assert torch.equal(kept[0], before) and not torch.equal(kept[-1], before)


def test_a_merged_model_that_gives_way_comes_back_with_no_read_or_merge(comfy, machine, merges):
    def build(settings, seed):
        return Job("wan", settings).with_lora().latent(seed=seed)

    expected = comfy.reference(*build(STOCK, 2))
    comfy.run(*build(None, 1))
    (model,) = staged_models(models.WAN)
    with torch.inference_mode():
        model.give_way(torch.device("cpu"), float("inf"))
        management.unload_all_models()
    read, merges[:] = bytes_read(), []
    assert comfy.digest(*build(None, 2)) == expected
    assert (bytes_read(), merges) == (read, [])


def test_a_lora_outlives_the_patcher_that_loaded_it(comfy, machine):
    """The second run's text stage offloads the model to the card, after the first run's clone has gone."""

    def build(settings, shift, text):
        job = Job("sd15", settings, staged_nodes=settings != STOCK).with_lora()
        job.patched("ModelSamplingDiscrete", sampling="eps", zsnr=shift)
        conditioning, job.staged_nodes = job.conditioning(text), False
        return job.latent(conditioning=conditioning)

    settings, expected = vram("cuda cpu cpu cuda"), comfy.reference(*build(STOCK, True, "a hen"))
    comfy.run(*build(settings, False, "a fox"))
    assert comfy.digest(*build(settings, True, "a hen")) == expected


def test_a_lora_outlives_a_clone_that_reads_a_weight_during_the_run(comfy):
    def with_passing_clone(patcher):
        def wrapper(apply_model, inputs):
            clone = patcher.clone()
            for key in clone.patches:
                clone.patch_weight_to_device(key)
            del clone
            gc.collect()
            return apply_model(inputs["input"], inputs["timestep"], **inputs["c"])

        wrapped = patcher.clone()
        wrapped.set_model_unet_function_wrapper(wrapper)
        return wrapped

    expected = comfy.reference(*Job("wan", STOCK).with_lora().latent())
    job = Job("wan", DISK).with_lora()
    job.model = call(job.graph, job.model, with_passing_clone)[0]
    assert comfy.digest(*job.latent()) == expected


@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "learnt"])
def test_a_layer_that_is_called_for_each_chunk_is_fetched_and_merged_once(
    comfy, merges, monkeypatch, is_traced
):
    from comfy.ldm.wan.model import WanAttentionBlock

    class Chunked(torch.nn.Sequential):
        def forward(self, x):
            return torch.cat([torch.nn.Sequential.forward(self, chunk) for chunk in x.chunk(4, 1)], 1)

    def chunk(module):
        if isinstance(module, WanAttentionBlock):
            module.ffn.__class__ = Chunked

    def build(settings):
        job = Job("wan", settings, name).with_lora()
        if not is_traced:  # as another pack's node would do it
            job.model = call(job.graph, job.model, lambda model: [model.model.apply(chunk), model][1])[0]
        return job.each_step(lambda: counts.append(len(merges))).latent(steps=3)

    if is_traced:
        make = WanAttentionBlock.__init__
        monkeypatch.setattr(
            WanAttentionBlock, "__init__", lambda block, *a, **k: make(block, *a, **k) or chunk(block)
        )
    # A name and a header of its own, so that no twin from another test serves.
    name, counts = f"chunked_{is_traced}.safetensors", []
    models.write_wan(path := comfy.scratch("diffusion_models", name), 128, 256, 3 + is_traced)
    expected = comfy.digest(*build(STOCK))
    merges.clear()
    counts.clear()
    assert comfy.digest(*build(DISK)) == expected
    assert len(merges) - counts[-1] == len(set(merges)) == 20
    assert counts[1] == (20 if is_traced else 24)  # a repeat that nobody foresaw costs one more, once
    assert bytes_read() < (4.2 if is_traced else 4.4) * path.stat().st_size  # three steps, and one read ahead


@pytest.mark.usefixtures("merging_by_comfyui", "merging_order")
def test_an_outsized_merge_takes_no_room_from_resident_layers_and_keeps_to_the_limit(comfy, card):
    shapes = architectures.wan(*models.MEDIUM_WAN)
    largest = {"diffusion_model.time_projection.1": shapes["time_projection.1.weight"]}
    models.write_lora(comfy.scratch("loras", "largest.safetensors"), largest)

    def build(settings, strength, limit=None):
        job = Job("wan", settings, models.WAN_MEDIUM, limit)
        if strength:
            job.patched("LoraLoaderModelOnly", lora_name="largest.safetensors", strength_model=strength)
        return job.latent()

    expected, limit = comfy.reference(*build(STOCK, 1.0)), {"vram_gb": 0.25}
    comfy.run(*build(None, 0, limit))  # which fills the card
    without = held_bytes()["cuda:0"]
    assert comfy.digest(*build(None, 1.0, limit)) == expected
    sampling = stage(report(comfy), "sample")
    assert held_bytes()["cuda:0"] == without
    assert sampling["measured_mb"][card.uuid] <= 256 - 64  # with the allowance untouched


@pytest.mark.usefixtures("merging_order")
def test_nor_do_the_merges_of_repeated_layers(comfy, card, merges):
    """Each of the largest takes 224 MiB, of which the arena's room covers 80."""
    models.write_wan(comfy.scratch("diffusion_models", "wide.safetensors"), 2048, 8192, 3)
    models.write_wan_lora(comfy.scratch("loras", "wide.safetensors"), architectures.wan(2048, 8192, 3))

    def build(settings, strength, seed=1):
        job = Job("wan", settings, "wide.safetensors", {"vram_gb": 0.5})
        if strength:
            job.patched("LoraLoaderModelOnly", lora_name="wide.safetensors", strength_model=strength)
        return job.latent(seed=seed, steps=1)

    expected = {strength: comfy.reference(*build(STOCK, strength)) for strength in (1.0, 0.5)}
    comfy.run(*build(None, 0))
    without = held_bytes()
    for strength in expected:
        assert comfy.digest(*build(None, strength)) == expected[strength]
        assert held_bytes()["cuda:0"] == without["cuda:0"] and without["cpu"]
        assert stage(report(comfy), "sample")["measured_mb"][card.uuid] <= 512 - 64
    read, merges[:] = bytes_read(), []
    comfy.run(*build(None, 0.5, seed=2))
    assert (bytes_read(), merges) == (read, [])

"""The Loader's outputs under ComfyUI's own nodes, and the staged nodes against theirs."""

import copy

import nodes
import pytest
import safetensors.torch
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper

from harness import Failed, attributes, call
from jobs import DISK, PLACEMENTS, RESIDENT, STOCK, Job, bytes_read, held_bytes
from testbed import models
from testbed.testbed_nodes import digest

both_ends = pytest.mark.parametrize("settings", [RESIDENT, DISK], ids=["resident", "disk"])


def same_as_stock(comfy, build, settings):
    """`build` makes a job's graph and outputs from its settings."""
    expected = comfy.reference(*build(STOCK))
    assert comfy.digest(*build(settings)) == expected
    return expected


@pytest.mark.mainly("cpu")
def test_ksampler_text_encode_and_vae_decode(comfy):
    expected = comfy.reference(*Job("sd15", STOCK).with_lora().picture())
    assert comfy.digest(*Job("sd15", DISK, staged_nodes=False).with_lora().picture()) == expected


@pytest.mark.mainly("cpu")
def test_staged_nodes_take_stock_models(comfy):
    expected = comfy.reference(*Job("sd15", STOCK).with_lora(False).picture())
    assert comfy.digest(*Job("sd15", STOCK, staged_nodes=True).picture()) == expected


@pytest.mark.parametrize("staged_nodes", [True, False], ids=["staged", "stock"])
@pytest.mark.mainly("cpu")
def test_custom_advanced_sampler(comfy, staged_nodes):
    def build(settings):
        job = Job("wan", settings)
        add, (positive, negative) = job.graph.add, job.conditioning()
        sampler = add(
            "StagehandSamplerCustomAdvanced"
            if staged_nodes and settings != STOCK
            else "SamplerCustomAdvanced",
            noise=add("RandomNoise", noise_seed=3),
            guider=add("CFGGuider", model=job.model, positive=positive, negative=negative, cfg=2.0),
            sampler=add("KSamplerSelect", sampler_name="heun"),
            sigmas=add("BasicScheduler", model=job.model, scheduler="simple", steps=2, denoise=1.0),
            latent_image=job.empty_latent(),
        )
        return job.graph, sampler[0], sampler[1]

    same_as_stock(comfy, build, DISK)


@pytest.mark.mainly("gpu")
def test_advanced_sampler_hands_over_between_two_models(comfy):
    def build(settings):
        job = Job("wan", settings)
        latent, (positive, negative) = job.empty_latent(), job.conditioning()
        for start, model in ((0, job.model), (2, job.load(settings, models.WAN_B)[0])):
            latent = job.graph.add(
                "KSamplerAdvanced" if settings == STOCK else "StagehandSamplerAdvanced",
                model=model, positive=positive, negative=negative, latent_image=latent, noise_seed=5, steps=4,
                cfg=2.0, sampler_name="euler", scheduler="simple", start_at_step=start, end_at_step=start + 2,
                add_noise="disable" if start else "enable",
                return_with_leftover_noise="disable" if start else "enable",
            )  # fmt: skip
        return job.graph, latent

    same_as_stock(comfy, build, DISK)


@pytest.mark.parametrize("settings", PLACEMENTS.values(), ids=PLACEMENTS)
@pytest.mark.parametrize("lora", [False, True], ids=["alone", "over_a_lora"])
@pytest.mark.mainly("gpu")
def test_hook_lora_on_one_conditioning_with_keyframes(comfy, settings, lora):
    def build(settings):
        job = Job("wan", settings).with_lora(lora, 0.5)
        add, (positive, negative) = job.graph.add, job.conditioning()
        hooks = add("CreateHookLoraModelOnly", lora_name=models.WAN_LORA, strength_model=1.0)
        keyframes = add("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
        keyframes = add("CreateHookKeyframe", strength_mult=0.3, start_percent=0.4, prev_hook_kf=keyframes)
        hooks = add("SetHookKeyframes", hooks=hooks, hook_kf=keyframes)
        hooked = add(
            "ConditioningSetProperties", cond_NEW=positive, strength=1.0, set_cond_area="default", hooks=hooks
        )
        return job.graph, job.sample(steps=4, conditioning=(hooked, negative))

    plain = comfy.reference(*Job("wan", STOCK).with_lora(lora, 0.5).latent(steps=4))
    assert same_as_stock(comfy, build, settings) != plain
    assert comfy.digest(*Job("wan", settings).with_lora(lora, 0.5).latent(steps=4)) == plain


@pytest.mark.mainly("cpu")
def test_a_hook_lora_on_scaled_fp8_weights_gives_what_the_lora_gives(comfy):
    """Stock 0.33 fails on this graph, so it is no reference."""

    def latent(settings, lora=False, hooked=False):
        job = Job("wan", settings, models.WAN_FP8_SCALED).with_lora(lora)
        add, conditioning = job.graph.add, job.conditioning()
        if hooked:
            hooks = add("CreateHookLoraModelOnly", lora_name=models.WAN_LORA, strength_model=1.0)
            properties = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
            conditioning = [
                add("ConditioningSetProperties", cond_NEW=each, **properties) for each in conditioning
            ]
        return comfy.run(*job.latent(conditioning=conditioning))["samples"]

    plain, merged, hooked = latent(DISK), latent(DISK, lora=True), latent(DISK, hooked=True)
    assert (hooked - merged).norm() < 0.3 * (plain - merged).norm()
    assert latent(RESIDENT, hooked=True).equal(hooked)


@pytest.mark.mainly("cpu")
def test_hook_lora_on_the_text_encoder(comfy):
    def build(settings, hooked=True):
        job = Job("sd15", settings)
        if hooked:
            hooks = job.graph.add(
                "CreateHookLora", lora_name=models.SD15_LORA, strength_model=1.0, strength_clip=1.0
            )
            job.clip = job.graph.add(
                "SetClipHooks", clip=job.clip, hooks=hooks, apply_to_conds=False, schedule_clip=False
            )[0]
        return job.graph, job.conditioning()[0]

    assert same_as_stock(comfy, build, DISK) != comfy.digest(*build(DISK, hooked=False))


@pytest.mark.mainly("gpu")
def test_controlnet(comfy):
    def build(settings):
        job = Job("sd15", settings)
        return job.graph, job.sample(conditioning=job.controlled())

    assert same_as_stock(comfy, build, DISK) != comfy.digest(*Job("sd15", DISK).latent())


@pytest.mark.parametrize(
    ("first", "second"), [(DISK, RESIDENT), (RESIDENT, STOCK), (STOCK, DISK)], ids=["both", "first", "second"]
)
@pytest.mark.mainly("gpu")
def test_merging_models_that_were_just_used_with_a_lora(comfy, first, second):
    def build(first, second):
        job = Job("wan", second, models.WAN_B, staged_nodes=False)
        base, used = job.model, job.with_lora().sample()
        # Waits for the sampler, so that the other model is loaded and patched when it is merged.
        after = call(job.graph, base, lambda model: model, after=used)
        job.model = job.graph.add("ModelMergeSimple", model1=job.load(first)[0], model2=after, ratio=0.3)[0]
        return job.latent()

    expected = comfy.digest(*build(STOCK, STOCK))
    assert comfy.digest(*build(first, second)) == expected != comfy.reference(*Job("wan", STOCK).latent())


def saved(comfy, graph, node_type, **inputs):
    graph.add(node_type, filename_prefix="saved/model", **inputs)
    comfy.run(graph)
    files = sorted((comfy.base_dir / "output" / "saved").iterdir())
    tensors = {
        name: tensor for path in files for name, tensor in safetensors.torch.load(path.read_bytes()).items()
    }
    for path in files:
        path.unlink()
    return {
        name: digest(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor)
        for name, tensor in tensors.items()
    }


@both_ends
@pytest.mark.parametrize("file", [models.WAN, models.WAN_FP8_SCALED])
@pytest.mark.mainly("cpu")
def test_saving_a_model_with_its_lora(comfy, settings, file):
    def save(settings, lora=True):
        job = Job("wan", settings, file).with_lora(lora)
        return saved(comfy, job.graph, "ModelSave", model=job.model)

    expected = save(STOCK)
    assert save(settings) == expected != save(settings, lora=False)


@pytest.mark.parametrize("node_type", ["CheckpointSave", "CLIPSave", "VAESave"])
@pytest.mark.mainly("cpu")
def test_saving_a_checkpoint_and_its_parts(comfy, node_type):
    def save(settings):
        job = Job("sd15", settings).with_lora()
        inputs = {name: getattr(job, name) for name in ("model", "clip", "vae")}
        required = nodes.NODE_CLASS_MAPPINGS[node_type].INPUT_TYPES()["required"]
        tensors = saved(
            comfy, job.graph, node_type, **{name: inputs[name] for name in inputs if name in required}
        )
        # The file has no such weight, and stock saves uninitialised memory for it.
        return {name: each for name, each in tensors.items() if "text_projection" not in name}

    expected = save(STOCK)
    assert len(expected) > 100 and save(DISK) == expected


@both_ends
@pytest.mark.falls_back
@pytest.mark.mainly("gpu")
def test_a_lora_that_widens_a_layer(comfy, settings):
    shapes = []

    def build(settings):
        def widen(model):
            model = model.clone()
            model.add_patches(
                {"diffusion_model.head.head.bias": ("diff", (torch.ones(64), {"pad_weight": True}))}
            )
            model.add_patches(
                {
                    "diffusion_model.text_embedding.0.weight": (
                        "diff",
                        (torch.ones(128, 4100) / 99, {"pad_weight": True}),
                    )
                }
            )
            job.first_layer = model.model.diffusion_model.text_embedding[0]
            return model

        job = Job("wan", settings)
        job.model = call(job.graph, job.model, widen)[0]
        job.each_step(lambda: shapes.append(tuple(job.first_layer.weight.shape)))
        wide = job.graph.add("TestbedConditioning", seed=1, tokens=8, width=4100)
        return job.graph, job.sample(conditioning=(wide, wide))

    assert comfy.digest(*build(STOCK)) == comfy.digest(*build(settings))
    assert set(shapes) == {(128, 4100)}
    assert comfy.digest(*Job("wan", settings).latent()) == comfy.reference(*Job("wan", STOCK).latent())


def scale_in_place(layer):
    layer.weight.mul_(1.5)


def write_through_a_view(layer):
    layer.weight.data[:7, 3:] = 0.25


def assign_data(layer):
    layer.weight.data = layer.weight.data * 2


def assign_and_restore(layer):
    original = layer.weight.data
    layer.weight.data = torch.zeros_like(original)
    layer.weight.data = original
    layer.bias.data = layer.bias.data.flip(0)


def replace_parameter(layer):
    layer.weight = torch.nn.Parameter(layer.weight.flip(0), requires_grad=False)


@both_ends
@pytest.mark.parametrize(
    "edit", [scale_in_place, write_through_a_view, assign_data, assign_and_restore, replace_parameter]
)
@pytest.mark.mainly("cpu")
def test_a_weight_edited_by_another_node_is_kept(comfy, settings, edit):
    def build(settings):
        job = Job("wan", settings)
        job.model = call(job.graph, job.model, lambda m: edit(m.model.diffusion_model.blocks[0].ffn[0]) or m)[
            0
        ]
        released = job.graph.add("StagehandRelease", value=job.with_lora().sample(), scope="all")
        return job.graph, job.sample(latent=released)

    assert comfy.digest(*build(settings)) == comfy.digest(*build(STOCK))


def test_moving_or_copying_the_module_directly(comfy):
    expected = comfy.reference(*Job("wan", STOCK).picture())
    job = Job("wan", DISK)

    def move(model):
        model.model.to("cpu")
        assert bytes_read(models.WAN) == 0
        return model

    def duplicate(vae):
        vae.first_stage_model.decoder = copy.deepcopy(vae.first_stage_model.decoder)
        return vae

    job.model, job.vae = call(job.graph, job.model, move)[0], call(job.graph, job.vae, duplicate)[0]
    assert comfy.digest(*job.picture()) == expected


@pytest.mark.cpu_only
@pytest.mark.mainly("cpu")
def test_a_compiled_model_streams(comfy):
    def compiled(model):
        model = model.clone()
        set_torch_compile_wrapper(model=model, backend="eager")  # traces as any backend does
        return model

    expected = comfy.reference(*Job("wan", STOCK).with_lora().latent())
    job = Job("wan", DISK).with_lora()
    job.model = call(job.graph, job.model, compiled)[0]
    assert comfy.digest(*job.latent()) == expected


def test_a_bypass_lora(comfy):
    if "LoraLoaderBypassModelOnly" not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip("this ComfyUI has no bypass LoRAs")

    def build(settings):
        lora = {"lora_name": models.WAN_LORA, "strength_model": 1.0}
        return Job("wan", settings).patched("LoraLoaderBypassModelOnly", **lora).latent()

    assert same_as_stock(comfy, build, DISK) != comfy.digest(*Job("wan", DISK).latent())


def test_stock_device_select_nodes(comfy, machine):
    if "SelectModelDevice" not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip("this ComfyUI has no device-select nodes")
    expected = comfy.reference(*Job("wan", STOCK).with_lora().picture())
    job = Job("wan", RESIDENT).with_lora().patched("SelectModelDevice", device="gpu:1")
    job.vae = job.graph.add("SelectVAEDevice", vae=job.vae, device="gpu:1")[0]
    assert comfy.digest(*job.picture()) == expected
    assert set(held_bytes()) == {"cuda:1"}


@pytest.mark.cpu_only
@pytest.mark.mainly("cpu")
def test_training_is_refused_by_name(comfy):
    def train(model):
        with torch.inference_mode(False):
            model.model.diffusion_model.blocks[0].ffn[0](torch.ones(1, 128, requires_grad=True))

    job = Job("wan", DISK)
    with pytest.raises(Failed, match=r"wan\.safetensors comes from a Stagehand Loader, which cannot train"):
        comfy.run(job.graph, call(job.graph, job.model, train))


def test_nothing_of_comfyui_or_torch_is_replaced(comfy):
    def replaced(before, after):
        return [key for key in before if after.get(key) is not before[key]]

    assert replaced(comfy.attributes_before_import, comfy.attributes_after_import) == []
    comfy.run(*Job("wan", STOCK).with_lora().picture())  # libraries set themselves up on first use
    before = attributes()
    comfy.run(*Job("wan", DISK).with_lora().picture())
    assert len(before) > 10_000 and replaced(before, attributes()) == []

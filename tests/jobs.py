"""The same small jobs on stock nodes and on staged ones."""

from comfyui_stagehand.placement.comfyui.models.kinds import AUXILIARY_KINDS
from comfyui_stagehand.placement.comfyui.session.state import SESSION
from harness import call
from testbed import models
from testbed.graphs import Graph
from testbed.workflows import vram

RESIDENT = vram("cuda cuda cuda cuda")
RAM = vram("cpu cpu disk cuda")
DISK = vram("disk disk disk cuda")
PLACEMENTS = {"resident": RESIDENT, "ram": RAM, "disk": DISK}
STOCK = "stock"

FAMILIES = {
    "sd15": ([models.SD15], models.SD15_LORA),
    "flux": ([models.FLUX, models.CLIP_L, models.FLUX_VAE], models.FLUX_LORA),
    "wan": ([models.WAN, models.WAN_VAE], models.WAN_LORA),
}


def add_config(graph, file, settings=None, **inputs):
    if settings:
        inputs["vram_config"] = graph.add("StagehandVRAMConfig", **settings)
    return graph.add("StagehandModelConfig", file=file, **inputs)


def add_loader(graph, files, settings=None, limit=None, clip_type="auto", policy=None):
    """Each of `files` is a name or a ModelConfig node."""
    configs = [add_config(graph, file, settings) if isinstance(file, str) else file for file in files]
    merged = graph.add(
        "StagehandMergeModelConfigs", **{f"model_config_{n}": c for n, c in enumerate(configs, 1)}
    )
    limits = (
        {"vram_limit": graph.add("StagehandVRAMLimit", **{"vram_gb": 0, "ram_gb": 0, **limit})}
        if limit
        else {}
    )
    if policy is not None:
        limits["policy"] = graph.add("StagehandPolicy", **{"mode": "auto", **policy})
    return graph.add("StagehandLoader", model_configs=merged, clip_type=clip_type, **limits)


def add_auxiliary(graph, loader, file, settings=None, **config):
    """`loader` is Stagehand's node. With STOCK, ComfyUI's for that kind takes its place."""
    if settings != STOCK:
        return graph.add(loader, model_config=add_config(graph, file, settings, **config))
    stock = AUXILIARY_KINDS[loader].stock_loader
    return graph.add(stock.node, **{stock.input: file})


class Job:
    """`settings` is STOCK for stock's loaders, or None for a Loader with no VRAM Config."""

    def __init__(
        self, family, settings, file=None, limit=None, staged_nodes=None, weight_dtype="default", policy=None
    ):
        self.graph = Graph()
        self.family, self.policy = family, policy
        # A pass of these takes seconds. The small ones cover what differs in a second step.
        self.steps = 1 if family == "flux" or file == models.WAN_MEDIUM else 2
        self.staged_nodes = settings != STOCK if staged_nodes is None else staged_nodes
        self.model, self.clip, self.vae = self.load(settings, file, limit, weight_dtype)

    def load(self, settings, file=None, limit=None, weight_dtype="default"):
        first, *others = FAMILIES[self.family][0]
        file, add = file or first, self.graph.add
        if settings != STOCK:
            loader = add_loader(self.graph, [file, *others], settings, limit, policy=self.policy)
        elif not others:
            loader = add("CheckpointLoaderSimple", ckpt_name=file)
        else:
            model = add("UNETLoader", unet_name=file, weight_dtype=weight_dtype)
            clip = add("CLIPLoader", clip_name=models.CLIP_L, type="stable_diffusion")
            return model[0], clip[0], add("VAELoader", vae_name=others[-1])[0]
        return loader[0], loader[1], loader[2]

    def with_lora(self, enabled=True, strength=1.0):
        inputs = {"model": self.model, "lora_name": FAMILIES[self.family][1], "strength_model": strength}
        if enabled and self.family == "sd15":
            lora = self.graph.add("LoraLoader", clip=self.clip, strength_clip=strength, **inputs)
            self.model, self.clip = lora[0], lora[1]
        elif enabled:
            self.model = self.graph.add("LoraLoaderModelOnly", **inputs)[0]
        return self

    def patched(self, node_type, **inputs):
        self.model = self.graph.add(node_type, model=self.model, **inputs)[0]
        return self

    def changed(self, change):
        """Gives `change` a clone of the model to patch."""

        def patch(model):
            change(model := model.clone())
            return model

        self.model = call(self.graph, self.model, patch)[0]
        return self

    def each_step(self, function):
        """Calls `function` before every pass of the diffusion model."""

        def wrapper(apply_model, inputs):
            function()
            return apply_model(inputs["input"], inputs["timestep"], **inputs["c"])

        return self.changed(lambda model: model.set_model_unet_function_wrapper(wrapper))

    def conditioning(self, text="a red fox"):
        add = self.graph.add
        if self.family == "wan":
            return [add("TestbedConditioning", seed=seed, tokens=8, width=4096)[0] for seed in (1, 2)]
        if self.staged_nodes:
            encoded = add("StagehandTextEncode", clip=self.clip, positive=text, negative="blurry")
            return encoded[0], encoded[1]
        return [add("CLIPTextEncode", clip=self.clip, text=each)[0] for each in (text, "blurry")]

    def controlled(self):
        """The conditioning, with a ControlNet."""
        add, (positive, negative) = self.graph.add, self.conditioning()
        applied = add(
            "ControlNetApplyAdvanced", positive=positive, negative=negative,
            control_net=add("ControlNetLoader", control_net_name=models.SD15_CONTROL),
            image=add("EmptyImage", width=32, height=32, batch_size=1, color=0x808080),
            strength=1.0, start_percent=0.0, end_percent=1.0,
        )  # fmt: skip
        return applied[0], applied[1]

    def empty_latent(self):
        if self.family == "wan":
            return self.graph.add("EmptyHunyuanLatentVideo", width=32, height=32, length=5, batch_size=1)
        return self.graph.add("EmptyLatentImage", width=32, height=32, batch_size=1)

    def sample(self, seed=1, steps=None, conditioning=None, latent=None):
        positive, negative = conditioning or self.conditioning()
        return self.graph.add(
            "StagehandSampler" if self.staged_nodes else "KSampler",
            model=self.model, positive=positive, negative=negative, seed=seed, steps=steps or self.steps,
            latent_image=latent or self.empty_latent(), cfg=1.0 if self.family == "flux" else 3.0,
            sampler_name="euler", scheduler="simple", denoise=1.0,
        )  # fmt: skip

    def latent(self, **sampling):
        """The graph and its output, ready for `comfy.digest`."""
        return self.graph, self.sample(**sampling)

    def picture(self, **sampling):
        latent = self.sample(**sampling)
        decode = "StagehandVAEDecode" if self.staged_nodes else "VAEDecode"
        return self.graph, latent, self.graph.add(decode, samples=latent, vae=self.vae)


def staged_models(name=""):
    """The living models whose title has `name` in it, most recently used last."""
    return [model for model in SESSION.ledger.models if name in model.title]


def bytes_read(name=""):
    return sum(file.bytes_read for file in {file for model in staged_models(name) for file in model.files})


def held_bytes(name=""):
    """By device name, leaving out devices that hold nothing."""
    held = {}
    for model in staged_models(name):
        for device in model.devices() | model.cards():
            held[str(device)] = held.get(str(device), 0) + model.bytes_on(device)
    return {device: size for device, size in held.items() if size}

"""Stagehand: ComfyUI nodes that put model weights where the workflow says."""

import server
from comfy_api.latest import ComfyExtension, io

from .nodes import configs, loader, release, routes, samplers, text, vae
from .placement.comfyui.analysis import gate


class Stagehand(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            configs.VRAMConfig,
            configs.ModelConfigNode,
            configs.MergeModelConfigs,
            configs.VRAMLimit,
            loader.Loader,
            text.TextEncode,
            samplers.Sampler,
            samplers.SamplerAdvanced,
            samplers.SamplerCustomAdvanced,
            vae.VAEDecode,
            vae.VAEEncode,
            vae.VAEDecodeAudio,
            release.Release,
        ]


async def comfy_entrypoint() -> Stagehand:
    # Here, because older ComfyUI never calls an extension's `on_load`.
    routes.register(server.PromptServer.instance.routes)
    server.PromptServer.instance.add_on_prompt_handler(gate.on_prompt)
    return Stagehand()

"""What ComfyUI is given."""

import server
from comfy_api.latest import ComfyExtension, io

from ..placement.comfyui.analysis import gate
from . import configs, loader, policy, release, routes, samplers, text, vae


class Stagehand(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            configs.VRAMConfig,
            configs.ModelConfigNode,
            configs.MergeModelConfigs,
            configs.VRAMLimit,
            policy.PolicyNode,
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


def start() -> Stagehand:
    # Here, because older ComfyUI never calls an extension's `on_load`.
    routes.register(server.PromptServer.instance.routes)
    server.PromptServer.instance.add_on_prompt_handler(gate.on_prompt)
    return Stagehand()

"""Stagehand: ComfyUI nodes that put model weights where the workflow says."""

from comfy_api.latest import ComfyExtension, io

from .nodes import configs, loader, release, samplers, text, vae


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
    return Stagehand()

"""ComfyUI's loaders of the models that have a Stagehand loader node of their own."""

from typing import NamedTuple


class StockLoader(NamedTuple):
    node: str
    input: str  # that names the file
    folder: str


# By the id of Stagehand's node.
STOCK_LOADERS = {
    "StagehandControlNetLoader": StockLoader("ControlNetLoader", "control_net_name", "controlnet"),
    "StagehandModelPatchLoader": StockLoader("ModelPatchLoader", "name", "model_patches"),
    "StagehandCLIPVisionLoader": StockLoader("CLIPVisionLoader", "clip_name", "clip_vision"),
    "StagehandStyleModelLoader": StockLoader("StyleModelLoader", "style_model_name", "style_models"),
    "StagehandUpscaleModelLoader": StockLoader("UpscaleModelLoader", "model_name", "upscale_models"),
    "StagehandLatentUpscaleModelLoader": StockLoader(
        "LatentUpscaleModelLoader", "model_name", "latent_upscale_models"
    ),
    "StagehandAudioEncoderLoader": StockLoader("AudioEncoderLoader", "audio_encoder_name", "audio_encoders"),
    "StagehandMoGeModelLoader": StockLoader("LoadMoGeModel", "model_name", "geometry_estimation"),
    "StagehandBackgroundRemovalLoader": StockLoader(
        "LoadBackgroundRemovalModel", "bg_removal_name", "background_removal"
    ),
}

"""The pack's category and socket types."""

from comfy_api.latest import io

CATEGORY = "Stagehand"

VRAM_CONFIG = io.Custom("STAGEHAND_VRAM_CONFIG")
MODEL_CONFIG = io.Custom("STAGEHAND_MODEL_CONFIG")
VRAM_LIMIT = io.Custom("STAGEHAND_VRAM_LIMIT")
POLICY = io.Custom("STAGEHAND_POLICY")

"""The bridge to ComfyUI: its loaders, its model patcher and its memory manager."""

"""Where weights wait and how they move. Only the `comfyui` package in here imports ComfyUI."""

"""From a file to a model that ComfyUI has built around placeholders."""

"""Device maps for language models, which Transformers shards itself. Nothing here needs ComfyUI."""

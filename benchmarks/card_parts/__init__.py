"""The parts of scripts/on_gpu.py. Each has a `run` that adds to a result as it goes."""

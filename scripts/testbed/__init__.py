"""What the tests, the demo and the benchmarks share: a real ComfyUI, small models and graphs to run."""

"""From stock loaders and nodes to Stagehand's, in both of ComfyUI's graph formats."""

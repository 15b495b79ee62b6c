"""What the pack keeps while ComfyUI runs: the ledger, the caches, and the run that is under way."""

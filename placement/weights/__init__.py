"""Model files: their headers, their bytes, and tensors that stand in for those bytes."""

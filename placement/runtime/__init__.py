"""Carrying a plan out: copies of weights, the stream ahead of compute, and the ledger."""

"""Compiles, before the port opens, the kernels that vLLM's own warm-up leaves to requests."""

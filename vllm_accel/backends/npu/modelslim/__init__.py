"""Checkpoints that ModelSlim quantised. `vllm_accel.config.modelslim` reads their description."""

"""Our subclasses of vLLM's speculators, which connect them to `vllm_accel.drafters`."""

"""`vllm-accel bench`: stock vLLM and ours, side by side on one device."""

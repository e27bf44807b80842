"""The `vllm-accel` command."""

"""The plugin's logger."""

from vllm.logger import init_logger

# vLLM sets up handlers for its own namespace only.
logger = init_logger("vllm.accel")

"""Workers for vLLM's model runners."""

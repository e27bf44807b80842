"""vLLM platforms, one for each device."""

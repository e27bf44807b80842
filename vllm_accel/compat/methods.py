"""Adds a speculative method to vLLM's registry."""

from vllm.v1.worker.gpu.spec_decode import speculator_config


def register_method(name: str, config_class: type[speculator_config.SpeculatorConfig]) -> None:
    """Do what `register_speculative_method` does, while vLLM is still resolving its platform.

    Every process needs the method, and building the platform is our one hook in all of them.
    vLLM's function imports `vllm.config`, which itself needs the platform. This can go when that
    function imports nothing.
    """
    speculator_config._CUSTOM_CONFIGS[name] = config_class

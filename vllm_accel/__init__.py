"""Speculative decoding for vLLM, replayed from ACL or CUDA graphs."""


def register() -> str | None:
    """The `vllm.platform_plugins` entry point: our platform's class name, or None to stay out."""
    from vllm_accel.platform.failed import fail
    from vllm_accel.platform.selection import select_platform

    try:
        return select_platform()
    except Exception as error:  # vLLM would log it and go on with another device.
        return fail(error)

"""These tests need an NPU: `vllm-accel simulate -- pytest tests/ascend`."""

from contextlib import contextmanager
from importlib import import_module

import pytest
from vllm.platforms import current_platform
from vllm.triton_utils import dispatcher


@pytest.fixture(scope="session")
def device():
    """The NPU, set up as a worker sets it up."""
    assert current_platform.device_type == "npu", __doc__
    current_platform.register_triton_kernel_overrides()
    backend = current_platform.device_backend()
    backend.set_up_process()
    return backend.open_device(0)


@pytest.fixture(scope="session")
def stock(device):
    """A context in which vLLM has its own kernels back, but not its biased hash unless asked."""

    @contextmanager
    def context(hash_too=False):
        pairs = []
        for name, (original, _) in dispatcher._registry.items():
            module, _, attribute = name.rpartition(".")
            if hash_too or "murmur3" not in attribute:
                pairs.append((getattr(import_module(module), attribute), original))
        dispatcher._rebind_impls(pairs)
        try:
            yield
        finally:
            dispatcher._rebind_impls([pair[::-1] for pair in pairs])

    return context

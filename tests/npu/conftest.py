"""Operators, graph parameters and refusals of the NPU backend. No test starts an engine.

Run these on an Ascend host, or under `vllm-accel simulate`.
"""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch_npu") else ["*"]


@pytest.fixture(scope="session", autouse=True)
def backend():
    from vllm_accel.backends.base import current_backend

    backend = current_backend()
    backend.set_up_process()
    backend.open_device(0)
    return backend

"""Operators, graph parameters and refusals of the NPU backend. No test starts an engine.

Run these on an Ascend host, or under `vllm-accel simulate`.
"""

from functools import partial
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


@pytest.fixture
def calls(monkeypatch):
    """The names of the fused operators that have been called, in order."""
    import torch_npu

    names = []

    def spy(name, operator, *args, **kwargs):
        names.append(name)
        return operator(*args, **kwargs)

    for name in (
        "rms_norm",
        "add_rms_norm",
        "add_rms_norm_quant",
        "mrope",
        "rotary_mul",
        "apply_rotary_pos_emb",
        "swiglu",
    ):
        operator = getattr(torch_npu, f"npu_{name}")
        monkeypatch.setattr(torch_npu, f"npu_{name}", partial(spy, name, operator))
    return names

"""Our CUDA kernels against fp32, on a GPU or in Triton's interpreter. No engine.

pytest tests/cuda
CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 pytest tests/cuda
"""

import pytest
import torch


@pytest.fixture
def where(monkeypatch):
    import triton

    from vllm_accel.backends.cuda import hardware

    torch.manual_seed(0)
    if triton.knobs.runtime.interpret:
        from vllm_accel.simulator import triton_interpreter

        triton_interpreter.install()  # for bf16
        monkeypatch.setattr(hardware, "describe", lambda _: hardware.Gpu(80, 18, 163 * 1024))
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    return torch.device("cuda", 0)

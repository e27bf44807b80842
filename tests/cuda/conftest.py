"""Our CUDA kernels against fp32, on a GPU or in Triton's interpreter. No engine.

pytest tests/cuda
CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 pytest tests/cuda
"""

import pytest
import torch


def convert_by_torch(builder, source, dtype, rounding):
    """The interpreter's own conversions to and from FP8 round otherwise than a GPU's."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    if source.dtype.scalar.is_fp8():
        values = torch.tensor(source.data).view(torch.float8_e4m3fn).float()
        return builder.cast_impl(TensorHandle(values.numpy(), tl.float32), dtype)
    if not dtype.scalar.is_fp8():
        return builder.cast_impl(source, dtype)
    values = torch.tensor(builder.cast_impl(source, tl.float32).data).to(torch.float8_e4m3fn)
    return TensorHandle(values.view(torch.uint8).numpy(), dtype.scalar)


@pytest.fixture
def where(monkeypatch):
    import triton
    from triton.runtime import interpreter

    from vllm_accel.backends.cuda import hardware

    torch.manual_seed(0)
    if triton.knobs.runtime.interpret:
        from vllm_accel.simulator import triton_interpreter, triton_speedups

        triton_interpreter.install()  # for bf16
        triton_speedups.install()
        triton_speedups.prepare_language()
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fp_to_fp", convert_by_torch)
        monkeypatch.setattr(hardware, "describe", lambda _: hardware.Gpu(89, 18, 163 * 1024))
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    return torch.device("cuda", 0)

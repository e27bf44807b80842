"""Copies between the device and pinned host memory, by address and on a side stream."""

import torch

from vllm_accel.backends.npu.offloading import NpuRuntime
from vllm_accel.selftest.compare import expect_equal
from vllm_accel.selftest.registry import check

_BYTES = 1 << 15


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    engine = NpuRuntime().create_copy_engine(
        device_to_cpu=target.is_cpu, host_memory_is_pinned=True, page_sizes=[_BYTES]
    )
    batch, stream = engine.new_batch(1), engine.new_stream()
    batch.src_ptrs[0], batch.dst_ptrs[0] = source.data_ptr(), target.data_ptr()
    batch.sizes[0] = _BYTES
    stream.wait_for_compute()
    stream.submit(batch, 1)
    stream.synchronize()


@check("KV offloading", "leave --kv-offloading-size out")
def there_and_back(device: torch.device) -> None:
    expected = torch.randint(100, (3, _BYTES), dtype=torch.int8)
    host = torch.zeros(_BYTES, dtype=torch.int8, device="cpu", pin_memory=True)
    blocks = expected.to(device) + 1  # a kernel that the copy must wait for
    _copy(blocks[1], host)
    _copy(host, blocks[2])
    expect_equal(blocks, expected[[0, 1, 1]] + 1)

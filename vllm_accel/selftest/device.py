"""Sets a process up as a worker would be, with no model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from vllm_accel.backends.npu.ranks import apply_hccl_mode
from vllm_accel.errors import AccelError
from vllm_accel.platform.active import require_our_platform
from vllm_accel.selftest.process import Rank, Suite
from vllm_accel.selftest.registry import Check, checks_of

if TYPE_CHECKING:
    import torch


@contextmanager
def device_suite(rank: Rank) -> Iterator[Suite]:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all ranks are on this host
    name = require_our_platform()
    with opened_device(rank) as device:
        checks = checks_of(device.type)
        yield Suite(name, checks, partial(run_check, device=device), partial(_probe, device))


@contextmanager
def opened_device(rank: Rank) -> Iterator["torch.device"]:
    import torch
    from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
    from vllm.platforms import current_platform

    from vllm_accel.backends.base import current_backend

    if rank.count > (visible := torch.accelerator.device_count()):
        raise AccelError(
            f"--devices {rank.count} asks for more than the {visible} visible. Lower it, or name "
            f"more in {current_platform.device_control_env_var}."
        )
    backend = current_backend()
    backend.set_up_process()
    current_platform.register_triton_kernel_overrides()
    device = torch.device(current_platform.device_type, rank.index)
    if backend.capabilities.known_to_vllm:
        torch.accelerator.set_device_index(rank.index)
    else:
        backend.open_device(rank.index)
    # This module may bind names that `set_up_process` replaces.
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    config = VllmConfig(parallel_config=ParallelConfig(tensor_parallel_size=rank.count))
    if device.type == "npu":
        apply_hccl_mode(config)
    with set_current_vllm_config(config), config.kernel_config.ir_op_priority.set_priority():
        init_worker_distributed_environment(
            config, rank.index, f"file://{rank.store}", rank.index, current_platform.dist_backend
        )
        try:
            yield device
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


def run_check(check: Check, device: "torch.device") -> str | None:
    import torch

    torch.manual_seed(0)
    with torch.inference_mode():
        remark = check.run(device)
    torch.accelerator.synchronize()  # so that a late error counts against this check
    return remark


def _probe(device: "torch.device") -> None:
    """Raises if a failed check has left the device, or a capture, broken."""
    import torch

    from vllm_accel.selftest.compare import capture, expect, expect_equal

    expect(not torch.cuda.is_current_stream_capturing(), "A capture is still open.")
    with torch.inference_mode():
        ones = torch.ones(2, device=device)
        graph, doubled = capture(lambda: ones + ones)
        graph.replay()
    expect_equal(doubled, [2, 2])

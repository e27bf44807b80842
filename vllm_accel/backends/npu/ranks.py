"""What serving on several NPUs asks of the host, read from the configuration."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

# A graph holds a stream for each one that took part in its capture. torch_npu gives each
# communicator a stream, and HCCL may add one of its own.
_STREAMS_PER_COMMUNICATOR = 2


def streams_per_graph(config: "VllmConfig") -> int:
    parallel, model = config.parallel_config, config.model_config
    # Replicas of a dense model exchange nothing.
    lockstep = parallel.data_parallel_size > 1 and model is not None and model.is_moe
    return 1 + _STREAMS_PER_COMMUNICATOR * ((parallel.tensor_parallel_size > 1) + lockstep)


def missing_devices(parallel: "ParallelConfig") -> str:
    """Empty if this host has an NPU for each of its ranks, or if something else places them."""
    if parallel.distributed_executor_backend not in ("mp", "uni"):
        return ""
    needed = parallel.local_world_size * parallel.data_parallel_size_local
    if needed <= 1:
        return ""
    from torch_npu import npu

    visible = npu.device_count()
    return f"{needed} ranks on this host, {visible} visible" if needed > visible else ""

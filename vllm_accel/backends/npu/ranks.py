"""What serving on several NPUs asks of the host, read from the configuration."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

HCCL_MODE = "HCCL_OP_EXPANSION_MODE"
# In this mode a collective is a kernel of the vector cores, and HCCL adds no stream for it.
_ON_VECTOR_CORES = "AIV"
# Outside that mode HCCL also keeps streams for each group, up to this many on an A3.
_STREAMS_KEPT_BY_A_GROUP = 40
# A graph takes one more stream for each 2,000 tasks or so, and a layer is about 30 tasks.
_LAYERS_PER_STREAM = 64
# At most one graph in this many runs the whole target.
_GRAPHS_PER_TARGET_GRAPH = 8


def _num_groups(config: "VllmConfig") -> int:
    """The process groups whose collectives are captured."""
    parallel, model = config.parallel_config, config.model_config
    groups = 1 if parallel.tensor_parallel_size > 1 else 0
    # Replicas of a dense model exchange nothing.
    if parallel.data_parallel_size > 1 and model is not None and model.is_moe:
        groups += 1
    return groups


def _suits_vector_cores(config: "VllmConfig") -> bool:
    """HCCL documents that mode for one group, on one host, and may leave it to be deterministic."""
    parallel = config.parallel_config
    # A dense model's replicas may be anywhere, as long as each is on one host.
    local = parallel.nnodes == 1 and parallel.distributed_executor_backend != "ray"
    deterministic = os.getenv("HCCL_DETERMINISTIC", "").lower() in ("true", "strict")
    one_group = parallel.tensor_parallel_size > 1 and _num_groups(config) == 1
    return local and one_group and not deterministic


def hccl_mode(config: "VllmConfig") -> str:
    """The user's choice, or else AIV where it suits. Empty for HCCL's default."""
    return os.environ.get(HCCL_MODE) or (_ON_VECTOR_CORES if _suits_vector_cores(config) else "")


def apply_hccl_mode(config: "VllmConfig") -> None:
    """Before the ranks connect."""
    if mode := hccl_mode(config):
        os.environ[HCCL_MODE] = mode


def hccl_mode_warning(config: "VllmConfig") -> str | None:
    if hccl_mode(config) != _ON_VECTOR_CORES or _num_groups(config) < 2:
        return None
    return (
        f"{HCCL_MODE}=AIV is set, and this engine has two process groups. HCCL does not support "
        "that, though vllm-ascend serves so. If ranks hang or replies are wrong, unset it."
    )


def graphs_in(streams: int, config: "VllmConfig") -> int:
    """A graph holds a stream for each one that took part in its capture."""
    groups = _num_groups(config)
    per_graph: float = 1 + groups  # torch_npu gives each group a stream
    # Where AIV does not suit, HCCL may fall back to its default mode and take that one's streams.
    if hccl_mode(config) != _ON_VECTOR_CORES or not _suits_vector_cores(config):
        per_graph += groups
        streams -= groups * _STREAMS_KEPT_BY_A_GROUP
    if config.model_config is not None:
        layers = config.model_config.get_num_layers(config.parallel_config)
        per_graph += layers // _LAYERS_PER_STREAM / _GRAPHS_PER_TARGET_GRAPH
    return int(streams / per_graph)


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

"""Chooses a hybrid model's depth ceiling from the memory that there is.

A request holds one more recurrent state for each draft, even while the depth is 0. The
ceiling has to be known before any worker starts, so the cache's size here is an estimate.
"""

from dataclasses import dataclass

import torch
from vllm.config import CacheConfig, ModelConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_accel.config.weights import Weights

MIB, GIB = 2**20, 2**30
# Of the requests that would run at once with no speculation. The others wait for their first token.
LEAST_SHARE_OF_REQUESTS = 0.75
# Short contexts are the worst case: the states are then most of what a request holds.
TYPICAL_TOKENS = 1024
# Activations and graphs, and what speculation's wider graphs and the lean drafter add.
RESERVED_BYTES, SPECULATION_BYTES = 3 * GIB, GIB


@dataclass(frozen=True)
class Capacity:
    """Sizes are in bytes on one device."""

    cache: float  # with no drafter
    drafter: float  # what speculation takes from the cache
    state: float  # of one request, in all recurrent layers
    plain_states: int  # that a request holds with no speculation
    token: float  # keys and values, in all attention layers
    growth: float  # of both, because vLLM pads each group of layers to hold the drafter's
    max_num_seqs: int
    max_model_len: int

    def requests(self, ceiling: int, tokens: int = TYPICAL_TOKENS) -> int:
        """How many requests fit at once. A ceiling of 0 stands for no speculation."""
        states = self.plain_states + ceiling
        each = states * self.state + min(tokens, self.max_model_len) * self.token
        fit = (self.cache - self.drafter) / (each * self.growth) if ceiling else self.cache / each
        return max(0, min(int(fit), self.max_num_seqs))

    def ceiling(self, most: int) -> int:
        """The deepest that leaves room for enough requests, or 0 if none does."""
        fitting = (
            ceiling
            for ceiling in range(1, most + 1)
            if self.requests(ceiling) >= LEAST_SHARE_OF_REQUESTS * self.requests(0)
            # vLLM does not start unless a request of the greatest length fits.
            and self.requests(ceiling, self.max_model_len)
        )
        return max(fitting, default=0)

    def describe(self, ceiling: int) -> str:
        return (
            f"a request holds {self.plain_states + ceiling} recurrent states of "
            f"{self.state / MIB:.0f} MiB in place of {self.plain_states}, so about "
            f"{self.requests(ceiling)} requests of {min(TYPICAL_TOKENS, self.max_model_len)} "
            f"tokens fit, against {self.requests(0)} with no speculation"
        )


def has_delta_net(target: ModelConfig) -> bool:
    return hasattr(target.hf_text_config, "linear_num_value_heads")


def estimate_capacity(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, weights: Weights
) -> Capacity | None:
    """For a Gated DeltaNet model. None for others, or if nothing tells the cache's size."""
    if not (target.is_hybrid and has_delta_net(target)):
        return None
    text, ranks = (
        target.hf_text_config,
        parallel.tensor_parallel_size * parallel.pipeline_parallel_size,
    )
    recurrent = text.layer_types.count("linear_attention")
    attention = len(text.layer_types) - recurrent
    state = recurrent * _state_bytes(args, target) / ranks
    assert isinstance(target.dtype, torch.dtype)
    item = 1 if args.kv_cache_dtype.startswith("fp8") else target.dtype.itemsize
    token = attention * 2 * target.get_num_kv_heads(parallel) * target.get_head_size() * item
    token /= parallel.pipeline_parallel_size

    cache: float
    drafter = 0.0
    if args.num_gpu_blocks_override:
        # A block holds the state of as many layers as there are attention layers, or more.
        block = max(state / recurrent * attention, (args.block_size or 0) * token)
        cache = args.num_gpu_blocks_override * block
    elif args.kv_cache_memory_bytes:
        cache = args.kv_cache_memory_bytes
    elif weights.tensors:
        sizes = {name: tensor.num_bytes / ranks for name, tensor in weights.tensors.items()}
        mtp = sum(size for name, size in sizes.items() if "mtp" in name)
        loaded = (sum(sizes.values()) - mtp) / (2 if _quantises_on_load(args, target) else 1)
        share = args.gpu_memory_utilization or CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION
        usable = current_platform.device_memory_bytes() * share
        cache = usable - (loaded - args.cpu_offload_gb * GIB) - RESERVED_BYTES
        drafter = mtp + SPECULATION_BYTES
    else:
        return None
    return Capacity(
        cache=cache,
        drafter=drafter,
        state=state,
        # For the prefix cache, vLLM also keeps the state at the request's last block edge.
        plain_states=2 if args.enable_prefix_caching else 1,
        token=token,
        growth=1 if args.num_gpu_blocks_override else 1 + 1 / max(attention, 1),
        max_num_seqs=args.max_num_seqs or 2**31,
        max_model_len=target.max_model_len,
    )


def _quantises_on_load(args: EngineArgs, target: ModelConfig) -> bool:
    return bool(args.quantization) and not getattr(target.hf_config, "quantization_config", None)


def _state_bytes(args: EngineArgs, target: ModelConfig) -> int:
    """Of one layer: a matrix for each value head, and the convolution's last inputs."""
    text = target.hf_text_config
    values = text.linear_num_value_heads * text.linear_value_head_dim
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    dtypes = (args.mamba_ssm_cache_dtype, getattr(text, "mamba_ssm_dtype", None))
    named = next((d for d in (*dtypes, args.mamba_cache_dtype) if d not in (None, "auto")), None)
    matrices = values * text.linear_key_head_dim * (4 if named == "float32" else 2)
    return matrices + (2 * keys + values) * (text.linear_conv_kernel_dim - 1) * 2

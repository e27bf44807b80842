"""Chooses a hybrid model's depth ceiling from the memory that there is.

With ReplaySSM, each recurrent state grows by a ring. Without it, a request holds one more state for
each draft. Both follow the ceiling, even while the depth is 0. It has to be known before any worker
starts, so the cache's size here is an estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm, prod

import torch
from vllm.config import CacheConfig, ModelConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
from vllm.platforms import current_platform
from vllm.utils.math_utils import round_up

from vllm_accel.config.options import HYBRID_CEILING
from vllm_accel.config.weights import Weights

MIB, GIB = 2**20, 2**30
# Of the requests that would run at once with no speculation. The others wait for their first token.
LEAST_SHARE_OF_REQUESTS = 0.75
# Short contexts are the worst case: the states are then most of what a request holds.
TYPICAL_TOKENS = 1024
# Activations and graphs, and what speculation's wider graphs and the lean drafter add.
RESERVED_BYTES, SPECULATION_BYTES = 3 * GIB, GIB
# A prompt's state is saved for the prefix cache between two chunks of the kernel, of this size.
CHECKPOINT_TOKENS = 64


@dataclass(frozen=True)
class Capacity:
    """Sizes are in bytes on one device."""

    cache: float  # with no drafter
    drafter: float  # what speculation takes from the cache
    state: Sequence[float]  # by ceiling: one state, in all recurrent layers
    states: Sequence[int]  # by ceiling: how many a request holds
    token: float  # keys and values, in all attention layers
    growth: float  # of both, because vLLM pads each group of layers to hold the drafter's
    max_num_seqs: int
    max_model_len: int

    def requests(self, ceiling: int, tokens: int = TYPICAL_TOKENS) -> int:
        """How many requests fit at once. A ceiling of 0 stands for no speculation."""
        each = self.states[ceiling] * self.state[ceiling]
        each += min(tokens, self.max_model_len) * self.token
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
            f"a request's recurrent states take {self.states[ceiling]} x "
            f"{self.state[ceiling] / MIB:.0f} MiB in place of {self.states[0]} x "
            f"{self.state[0] / MIB:.0f}, so about "
            f"{self.requests(ceiling)} requests of {min(TYPICAL_TOKENS, self.max_model_len)} "
            f"tokens fit, against {self.requests(0)} with no speculation"
        )


def has_delta_net(target: ModelConfig) -> bool:
    return hasattr(target.hf_text_config, "linear_num_value_heads")


def estimate_capacity(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, weights: Weights, ring: int
) -> Capacity | None:
    """For a Gated DeltaNet model. None for others, or if nothing tells the cache's size.

    `ring` is ReplaySSM's buffer length, or 0 for a state for each draft.
    """
    if not (target.is_hybrid and has_delta_net(target)):
        return None
    text, ranks = (
        target.hf_text_config,
        parallel.tensor_parallel_size * parallel.pipeline_parallel_size,
    )
    recurrent = text.layer_types.count("linear_attention")
    attention = len(text.layer_types) - recurrent
    assert isinstance(target.dtype, torch.dtype)
    item = 1 if args.kv_cache_dtype.startswith("fp8") else target.dtype.itemsize
    layer_token = 2 * target.get_num_kv_heads(parallel) * target.get_head_size() * item
    token = attention * layer_token / parallel.pipeline_parallel_size
    # vLLM pads a layer's state to the keys and values of a block.
    multiple = lcm(args.block_size or 16, CHECKPOINT_TOKENS if args.enable_prefix_caching else 1)
    ceilings = range(HYBRID_CEILING + 1)
    pages = [
        round_up(_state_bytes(args, target, parallel, ceiling, ring), multiple * layer_token)
        for ceiling in ceilings
    ]

    cache: float
    drafter = 0.0
    if args.num_gpu_blocks_override:
        # A block holds the state of as many layers as there are attention layers, or more.
        block = pages[0] * attention / parallel.pipeline_parallel_size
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
    # For the prefix cache, vLLM also keeps the state at the request's last block edge.
    plain_states = 2 if args.enable_prefix_caching else 1
    return Capacity(
        cache=cache,
        drafter=drafter,
        state=[page * recurrent / parallel.pipeline_parallel_size for page in pages],
        states=[plain_states if ring else plain_states + ceiling for ceiling in ceilings],
        token=token,
        growth=1 if args.num_gpu_blocks_override else 1 + 1 / max(attention, 1),
        max_num_seqs=args.max_num_seqs or 2**31,
        max_model_len=target.max_model_len,
    )


def _quantises_on_load(args: EngineArgs, target: ModelConfig) -> bool:
    return bool(args.quantization) and not getattr(target.hf_config, "quantization_config", None)


def _state_bytes(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, ceiling: int, ring: int
) -> int:
    """Of one layer: the convolution's last inputs, a matrix for each value head, and any ring."""
    text = target.hf_text_config
    has_ring = ring and (ceiling or args.use_replayssm)
    shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(
        1,  # The heads may not divide among the ranks, and vLLM has its own error for that.
        text.linear_num_key_heads,
        text.linear_num_value_heads,
        text.linear_key_head_dim,
        text.linear_value_head_dim,
        text.linear_conv_kernel_dim,
        num_spec=ceiling,
        replayssm_buffer_len=ring if has_ring else None,
    )
    dtypes = (args.mamba_ssm_cache_dtype, getattr(text, "mamba_ssm_dtype", None))
    named = next((d for d in (*dtypes, args.mamba_cache_dtype) if d not in (None, "auto")), None)
    item = 4 if named == "float32" else 2
    # The ring holds updates, keys and decays, and has two counters.
    items = (2, item, item, item, 4, 4)
    whole = sum(prod(shape) * size for shape, size in zip(shapes, items, strict=False))
    return int(whole // parallel.tensor_parallel_size)

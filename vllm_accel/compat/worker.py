"""Patches of vLLM's worker and model runner, for any device."""

import sys
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from vllm_accel.compat.patching import patched


@contextmanager
def graph_support_ignoring(draft_layers: Set[str]) -> Iterator[None]:
    """Choose the target's graph mode from the target's layers alone.

    The runner takes the weakest support among all layers, so one draft layer can cost the
    target its full graphs. This can go when the runner passes `checked_layer_names`.
    """
    from vllm.v1.worker.gpu import attn_utils

    judge = attn_utils.get_attn_cg_support

    def judge_target(groups: Any, config: Any, checked_layer_names: Set[str] | None = None) -> Any:
        if checked_layer_names is None:
            layers = {name for row in groups for group in row for name in group.layer_names}
            checked_layer_names = layers - draft_layers
        return judge(groups, config, set(checked_layer_names))

    with patched(attn_utils, "get_attn_cg_support", judge_target):
        yield


def split_attention_up_to(builders: Iterable[Any], tokens: int) -> None:
    """Keep FlashAttention's fixed number of splits to batches that a full graph can take.

    vLLM also fixes it for piecewise graphs, where attention runs eagerly. Each wider prompt then
    takes a new scratch buffer, 512 MiB for 1,024 tokens of an 8B model, and the allocator keeps
    them all. This can go when the builder is told which batches run in full graphs.
    """
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    for builder in builders:
        if isinstance(builder, FlashAttentionMetadataBuilder) and builder.max_cudagraph_size:
            builder.max_cudagraph_size = min(builder.max_cudagraph_size, tokens)


class _CacheWritten(Exception):
    """Unwinds a forward pass. No flag can reach into a compiled model."""


@contextmanager
def stopping_before_attention(layer: Any) -> Iterator[None]:
    """End the enclosed forward pass once `layer` has written its keys and values.

    With no drafts to make, vLLM still runs the drafter's attention and MLP and drops the result.
    This can go when its `skip_sample` leaves them out.
    """

    def stop(*_args: object, **_kwargs: object) -> None:
        raise _CacheWritten

    with patched(layer.impl, "forward", stop), suppress(_CacheWritten):
        yield


@contextmanager
def capturable_gdn_metadata() -> Iterator[None]:
    """Let a graph capture the Gated DeltaNet metadata of a uniform decode batch.

    The builder uploads a mask of its speculative rows from a temporary host buffer, which a
    replay would read after it was freed. In such a batch every row is speculative, so the
    mask can be made on the device. This can go when the builder keeps that buffer.
    """
    import torch
    from vllm.v1.attention.backends import gdn_attn

    def all_rows(mask: torch.Tensor, device: torch.device) -> torch.Tensor:
        assert mask.dtype == torch.bool and mask.all(), "not a uniform decode batch"
        return torch.ones_like(mask, device=device)

    with patched(gdn_attn, "async_tensor_h2d", all_rows):
        yield


@contextmanager
def attention_replaced(layers: Iterable[Any], attend: Callable[..., None]) -> Iterator[None]:
    """Have each of `layers` call `attend(layer, query, output)`, for a capture.

    vLLM's attention takes no tree mask. Its cache write is a separate operator, and stays. This
    can go when attention metadata can carry a mask.
    """

    def forward(
        layer: Any,
        query: Any,
        _key: Any,
        _value: Any,
        _cache: Any,
        _metadata: Any,
        output: Any,
        **_scales: object,
    ) -> None:
        attend(layer, query, output)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(patched(layer.impl, "forward", forward))
        yield


def forward_replaced(model: Any, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have a speculator's model run `forward`, for a capture.

    The speculator calls its model for logits and embeddings too, so no stand-in can take the
    model's place. This can go when it calls the forward pass in a method of its own.
    """
    return patched(model, "forward", forward)


def dispatching_to(agreement: object) -> AbstractContextManager[None]:
    """Give vLLM's runner the result of a data-parallel agreement that has already been made.

    Each step has exactly one such collective, and the fast path needs its result to decide
    whether to run. This can go when the runner dispatches in a method of its own.
    """
    from vllm.v1.worker.gpu import model_runner

    return patched(model_runner, "dispatch_cg_and_sync_dp", lambda *_args, **_kwargs: agreement)


def watch_eagerly(runner: Any, before_step: Callable[[Any], None]) -> None:
    """From now on, run the target with no graphs, and show `before_step` each `InputBatch`.

    No callback runs in a graph. This can go when vLLM can begin to report routed experts after
    its start, at no cost until then.
    """
    prepare = runner.prepare_inputs

    def prepare_and_show(*args: Any, **kwargs: Any) -> Any:
        before_step(batch := prepare(*args, **kwargs))
        return batch

    runner.prepare_inputs = prepare_and_show
    runner.cudagraph_manager._graphs_captured = False
    # The drafter's first pass reads the target's metadata, which is no longer padded for a graph.
    if manager := getattr(runner.speculator, "prefill_cudagraph_manager", None):
        manager._graphs_captured = False


_GPU, _MAMBA = "vllm.v1.worker.gpu", "vllm.model_executor.layers.mamba"
_FLA = "vllm.third_party.flash_linear_attention.ops"
# A batch of over 1 GiB of logits is verified in slices.
_SLICED_BY_VERIFY = (
    "idx_mapping_ptr expanded_idx_mapping_ptr expanded_local_pos_ptr pos_ptr req_ids_ptr "
    "draft_sampled_ptr input_ids_ptr token_ids_ptr"
)
# By module, the kernel parameters that change with the batch: its counts, and pointers into it.
_BATCH_PARAMETERS = {
    f"{_GPU}.sample.logprob": "topk topk_ids_stride topk_ids_ptr token_ids_ptr "
    "out_token_ids_stride out_valid_mask_stride",
    "vllm.lora.ops.triton_ops.lora_shrink_op": "M",
    "vllm.lora.ops.triton_ops.lora_expand_op": "M",
    f"{_MAMBA}.ops.causal_conv1d": "cache_indices_ptr conv_state_indices_ptr "
    "has_initial_states_ptr num_accepted_tokens_ptr query_start_loc_ptr",
    f"{_FLA}.fused_gdn_prefill_post_conv": "L a_ptr b_ptr stride_a_tok stride_b_tok",
    f"{_FLA}.fused_sigmoid_gating": "a b cu_seqlens ssm_state_indices num_accepted_tokens",
    "vllm.model_executor.layers.fused_moe.fused_moe": "EM num_valid_tokens",
    "vllm.model_executor.layers.fused_moe.utils": "topk_numel",
    "vllm.models.qwen3_5.nvidia.ops.fused_norm_quant": "num_rows",
    "vllm.v1.attention.ops.triton_unified_attention": "num_seqs",
    f"{_GPU}.spec_decode.rejection_sampler_utils": _SLICED_BY_VERIFY,
    f"{_GPU}.sample.bad_words": _SLICED_BY_VERIFY,
    f"{_GPU}.sample.gumbel": _SLICED_BY_VERIFY,
    f"{_GPU}.sample.logit_bias": _SLICED_BY_VERIFY,
    f"{_GPU}.sample.min_p": _SLICED_BY_VERIFY,
    f"{_GPU}.sample.penalties": _SLICED_BY_VERIFY,
    f"{_GPU}.sample.thinking_budget": _SLICED_BY_VERIFY,
}


def compile_for_any_batch() -> None:
    """Have Triton compile these kernels of vLLM once, whatever the batch.

    Triton compiles anew when an integer is 1 or a multiple of 16, or a pointer loses its
    alignment, so no warm-up could meet every case. Call this after the model has imported its
    kernels and before any runs. It can go when they list these in `do_not_specialize`.
    """
    from triton.runtime import KernelInterface

    for module in _BATCH_PARAMETERS.keys() & sys.modules.keys():
        for kernel in vars(sys.modules[module]).values():
            while isinstance(kernel, KernelInterface):  # heuristics wrap their kernel
                for parameter in getattr(kernel, "params", ()):
                    if parameter.name in _BATCH_PARAMETERS[module].split():
                        parameter.do_not_specialize = True
                kernel = kernel.fn


def clear_deep_stack_in_graphs(model: Any) -> None:
    """Make Qwen3-VL zero its buffers of image features after every pass, and so in every graph.

    It does that only when a flag on the host says that they were filled. A graph is captured
    without the flag, so one request's image would be added to the tokens of later steps. This can
    go when vLLM clears the buffers outside the forward pass.
    """
    if (clear := getattr(model, "_clear_deepstack_input_embeds", None)) is None:
        return

    def always_clear(num_tokens: int) -> None:
        model.deepstack_input_embeds_num_tokens = num_tokens
        clear(num_tokens)

    model._clear_deepstack_input_embeds = always_clear


_ALL_REDUCE_SLOT_BYTES = 16 * 8  # an address for each of up to 16 ranks


@contextmanager
def all_reduce_slots_for(num_calls: int) -> Iterator[None]:
    """Give a custom all-reduce that is built in this context room for `num_calls` captured calls.

    Each takes a slot in a table of 65,536, and a start that captures more fails. This can go when
    vLLM sizes the table by the graphs that it will capture.
    """
    from vllm import _custom_ops

    create = _custom_ops.init_custom_ar

    def create_with_room(ipc_tensors: Any, rank_data: Any, *args: Any) -> Any:
        # In place, because the communicator keeps this tensor of bytes alive.
        rank_data.resize_(max(len(rank_data), num_calls * _ALL_REDUCE_SLOT_BYTES))
        return create(ipc_tensors, rank_data, *args)

    with patched(_custom_ops, "init_custom_ar", create_with_room):
        yield


def place_groups_on(device: Any) -> None:
    """Tell vLLM's process groups which device this rank really has.

    On an out-of-tree platform they take the local rank for its index, which is another rank's
    device under data parallelism or Ray. This can go when they ask the platform, as on CUDA.
    """
    from vllm.distributed import parallel_state

    for group in filter(None, (reference() for reference in parallel_state._groups.values())):
        group.device = device
        if group.device_communicator is not None:
            group.device_communicator.device = device

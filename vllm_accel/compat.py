"""The version check and every patch of foreign code, each with its reason and its exit.

The entry point imports this module while vLLM is still being imported, so each function
imports what it patches.
"""

import atexit
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import patch

from vllm_accel.errors import AccelError

VLLM_SERIES = "0.35"


def check_vllm_version() -> None:
    """Refuse any other vLLM: the model runner's methods change with each minor version."""
    found = version("vllm")
    if not found.startswith(f"{VLLM_SERIES}."):
        raise AccelError(
            f"vllm_accel needs vLLM {VLLM_SERIES}, but {found} is installed. Run "
            f"`pip install 'vllm=={VLLM_SERIES}.*'`, or set VLLM_PLUGINS='' to run without "
            "plugins."
        )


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

    with patch.object(attn_utils, "get_attn_cg_support", judge_target):
        yield


class _CacheWritten(Exception):
    """Unwinds a forward pass. No flag can reach into a compiled model."""


@contextmanager
def stopping_before_attention(layer: Any) -> Iterator[None]:
    """End the enclosed forward pass once `layer` has written its keys and values.

    With no drafts to make, vLLM still runs the drafter's attention and MLP and drops the result.
    This can go when its `skip_sample` leaves them out.
    """

    def stop(*_args: Any, **_kwargs: Any) -> None:
        raise _CacheWritten

    with patch.object(layer.impl, "forward", stop), suppress(_CacheWritten):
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

    with patch.object(gdn_attn, "async_tensor_h2d", all_rows):
        yield


_GPU, _MAMBA = "vllm.v1.worker.gpu", "vllm.model_executor.layers.mamba"
_FLA = "vllm.third_party.flash_linear_attention.ops"
# By module, the kernel parameters that are a count of the batch or a slice at some row of it.
_BATCH_PARAMETERS = {
    f"{_GPU}.sample.logprob": "topk topk_ids_stride topk_ids_ptr token_ids_ptr",
    f"{_GPU}.spec_decode.rejection_sampler": "num_logits",
    f"{_MAMBA}.ops.causal_conv1d": "batch cache_indices_ptr conv_state_indices_ptr "
    "has_initial_states_ptr num_accepted_tokens_ptr query_start_loc_ptr",
    f"{_MAMBA}.ops.gather_initial_states": "has_initial_state_ptr",
    f"{_FLA}.fused_gdn_prefill_post_conv": "L a_ptr b_ptr stride_a_tok stride_b_tok",
    f"{_FLA}.fused_sigmoid_gating": "a b cu_seqlens ssm_state_indices num_accepted_tokens",
    "vllm.model_executor.layers.fused_moe.fused_moe": "EM num_valid_tokens",
    "vllm.v1.attention.ops.triton_unified_attention": "num_seqs",
    # A batch of over 1 GiB of logits is verified in slices.
    **dict.fromkeys(
        (
            f"{_GPU}.spec_decode.rejection_sampler_utils",
            *(f"{_GPU}.sample.{name}" for name in ("bad_words", "gumbel", "logit_bias")),
            *(f"{_GPU}.sample.{name}" for name in ("min_p", "penalties", "thinking_budget")),
        ),
        "idx_mapping_ptr expanded_idx_mapping_ptr expanded_local_pos_ptr pos_ptr req_ids_ptr "
        "draft_sampled_ptr input_ids_ptr token_ids_ptr",
    ),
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


def stand_in_for_gluon() -> None:
    """Let vLLM import over triton-ascend 3.2, which predates Gluon and `_aggregate`.

    vLLM imports both at once, but only kernels for other devices use them. This can go when
    triton-ascend reaches Triton 3.4.
    """
    if find_spec("triton") is None:
        raise AccelError("vLLM's sampler needs Triton. Run `pip install triton-ascend`.")
    from triton.language import core

    if not hasattr(core, "_aggregate"):
        core._aggregate = lambda cls: cls
        for name in ("experimental", "experimental.gluon", "experimental.gluon.language"):
            sys.modules[f"triton.{name}"] = ModuleType(f"triton.{name}")


@cache
def alias_cuda_to_npu() -> None:
    """Point the `torch.cuda` names that vLLM's runner uses at torch_npu.

    This can go when the runner reaches graphs and streams through `torch.accelerator`.
    """
    import torch
    from torch_npu import npu
    from vllm.utils import torch_utils

    def graph(npu_graph: Any, pool: Any = None, stream: Any = None, **options: Any) -> Any:
        # The fourth positional argument means another thing to torch_npu.
        return npu.graph(npu_graph, pool=pool, stream=stream, **options)

    aliases = {"Stream": npu.Stream, "Event": npu.Event, "CUDAGraph": npu.NPUGraph, "graph": graph}
    for name in ("stream", "current_stream", "graph_pool_handle", "is_current_stream_capturing"):
        # Dynamo refuses to meet one function under two names.
        aliases[name] = partial(getattr(npu, name))
    for name, alias in aliases.items():
        setattr(torch.cuda, name, alias)
    # vLLM remembers the current stream, and learns of a change by wrapping `set_stream`.
    torch_utils.prev_set_stream = npu.set_stream
    npu.set_stream = partial(torch.cuda.set_stream)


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


def copy_instead_of_uva() -> None:
    """Make the runner copy its host buffers to the device, as an NPU kernel cannot read them.

    vLLM takes pinned memory to imply unified addressing. This can go when a platform is asked.
    """
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: False


def weak_refs_from_torch_npu() -> None:
    """Let piecewise graphs hold NPU tensors by address.

    vLLM does that with an operator of its CUDA extension. This can go when a platform can
    supply its own.
    """
    import torch
    import torch_npu
    from vllm.compilation import breakable_cudagraph
    from vllm.utils import torch_utils

    def weak_ref_tensor(tensor: Any) -> Any:
        has_memory = isinstance(tensor, torch.Tensor) and tensor.numel() > 0
        return torch_npu._C._weak_ref_tensor(tensor) if has_memory else tensor

    torch_utils.weak_ref_tensor = breakable_cudagraph.weak_ref_tensor = weak_ref_tensor


@cache
def keys_before_values() -> None:
    """Arrange each layer's cache as all its keys, then all its values, as the NPU needs.

    Layout LHBNC does so, but vLLM rules it out if layers differ in their KV heads, as a drafter
    and its target may. In LBHNC a layer still owns one run of memory, so its view can be laid
    over that run anew. Layers that share a run have equal pages, and so agree on where each
    block's halves are. A recurrent layer would not agree, so a hybrid's pages stay whole. This
    can go when vLLM allows LHBNC for such models.
    """
    from vllm.config import get_current_vllm_config
    from vllm.v1.worker import utils

    create = utils.create_kv_cache_views

    def rearrange(view: Any) -> Any:  # [num_blocks, 2, block_size, width]
        if view.transpose(0, 1).is_contiguous():
            return view
        if not view.is_contiguous():
            raise AccelError(
                "The NPU cannot use a KV cache with padded pages, which this mix of sliding "
                "windows and KV head counts needs. Pass --disable-hybrid-kv-cache-manager."
            )
        return view.view(2, len(view), *view.shape[2:]).transpose(0, 1)

    def create_rearranged(*args: Any, **kwargs: Any) -> list[Any]:
        views: list[Any] = create(*args, **kwargs)
        whole_pages = get_current_vllm_config().model_config.is_hybrid
        return views if whole_pages else [rearrange(view) for view in views]

    utils.create_kv_cache_views = create_rearranged


def fix_tiles(tiles: dict[str, dict[str, int]]) -> None:
    """Give each autotuned kernel, named as `module:kernel`, one configuration.

    vLLM's candidates mostly differ in warps and stages, which Ascend lacks, and it compiles
    and times them all. This can go when `override_kernel_heuristics` reaches an autotuner.
    """
    from pkgutil import resolve_name

    import triton

    for name, sizes in tiles.items():
        tuner = resolve_name(name)
        while not hasattr(tuner, "configs"):  # heuristics wrap it
            tuner = tuner.fn
        tuner.configs = [triton.Config(sizes)]


def copy_states_whole() -> None:
    """Move each recurrent state between cache blocks with one program, and not sixteen.

    Nearly all such programs have nothing to move. A GPU drops them side by side, but an NPU's
    40 cores take them in turn. This can go when the count is a heuristic of the kernel.
    """
    from vllm.v1.worker import mamba_utils

    mamba_utils._TEMPORAL_TILES = 1


@cache
def finalize_before_torch_npu_exits() -> None:
    """Shut an engine down at exit while the NPU is still open.

    An in-process engine ends in a `weakref.finalize`. Exit hooks run last to first, and
    `weakref` registered its own before torch_npu did, whose hook closes the device and forgets
    the process groups. This can go when vLLM registers its shutdown with `atexit`.
    """
    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]


@cache
def fuse_transformers_rotary(fused: Callable[..., Any]) -> None:
    """Have Transformers' Llama and Qwen models call `fused(q, k, cos, sin)` for NPU tensors.

    vLLM runs these models through Transformers, and swaps in its own norms and activations
    but leaves the rotary's ten small operators to a compiler. This can go when it swaps that.
    """
    import torch
    from transformers.models.llama import modeling_llama
    from transformers.models.qwen2 import modeling_qwen2
    from transformers.models.qwen3 import modeling_qwen3

    def apply(stock: Callable[..., Any], q: Any, *others: Any) -> Any:
        # vLLM also traces the caller, with proxies for tensors.
        on_npu = isinstance(q, torch.Tensor) and q.device.type == "npu"
        return (fused if on_npu else stock)(q, *others)

    for module in (modeling_llama, modeling_qwen2, modeling_qwen3):
        module.apply_rotary_pos_emb = partial(apply, module.apply_rotary_pos_emb)  # type: ignore[attr-defined]


@cache
def check_arguments_first(check: Callable[[Any], None]) -> None:
    """Let `check` see the engine's arguments before vLLM reads the model.

    vLLM's own validation comes before every platform hook, and names no cure. This can go when
    `Platform` gets a hook on `EngineArgs`.
    """
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_model_config

    def create_checked(args: Any) -> Any:
        check(args)
        return create(args)

    EngineArgs.create_model_config = create_checked


def check_flag_first(parser: Any, flag: str, check: Callable[[str], None]) -> None:
    """Let `check` see the text of one of vLLM's flags before vLLM converts it.

    A misspelt `cudagraph_mode` ends vLLM's parser with a bare KeyError. This can go when vLLM
    names the valid modes.
    """
    if (action := parser._option_string_actions.get(flag)) is None:
        return
    convert = action.type

    def convert_checked(text: str) -> Any:
        check(text)
        return convert(text)

    action.type = convert_checked


@cache
def resolve_speculation_first(resolve: Callable[..., Any]) -> None:
    """Let `resolve` rewrite the user's speculative settings before vLLM reads them.

    vLLM's method registry can neither supply a default when the user gave nothing, nor accept
    settings of ours, and every platform hook runs after the settings were checked. This can go
    when `Platform` gets a hook on `EngineArgs`.
    """
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_speculative_config

    def create_resolved(args: Any, target_model_config: Any, target_parallel_config: Any) -> Any:
        resolved = copy(args)  # the same arguments may be turned into a config again
        resolved.speculative_config, options = resolve(
            args, target_model_config, target_parallel_config
        )
        resolved.spec_method = resolved.spec_model = resolved.spec_tokens = None
        args.additional_config = options.added_to(args.additional_config)
        return create(resolved, target_model_config, target_parallel_config)

    EngineArgs.create_speculative_config = create_resolved


@cache
def publish_with_log_stats(publish: Callable[[Any], Awaitable[None]], worker_class: str) -> None:
    """Have a server of `worker_class` await `publish(client)` whenever it logs its statistics.

    A stat logger plugin sees none of a worker's own figures, and installing one overrides
    --disable-log-stats. This can go when a worker can add to the scheduler's statistics.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    log_stats = AsyncLLM.do_log_stats

    async def log_and_publish(client: Any) -> None:
        await log_stats(client)
        if client.log_stats and client.vllm_config.parallel_config.worker_cls == worker_class:
            await publish(client)

    AsyncLLM.do_log_stats = log_and_publish


@cache
def launch_engines_within(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have vLLM start its engine processes, and wait for them, inside `context()`.

    An engine that fails to start tells its front end nothing but its exit status. This can go
    when the start-up handshake carries the error.
    """
    from vllm.v1.engine import utils

    launch = utils.launch_core_engines

    @contextmanager
    def launch_within(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with context(), launch(*args, **kwargs) as launched:
            yield launched

    for name in ("v1.engine.utils", "v1.engine.core_client", "entrypoints.cli.serve"):
        if module := sys.modules.get(f"vllm.{name}"):  # a later import gets it from `utils`
            vars(module)["launch_core_engines"] = launch_within

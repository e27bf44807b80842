"""Patches that let vLLM and Transformers run over torch_npu and triton-ascend."""

import atexit
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec

from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.config import ModelConfig, VllmConfig

_Arguments = ParamSpec("_Arguments")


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

    def graph(npu_graph: Any, pool: Any = None, stream: Any = None, **options: object) -> Any:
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


def copy_instead_of_uva() -> None:
    """Make the runner copy its host buffers to the device, as an NPU kernel cannot read them.

    vLLM takes pinned memory to imply unified addressing. This can go when a platform is asked.
    """
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = cache(lambda: False)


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

    def rearrange(view: "Tensor") -> "Tensor":  # [num_blocks, 2, block_size, width]
        if view.transpose(0, 1).is_contiguous():
            return view
        if not view.is_contiguous():
            raise AccelError(
                "The NPU cannot use a KV cache with padded pages, which this mix of sliding "
                "windows and KV head counts needs. Pass --disable-hybrid-kv-cache-manager."
            )
        return view.view(2, len(view), *view.shape[2:]).transpose(0, 1)

    def rearranging(
        create: Callable[_Arguments, list["Tensor"]],
    ) -> Callable[_Arguments, list["Tensor"]]:
        def create_rearranged(
            *args: _Arguments.args, **kwargs: _Arguments.kwargs
        ) -> list["Tensor"]:
            views = create(*args, **kwargs)
            whole_pages = get_current_vllm_config().model_config.is_hybrid
            return views if whole_pages else [rearrange(view) for view in views]

        return create_rearranged

    utils.create_kv_cache_views = rearranging(utils.create_kv_cache_views)


def replace_indexer(indexer: Any) -> None:
    """Have DeepSeek-V3.2 and GLM-5 build this indexer. This can go when vLLM's is pluggable."""
    from vllm.model_executor.models import deepseek_v2

    deepseek_v2.Indexer = indexer  # type: ignore[misc]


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

    Nearly all such programs have nothing to move. A GPU ends them in parallel, but an NPU's
    40 cores run them in turn. This can go when the count is a heuristic of the kernel.
    """
    from vllm.v1.worker import mamba_utils

    mamba_utils._TEMPORAL_TILES = 1


@cache
def before_weights_load(
    prepare: Callable[["nn.Module", "VllmConfig", "ModelConfig"], None],
) -> None:
    """Call `prepare(model, vllm_config, model_config)` as soon as a model's layers are built.

    vLLM has no hook between building a model and loading it. This can go when it gets one.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    create = BaseModelLoader.create_model

    def create_prepared(
        self: BaseModelLoader,
        vllm_config: "VllmConfig",
        model_config: "ModelConfig",
        prefix: str = "",
    ) -> "nn.Module":
        model = create(self, vllm_config, model_config, prefix)
        prepare(model, vllm_config, model_config)
        return model

    BaseModelLoader.create_model = create_prepared


@cache
def after_adapter_loads(arrange: Callable[["Tensor"], None]) -> None:
    """Call `arrange` on each layer's stack of B matrices, when an adapter has been copied in.

    This can go when vLLM tells its LoRA wrapper of a load.
    """
    from vllm.lora.model_manager import LoRAModelManager

    activate = LoRAModelManager.activate_adapter

    def activate_arranged(self: LoRAModelManager, lora_id: int) -> bool:
        if not activate(self, lora_id):
            return False
        for layer in self.modules.values():
            stacks = getattr(layer, "lora_b_stacked", ())
            for stack in stacks if isinstance(stacks, tuple) else [stacks]:
                arrange(stack)
        return True

    LoRAModelManager.activate_adapter = activate_arranged


def zero_first_embedding_in_graphs(layer: Any) -> None:
    """Let a graph capture an MTP layer of GLM-4.7-Flash.

    It zeroes position 0's embedding by a boolean index, which torch_npu reads on the host. This
    can go when it uses `torch.where`, as DeepSeek's layer does.
    """
    import torch

    def forward(
        input_ids: "Tensor",
        positions: "Tensor",
        previous_hidden_states: "Tensor",
        inputs_embeds: "Tensor",
        spec_step_index: int = 0,
    ) -> tuple["Tensor", "Tensor"]:
        embeds = layer.enorm(inputs_embeds.masked_fill((positions == 0)[:, None], 0))
        joined = layer.eh_proj(torch.cat([embeds, layer.hnorm(previous_hidden_states)], 1))
        output, residual = layer.mtp_block(positions=positions, hidden_states=joined, residual=None)
        normed, _ = layer.shared_head.norm(output, residual=residual)
        return normed, normed

    layer.forward = forward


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

    def apply(
        stock: Callable[..., Any], q: "Tensor", k: "Tensor", cos: "Tensor", sin: "Tensor"
    ) -> Any:
        # vLLM also traces the caller, with proxies for tensors.
        on_npu = isinstance(q, torch.Tensor) and q.device.type == "npu"
        return (fused if on_npu else stock)(q, k, cos, sin)

    for module in (modeling_llama, modeling_qwen2, modeling_qwen3):
        module.apply_rotary_pos_emb = partial(apply, module.apply_rotary_pos_emb)


@cache
def fuse_transformers_add_norm() -> None:
    """Have Transformers' Llama and Qwen2 layers add attention's residual inside the next norm.

    vLLM swaps in its own norms, which take a residual, but leaves the addition to a compiler.
    This can go when it fuses that too.
    """
    import torch
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer
    from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
    from vllm.model_executor.layers.layernorm import RMSNorm

    def fused(stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)  # vLLM reads the signature
        def forward(layer: Any, hidden_states: Any, *args: object, **kwargs: object) -> Any:
            norm = layer.post_attention_layernorm
            # vLLM also traces the layer, and Transformers' own norm takes no residual.
            if args or not (isinstance(hidden_states, torch.Tensor) and isinstance(norm, RMSNorm)):
                return stock(layer, hidden_states, *args, **kwargs)
            kwargs.setdefault("attention_mask", None)
            attended = layer.self_attn(layer.input_layernorm(hidden_states), **kwargs)[0]
            normed, residual = norm(attended, hidden_states)
            return residual + layer.mlp(normed)

        return forward

    for layer_class in (LlamaDecoderLayer, Qwen2DecoderLayer):
        layer_class.forward = fused(layer_class.forward)

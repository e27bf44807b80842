"""What the NPU's latent attention takes from vLLM's layer, and what it refuses of it."""

import ast
import inspect
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("torch_npu")

from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.v1.attention.backend import MLAAttentionImpl

from vllm_accel.backends.npu.latent.backend import LatentAttentionImpl
from vllm_accel.backends.npu.latent.indexer import NpuIndexer
from vllm_accel.backends.npu.latent.layer import NpuLatentAttention
from vllm_accel.backends.npu.layer_check import check_layers
from vllm_accel.errors import AccelError


@pytest.mark.parametrize(
    ("ours", "stock", "name"),
    [
        (NpuLatentAttention, MultiHeadLatentAttentionWrapper, "forward"),
        (LatentAttentionImpl, MLAAttentionImpl, "forward_mqa"),
        (LatentAttentionImpl, MLAAttentionImpl, "process_weights_after_loading"),
    ],
)
def test_an_override_has_vllms_parameters(ours, stock, name):
    mine, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (ours, stock))
    assert list(mine) == list(theirs)


def bare(kind, **attributes):
    layer = object.__new__(kind)
    torch.nn.Module.__init__(layer)
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def test_latent_attention_outside_our_layer_or_with_another_rotary_is_refused():
    def wrapped(kind, neox=False):
        inner = bare(MLAAttention, non_causal_multi_token_decode=False)
        return bare(kind, mla_attn=inner, rotary_emb=SimpleNamespace(is_neox_style=neox))

    check_layers(wrapped(NpuLatentAttention))
    with pytest.raises(AccelError, match="without an interleaved rotary"):
        check_layers(wrapped(NpuLatentAttention, neox=True))
    with pytest.raises(AccelError, match="a model's own latent attention"):
        check_layers(wrapped(MultiHeadLatentAttentionWrapper))


def test_a_static_input_scale_on_the_split_weight_is_refused():
    impl = LatentAttentionImpl(2, 1.0, SimpleNamespace(input_scale=torch.ones(1)))
    with pytest.raises(AccelError, match="kv_b_proj"):
        impl.process_weights_after_loading(torch.bfloat16)


def test_our_indexer_takes_the_arguments_of_vllms():
    from vllm.model_executor.models import deepseek_v2

    (stock,) = (
        node
        for node in ast.parse(inspect.getsource(deepseek_v2)).body
        if getattr(node, "name", None) == "Indexer"
    )
    init = next(node for node in stock.body if getattr(node, "name", None) == "__init__")
    assert [arg.arg for arg in init.args.args[1:]] == list(inspect.signature(NpuIndexer).parameters)

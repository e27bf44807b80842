"""Whole models: which operators they run on, and which their layers are refused for."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.npu.configs import SHAPE, make_config, model, modelslim
from vllm_accel.errors import AccelError

LAYERS = SHAPE["num_hidden_layers"]
# Transformers adds the MLP's residual itself.
THROUGH_TRANSFORMERS = {"rms_norm": LAYERS + 1}
THROUGH_TRANSFORMERS |= dict.fromkeys(("add_rms_norm", "apply_rotary_pos_emb", "swiglu"), LAYERS)
# Qwen3 also normalises its queries and keys.
NATIVE = {"rms_norm": 2 * LAYERS + 1, "add_rms_norm": 2 * LAYERS, "mrope": LAYERS, "swiglu": LAYERS}
# The first layer's input has no residual to add.
STATIC = {
    f"model.layers.{n}.self_attn.{p}_proj.weight": "W8A8" for n in range(LAYERS) for p in "qkv"
}
INTO_INT8 = NATIVE | {"add_rms_norm": LAYERS + 1, "add_rms_norm_quant": LAYERS - 1}


@contextmanager
def worker(folder, **arguments):
    """The configuration, with what a worker sets up before it builds a model."""
    config = make_config(folder, **arguments)
    with (
        pytest.MonkeyPatch.context() as patch,
        set_current_vllm_config(config),
        config.kernel_config.ir_op_priority.set_priority(),
    ):
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        init_worker_distributed_environment(config, 0, f"file://{folder}/store", 0, "gloo")
        try:
            yield config
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (model("llama", "LlamaForCausalLM"), THROUGH_TRANSFORMERS),
        (model("qwen2", "Qwen2ForCausalLM", dtype="float16"), THROUGH_TRANSFORMERS),
        (model("qwen3", "Qwen3ForCausalLM"), NATIVE),
        (model("qwen3", "Qwen3ForCausalLM") | modelslim(**STATIC), INTO_INT8),
    ],
    ids=["llama", "qwen2", "qwen3", "qwen3_w8a8"],
)
@torch.inference_mode()
def test_fused_operators_of_a_forward_pass(tmp_path, calls, arguments, expected):
    with worker(tmp_path, load_format="dummy", **arguments) as config:
        loaded = get_model(vllm_config=config)
        tokens = torch.arange(3, device="npu")
        calls.clear()
        with set_forward_context(None, config, slot_mapping={}):
            loaded(input_ids=tokens, positions=tokens)
    assert Counter(calls) == expected


@pytest.mark.parametrize(
    ("arguments", "need"),
    [
        (model("qwen3", "Qwen3ForCausalLM", is_causal=False), "only causal attention"),
        (
            model("olmo_hybrid", "OlmoHybridForCausalLM", pad_token_id=0, eos_token_id=0),
            r"OlmoHybridGatedDeltaNetAttention in model\.layers\.0",
        ),
    ],
    ids=["two-way", "olmo"],
)
def test_layers_are_refused_before_weights_are_looked_for(tmp_path, arguments, need):
    with worker(tmp_path, **arguments) as config, pytest.raises(AccelError, match=need):
        get_model(vllm_config=config)

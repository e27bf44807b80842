"""Every norm, rotary and SwiGLU of each model family runs on a fused operator."""

from collections import Counter

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.npu.configs import SHAPE, make_config, model

LAYERS = SHAPE["num_hidden_layers"]
# Transformers adds the residual itself, and rotates queries and keys apart.
THROUGH_TRANSFORMERS = {"rms_norm": 2 * LAYERS + 1, "rotary_mul": 2 * LAYERS, "swiglu": LAYERS}
# Qwen3 also normalises its queries and keys.
NATIVE = {"rms_norm": 2 * LAYERS + 1, "add_rms_norm": 2 * LAYERS, "mrope": LAYERS, "swiglu": LAYERS}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (model("llama", "LlamaForCausalLM"), THROUGH_TRANSFORMERS),
        (model("qwen2", "Qwen2ForCausalLM", dtype="float16"), THROUGH_TRANSFORMERS),
        (model("qwen3", "Qwen3ForCausalLM"), NATIVE),
    ],
    ids=["llama", "qwen2", "qwen3"],
)
@torch.inference_mode()
def test_fused_operators_of_a_forward_pass(tmp_path, monkeypatch, calls, arguments, expected):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    config = make_config(tmp_path, load_format="dummy", **arguments)
    with set_current_vllm_config(config), config.kernel_config.ir_op_priority.set_priority():
        init_worker_distributed_environment(config, 0, f"file://{tmp_path}/store", 0, "gloo")
        try:
            loaded = get_model(vllm_config=config)
            tokens = torch.arange(3, device="npu")
            calls.clear()
            with set_forward_context(None, config, slot_mapping={}):
                loaded(input_ids=tokens, positions=tokens)
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()
    assert Counter(calls) == expected

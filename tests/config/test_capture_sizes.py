"""Our capture plan reaches vLLM's configuration. Where it does not, nothing says so."""

import pytest

from tests.config import posed_gpu
from tests.config.checkpoints import LLAMA, write


def widest_mixed_graph(flags):
    """This and the next run in the process that poses as having a GPU."""
    graphs = posed_gpu.engine_config(flags).compilation_config
    return max(graphs.prefill_cudagraph_capture_token_sizes or [0])


def all_reduce_slots(flags):
    from vllm_accel.compilation.sizes import max_captured_all_reduces

    return max_captured_all_reduces(posed_gpu.engine_config(flags))


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ([], 2048),  # vLLM's own sizes stop at 512 or below
        (["-cc.cudagraph_mode=FULL_AND_PIECEWISE"], 2048),
        (["-cc.cudagraph_mode=NONE"], 0),
    ],
)
def test_the_plan_applies_unless_graphs_are_off(posed, llama, flags, tokens):
    line = [f"--model={llama}", "--skip-tokenizer-init", "--max-num-seqs=64", *flags]
    assert posed.submit(widest_mixed_graph, line).result() == tokens


def test_a_deep_model_with_adapters_gets_enough_all_reduce_slots(posed, tmp_path):
    """With Llama 405B's depth, the target's graphs alone hold about 72,000 calls."""
    deep = LLAMA | {"num_hidden_layers": 126, "num_attention_heads": 8, "num_key_value_heads": 8}
    line = [f"--model={write(tmp_path, deep)}", "--skip-tokenizer-init", "--enable-lora"]
    line += ["--speculative-config", '{"method": "auto"}']
    assert 72_000 < posed.submit(all_reduce_slots, [*line, "-tp=8"]).result() < 1 << 20
    assert posed.submit(all_reduce_slots, [*line, "-tp=8", "--enforce-eager"]).result() == 0
    assert posed.submit(all_reduce_slots, line).result() == 0

"""Our capture plan reaches vLLM's configuration. Where it does not, nothing says so."""

from copy import deepcopy

import pytest

from tests.config import posed_gpu


def widest_mixed_graph(flags):
    """Runs in the process that poses as having a GPU."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    args = AsyncEngineArgs.from_cli_args(deepcopy(posed_gpu.parser.parse_args(flags)))
    graphs = args.create_engine_config(UsageContext.OPENAI_API_SERVER).compilation_config
    return max(graphs.prefill_cudagraph_capture_token_sizes or [0])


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

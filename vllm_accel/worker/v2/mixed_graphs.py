"""Which steps with a prompt replay the target as one full graph.

A piecewise replay returns to the host for each layer's attention. In a narrow step that takes
longer than the device does, and it is most of a small model's time under load.
"""

from vllm_accel.config.gains import Gain
from vllm_accel.worker.v2.features import obstacle
from vllm_accel.worker.v2.runner_state import RunnerState
from vllm_accel.worker.v2.spec_decode.prompt_steps import MIN_WORK

# FlashAttention keeps a graph's partial results for every token, so a wide one takes memory.
# At this many tokens times the hidden size, that is 256 MiB.
MAX_ELEMENTS = 512 * 4096


def max_full_mixed_tokens(runner: RunnerState) -> int:
    """The widest mixed batch that gets a full graph in place of its piecewise one."""
    if runner.context.backend.capabilities.host_lengths or obstacle(runner, Gain.MIXED_FULL_GRAPHS):
        return 0
    hidden_size = runner.model_config.get_hidden_size()
    launch_bound_tokens = MIN_WORK // hidden_size**2  # Wider steps hide launch latency.
    return min(MAX_ELEMENTS // hidden_size, launch_bound_tokens // 2)

"""Which steps with a prompt replay the target as one full graph.

A piecewise replay returns to the host for each layer's attention. In a narrow step that takes
longer than the device does, and it is most of a small model's time under load.
"""

from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.utils import groups_with_metadata_builders

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.worker.v2.spec_decode.prompt_steps import MIN_WORK

# FlashAttention keeps a graph's partial results for every token, so a wide one takes memory.
# At this many tokens times the hidden size, that is 256 MiB.
MAX_ELEMENTS = 512 * 4096


def max_full_mixed_tokens(runner: GPUModelRunner, backend: DeviceBackend) -> int:
    """The widest mixed batch that gets a full graph in place of its piecewise one."""
    config, model = runner.vllm_config, runner.model_config
    groups = [group for row in runner.attn_groups for group in groups_with_metadata_builders(row)]
    # These are the engines on which such graphs have been checked.
    plain = (
        config.speculative_config is not None
        and type(runner.model_state) is DefaultModelState
        and not (model.is_moe or model.is_multimodal_model or model.enable_prompt_embeds)
        and not (config.lora_config or config.kv_transfer_config or runner.fast_prefill)
        and config.parallel_config.world_size_across_dp == 1
        and runner.adaptive_verification is None
    )
    takes_any_batch = all(
        type(group.get_metadata_builder()).get_cudagraph_support(config, group.kv_cache_spec)
        == AttentionCGSupport.ALWAYS
        for group in groups
    )
    if backend.capabilities.host_lengths or not (plain and takes_any_batch):
        return 0
    hidden_size = model.get_hidden_size()
    # The second is half the width from which the device's work hides the host's launches.
    return min(MAX_ELEMENTS // hidden_size, MIN_WORK // hidden_size**2 // 2)

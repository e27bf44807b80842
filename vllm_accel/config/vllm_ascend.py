"""What becomes of vllm-ascend's settings here. docs/ascend.md has the table."""

import os

_GRAPHS = 'Graphs are on by default. To choose them, use "cudagraph_mode" in --compilation-config'
_SCHEDULER = "Remove it: vLLM's own scheduler is used, with flags such as --max-num-batched-tokens"
_REPLACEMENTS = {
    "ascend_compilation_config": _GRAPHS,
    "npugraph_ex_config": _GRAPHS,
    "torchair_graph_config": _GRAPHS,
    "xlite_graph_config": _GRAPHS,
    "ascend_scheduler_config": _SCHEDULER,
    "scheduler_config": _SCHEDULER,
    "dynamic_spec_config": 'Use "method": "auto" in --speculative-config',
    "rejection_sampler_config": 'Use "rejection_sample_method" in --speculative-config',
    "enable_cpu_binding": "Remove it: NPUs get their own cores by default. See CPU_AFFINITY_CONF",
}
_NO_REPLACEMENT = "Nothing replaces it, so remove it"
REMOVED_SPECULATIVE_KEYS = {
    "disable_padded_drafter_batch": "Remove it: the drafter's batch is always padded.",
}


def ignored_variables() -> list[str]:
    return [
        f"{name} is vllm-ascend's and has no effect here. Nothing replaces it, so unset it."
        for name in sorted(os.environ)
        if name.startswith("VLLM_ASCEND_")
    ]


def ignored_keys(additional_config: object) -> list[str]:
    """A message for each key of --additional-config that nothing will read."""
    # Not at the top, since `doctor` must start even if vLLM and pydantic are missing.
    from vllm.platforms import current_platform

    from vllm_accel.config.options import OUR_KEYS

    if not isinstance(additional_config, dict):  # which `check_arguments` refuses
        return []
    # vLLM reads some keys itself, but only for its in-tree devices.
    none_is_read = current_platform.is_out_of_tree()
    return [
        f"{key} in --additional-config has no effect here. "
        f"{_REPLACEMENTS.get(name, _NO_REPLACEMENT)}."
        for key, name in ((key, str(key).replace("-", "_")) for key in additional_config)
        if name not in OUR_KEYS and (none_is_read or name in _REPLACEMENTS or "ascend" in name)
    ]

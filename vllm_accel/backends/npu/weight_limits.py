"""What the int8 and expert operators cannot take. Each function names it, or returns ""."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_accel.config import modelslim

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig

# From the pages of the int8 and grouped matmuls. A side is a weight's inputs or its outputs.
MAX_SIDE = 65_535
MAX_EXPERTS = 1024
_W8A8_FORMATS = ("int-quantized", "naive-quantized")
_W8A8_WEIGHTS = ("int8 static channel weights", "int8 static tensor weights")
_W8A8_INPUTS = ("int8 dynamic token activations", "int8 static tensor activations")


def other_quantisation(model: "ModelConfig") -> str:
    if model.quantization not in ("compressed-tensors", modelslim.METHOD):
        return model.quantization or ""
    if model.quantization_config is not None:
        return "--quantization-config"
    if model.quantization == modelslim.METHOD:
        return ""
    if (settings := model.model_arch_config.quantization_config) is None:
        return "compressed-tensors with no scheme in config.json"
    return ", ".join(dict.fromkeys(_other_schemes(settings)))


def _modelslim_description(config: "VllmConfig") -> modelslim.Description | None:
    if config.model_config.quantization != modelslim.METHOD:
        return None
    checkpoint: Any = config.quant_config  # a `ModelSlimConfig`, whose layers import this module
    return checkpoint.description


def other_modelslim_types(config: "VllmConfig") -> str:
    description = _modelslim_description(config)
    return "" if description is None else ", ".join(description.unsupported)


def drafter_misses_rotation(config: "VllmConfig") -> str:
    """`modelslim.rotation` can undo it only where a plain projection reads the hidden states."""
    spec, description = config.speculative_config, _modelslim_description(config)
    if description is None or spec is None:
        return ""
    drafter = spec.draft_model_config
    if not description.rotation_file or drafter is None or spec.method == "mtp":
        return ""
    if spec.method != "eagle3":
        return str(spec.method)
    hf_config = drafter.hf_text_config
    settings = vars(hf_config) | (getattr(hf_config, "eagle_config", None) or {})
    if not settings.get("use_aux_hidden_state", True):
        return "use_aux_hidden_state false"
    return ", ".join(key for key in ("norm_before_fc", "fc_norm") if settings.get(key))


def adapters_miss_changed_inputs(config: "VllmConfig") -> str:
    """An adapter expects the original model's activations, which these checkpoints change."""
    if config.lora_config is None or (description := _modelslim_description(config)) is None:
        return ""
    if description.rotation_file:
        return "--enable-lora with QuaRot"
    # An RMSNorm has no bias until smoothing gives it one. Smoothing also rescales its output.
    has_rms_norms = hasattr(config.model_config.hf_text_config, "rms_norm_eps")
    norms = ("input_layernorm", "post_attention_layernorm")
    shifted = has_rms_norms and any(layer.endswith(norms) for layer in description.biased)
    if shifted or any(description.smoothed_norms.values()):
        return "--enable-lora with smoothing"
    return ""


def _other_schemes(settings: dict[str, Any]) -> Iterator[str]:
    yield from (key for key in ("kv_cache_scheme", "transform_config") if settings.get(key))
    # Many a dense checkpoint has this section, only to say how few of its weights are zero.
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        yield "sparse weights"
    for group in settings.get("config_groups", {}).values():
        if (weights := _describe(group.get("weights"), "weights")) not in _W8A8_WEIGHTS:
            yield weights
        if (inputs := _describe(group.get("input_activations"), "activations")) not in _W8A8_INPUTS:
            yield inputs
        if group.get("output_activations"):
            yield "quantised outputs"
        if (format_ := group.get("format") or settings.get("format")) not in _W8A8_FORMATS:
            yield f"format {format_}"


def _describe(arguments: dict[str, Any] | None, what: str) -> str:
    from compressed_tensors.quantization import QuantizationArgs

    if not arguments:
        return f"16-bit {what}"
    scheme = QuantizationArgs.model_validate(arguments).model_dump(mode="json")
    return "{}{type}{num_bits} {} {strategy} {}".format(
        "" if scheme["symmetric"] else "asymmetric ",
        "dynamic" if scheme["dynamic"] else "static",
        what,
        **scheme,
    )


def too_many_experts(model: "ModelConfig") -> str:
    experts = model.get_num_experts() if model.is_moe else 0
    return f"{experts} experts" if experts > MAX_EXPERTS else ""


def _widest(model: "ModelConfig", key: str) -> int:
    """Some models, such as Hunyuan's, give a size for each layer."""
    sizes = getattr(model.hf_text_config, key, None) or 0
    return max(sizes) if isinstance(sizes, list) else sizes


def too_many_inputs(model: "ModelConfig", parallel: "ParallelConfig") -> str:
    """Outputs are split over several calls, but a sum over inputs is not."""
    ranks = parallel.tensor_parallel_size
    shards = {"intermediate_size": ranks} if model.quantization else {}
    if model.is_moe:
        shards["moe_intermediate_size"] = 1 if parallel.enable_expert_parallel else ranks
    widths = {name: _widest(model, name) // n for name, n in shards.items()}
    return ", ".join(f"{name} {width} a rank" for name, width in widths.items() if width > MAX_SIDE)

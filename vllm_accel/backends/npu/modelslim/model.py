"""Changes to a model's layers that a ModelSlim checkpoint needs, or allows, before it loads.

Smoothing may shift a norm's output, and gives the linear layers after it a bias that undoes the
shift. vLLM's models have neither bias, and would silently skip both.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch_npu
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from vllm_accel.backends.npu.modelslim.config import ModelSlimConfig
from vllm_accel.backends.npu.modelslim.linear import ModelSlimStaticMethod
from vllm_accel.backends.npu.modelslim.rotation import take_mtp_rotation
from vllm_accel.config.modelslim import SMOOTHED
from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Other norms may be run by a fused operator that reads only their weight.
_MAY_SHIFT = ("input_layernorm", "post_attention_layernorm", "q_a_layernorm", "norm")
# In these decoder layers nothing but one linear layer reads the norm's output.
_BEFORE_ATTENTION = {"input_layernorm": "self_attn.qkv_proj"}
_ONLY_READERS = {
    "Qwen3DecoderLayer": _BEFORE_ATTENTION | {"post_attention_layernorm": "mlp.gate_up_proj"},
    "Qwen3MoeDecoderLayer": _BEFORE_ATTENTION,
    "Glm4MoeDecoderLayer": _BEFORE_ATTENTION,
}


def adapt_layers(model: Any, config: "VllmConfig") -> None:
    checkpoint = config.quant_config
    assert isinstance(checkpoint, ModelSlimConfig)
    load, norms = model.load_weights, checkpoint.description.smoothed_norms
    model.load_weights = lambda weights: load(
        take_mtp_rotation(model, choose_norms(weights, norms))
    )
    # By kind, since a norm does not know its name in the checkpoint. A spare bias stays zero.
    biased_kinds = {name.rpartition(".")[2] for name in checkpoint.description.biased}
    # LoRA reads a layer's input too, and in float16 the fused operator takes other types.
    may_fuse = config.lora_config is None and config.model_config.dtype == torch.bfloat16
    for name, layer in list(model.named_modules()):
        if isinstance(layer, RMSNorm | GemmaRMSNorm) and name.rpartition(".")[2] in biased_kinds:
            NormBiasMethod(name).create_weights(layer)
        elif _lacks_bias(layer, checkpoint):
            layer.bias = nn.Parameter(torch.zeros(sum(layer.output_partition_sizes)), False)
            vars(layer.bias).update(output_dim=0, weight_loader=layer.weight_loader)
    for layer in list(model.modules()) if may_fuse else ():
        for norm, reader in _ONLY_READERS.get(type(layer).__name__, {}).items():
            if _is_static(linear := layer.get_submodule(reader)):
                setattr(layer, norm, NormIntoInt8(getattr(layer, norm), linear))


def choose_norms(
    weights: Iterable[tuple[str, Tensor]], smoothed_norms: dict[str, bool]
) -> Iterator[tuple[str, Tensor]]:
    """Of a norm that is stored twice, keep one copy under the norm's own name."""
    for name, weight in weights:
        layer, _, tensor = name.rpartition(".")
        norm = layer.removesuffix(SMOOTHED)
        if norm not in smoothed_norms:
            yield name, weight
        elif smoothed_norms[norm] == layer.endswith(SMOOTHED):
            yield f"{norm}.{tensor}", weight


def _lacks_bias(layer: Any, checkpoint: ModelSlimConfig) -> bool:
    """A static layer has it in `quant_bias`."""
    has_none = isinstance(layer, LinearBase) and layer.bias is None and not _is_static(layer)
    return has_none and checkpoint.has_bias(layer.prefix)


def _is_static(layer: Any) -> bool:
    return isinstance(layer.quant_method, ModelSlimStaticMethod)


class NormBiasMethod(QuantizeMethodBase):
    """Most such biases are all zeros, and then cost nothing."""

    def __init__(self, name: str) -> None:
        self._name, self._hooked = name, False

    def create_weights(self, layer: Any) -> None:
        layer.quant_method = self  # so that vLLM calls `process_weights_after_loading`
        layer.bias = nn.Parameter(torch.zeros_like(layer.weight), requires_grad=False)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._hooked or not layer.bias.any():
            return
        if self._name.rpartition(".")[2] not in _MAY_SHIFT:
            raise AccelError(
                f"The NPU does not support a bias in {self._name}. Quantise the model with "
                "symmetric smoothing."
            )
        layer.register_forward_hook(self._after_norm)
        self._hooked = True

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        return x.add_(layer.bias)

    def _after_norm(
        self, layer: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, Tensor]
    ) -> None:
        self.apply(layer, output[0] if isinstance(output, tuple) else output)


class NormIntoInt8(nn.Module):
    """Adds the residual, normalises and quantises for a W8A8 layer, in one operator."""

    def __init__(self, norm: Any, reader: Any) -> None:
        super().__init__()
        self.weight, self.bias = norm.weight, getattr(norm, "bias", None)
        self._epsilon = norm.variance_epsilon
        self._readers = [reader]  # in a list, or it would become a submodule

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:  # the first layer
            normed: Tensor = torch_npu.npu_rms_norm(x, self.weight, self._epsilon)[0]
            return normed if self.bias is None else normed + self.bias
        (reader,) = self._readers
        codes, _, total = torch_npu.npu_add_rms_norm_quant(
            x,
            residual,
            self.weight,
            reader.input_scale,
            reader.input_offset,
            self.bias,
            epsilon=self._epsilon,
        )
        return codes, total

"""What happens to a model, target or drafter, between building its layers and loading them."""

from typing import TYPE_CHECKING

from torch import nn

from vllm_accel.backends.npu.layer_check import check_layers
from vllm_accel.backends.npu.modelslim.config import ModelSlimConfig
from vllm_accel.backends.npu.modelslim.model import adapt_layers
from vllm_accel.backends.npu.modelslim.rotation import load_unrotated
from vllm_accel.compat import npu as npu_compat

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def prepare_model(model: nn.Module, config: "VllmConfig", own_config: "ModelConfig") -> None:
    check_layers(model)
    for layer in model.modules():
        if type(layer).__name__ == "Glm4MoeLiteMultiTokenPredictorLayer":
            npu_compat.zero_first_embedding_in_graphs(layer)
    if not isinstance(checkpoint := config.quant_config, ModelSlimConfig):
        return
    if own_config.quantization == checkpoint.get_name():  # the target, or its MTP drafter
        adapt_layers(model, config)
    elif rotation_file := checkpoint.description.rotation_file:
        load_unrotated(model, config.model_config, rotation_file)

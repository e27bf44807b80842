"""What happens to a model, target or drafter, between building its layers and loading them."""

from typing import TYPE_CHECKING

from torch import nn

from vllm_accel.backends.npu.layer_check import check_layers
from vllm_accel.compat import npu as npu_compat

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def prepare_model(model: nn.Module, config: "VllmConfig", own_config: "ModelConfig") -> None:
    check_layers(model)
    npu_compat.clear_deep_stack_in_graphs(model)

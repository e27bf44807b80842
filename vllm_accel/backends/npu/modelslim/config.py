"""Gives each layer the method that its type asks for. Importing this registers the format."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from vllm_accel.config.modelslim import FLOAT, METHOD, Description, read_entries
from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.model_executor.models.utils import WeightsMapper

# MTP drafters, among others, do not declare which of the checkpoint's layers they fuse.
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
# What a checkpoint may call a part of a layer's prefix.
_OTHER_NAMES = {".mtp_block.": ".", ".head": ".shared_head.head", ".mlp.": ".block_sparse_moe."}


@register_quantization_config(METHOD)
class ModelSlimConfig(QuantizationConfig):
    def __init__(self, description: Description | None = None) -> None:
        super().__init__()
        self._describe(description or Description.parse({}))

    def _describe(self, description: Description) -> None:
        self.description = description
        # These gain vLLM's names for the same layers.
        self._types, self._biased = dict(description.types), set(description.biased)

    def get_name(self) -> Any:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        """None, since vLLM would not find the older names. `maybe_update_config` reads it."""
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSlimConfig":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        """An older ModelSlim leaves the source model's FP8 settings in config.json."""
        return METHOD if user_quant == METHOD else None

    def maybe_update_config(
        self,
        model_name: str,
        hf_config: "PreTrainedConfig | None" = None,
        revision: str | None = None,
    ) -> None:
        self._describe(Description.parse(read_entries(model_name, revision) or {}))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        """A target, its parts and its drafter each call this, so no name is ever dropped."""
        weights = {f"{layer}.weight": kind for layer, kind in self._types.items()}
        for name, kind in hf_to_vllm_mapper.apply_dict(weights).items():
            self._types[name.removesuffix(".weight")] = kind
        biases = hf_to_vllm_mapper.apply_list([f"{layer}.bias" for layer in self._biased])
        self._biased.update(name.removesuffix(".bias") for name in biases)

    def _names(self, prefix: str) -> list[list[str]]:
        """For each of the checkpoint's layers that `prefix` holds, the names that it may have."""
        parent, _, own = prefix.rpartition(".")
        parts = (_FUSED | self.packed_modules_mapping).get(own, [own])
        names = [f"{parent}.{part}".removeprefix(".") for part in parts]
        return [[prefix, n, *(n.replace(*pair) for pair in _OTHER_NAMES.items())] for n in names]

    def type_of(self, *prefixes: str) -> str:
        """The one type of layers that run as one."""
        kinds = {
            next((self._types[name] for name in names if name in self._types), FLOAT)
            for prefix in prefixes
            for names in self._names(prefix)
        }
        if len(kinds) > 1:
            raise AccelError(
                f"{' and '.join(prefixes)} would run as one layer, but the checkpoint mixes "
                f"{' and '.join(sorted(kinds))} there. Quantise those parts alike."
            )
        return kinds.pop()

    def has_bias(self, prefix: str) -> bool:
        return any(name in self._biased for names in self._names(prefix) for name in names)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Expert layers ask `type_of` themselves."""
        # Only a worker needs vLLM's layers.
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from vllm_accel.backends.npu.modelslim.linear import linear_method

        if isinstance(layer, LinearBase | ParallelLMHead) and self.type_of(prefix) != FLOAT:
            return linear_method(self.type_of(prefix))
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

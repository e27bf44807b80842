"""The NPU takes two of vLLM's KV connectors: Mooncake's between servers, and offloading."""

import json
from typing import TYPE_CHECKING

from vllm import envs

from vllm_accel.backends.npu.refusals.base import DROP, Refusal, flags, join, models_of, unless

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MOONCAKE, OFFLOADING = "MooncakeConnector", "OffloadingConnector"
_ASCEND_TRANSFERS = ("MooncakeConnectorV1", "MooncakeHybridConnector", "MooncakeLayerwiseConnector")
# Keys of `kv_connector_extra_config`, each with the one value that works here.
_EXTRA_SETTINGS = {
    "transfer_mode": "request",  # a graph skips vLLM's hooks for each layer
    "transfer_engine": "te",
    "spec_name": "CPUOffloadingSpec",
}


def connector_of(config: "VllmConfig") -> str | None:
    return config.kv_transfer_config.kv_connector if config.kv_transfer_config else None


def _ascend_transfer(config: "VllmConfig") -> str:
    if (transfer := config.kv_transfer_config) is None or connector_of(
        config
    ) not in _ASCEND_TRANSFERS:
        return ""
    instead = json.dumps({"kv_connector": MOONCAKE, "kv_role": transfer.kv_role})
    return f"{transfer.kv_connector}; write --kv-transfer-config '{instead}'"


def _other_connector(config: "VllmConfig") -> str:
    transfer, cache = config.kv_transfer_config, config.cache_config
    found = []
    if cache.kv_offloading_size is not None:
        found.append(flags(kv_offloading_backend=cache.kv_offloading_backend != "native"))
        found.append(unless(not envs.VLLM_USE_SIMPLE_KV_OFFLOAD, "VLLM_USE_SIMPLE_KV_OFFLOAD"))
        # vLLM would drop the other connector without a word.
        found.append(
            unless(connector_of(config) != MOONCAKE, f"--kv-offloading-size beside {MOONCAKE}")
        )
    if transfer is not None:
        known = transfer.kv_connector in (None, MOONCAKE, OFFLOADING, *_ASCEND_TRANSFERS)
        found.append(unless(known, transfer.kv_connector))
        found.append(transfer.kv_connector_module_path or "")
        for key, works in _EXTRA_SETTINGS.items():
            given = transfer.get_from_extra_config(key, works)
            found.append(unless(given == works, f"{key} {given}"))
    return join(found)


def _unequal_ranks(config: "VllmConfig") -> str:
    """vllm-ascend's settings name both sizes. Without them, each transfer fails with this cause."""
    transfer = config.kv_transfer_config
    if transfer is None or all(model.use_mla for model in models_of(config)):
        return ""
    sides = (transfer.get_from_extra_config(side, None) for side in ("prefill", "decode"))
    sizes = {str(side["tp_size"]) for side in sides if isinstance(side, dict) and "tp_size" in side}
    return unless(len(sizes) < 2, " and ".join(sorted(sizes)))


REFUSALS = (
    Refusal(
        "vllm-ascend's connectors",
        _ascend_transfer,
        "Change both servers, and put a router for vLLM's Mooncake connector before them.",
    ),
    Refusal(
        "this KV connector",
        _other_connector,
        f"Give --kv-transfer-config {MOONCAKE} in its default mode and engine, or use "
        "--kv-offloading-size alone.",
    ),
    Refusal(
        "unequal tensor parallelism between prefill and decode",
        _unequal_ranks,
        "Give both servers one --tensor-parallel-size. Only latent attention can do without.",
    ),
    Refusal(
        "encoder and weight connectors",
        lambda c: flags(
            ec_transfer_config=c.ec_transfer_config, weight_transfer_config=c.weight_transfer_config
        ),
        DROP,
    ),
)

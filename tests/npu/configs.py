"""Engine configurations for tiny models that have no weights on disk."""

import json
import os
from unittest.mock import patch

from transformers import AutoConfig
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.model_executor.models import registry

from tests.device.kit import w8a8

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "dtype": "bfloat16",
}
HEAD = "the folder of a Llama-shaped head"
EAGLE = {"method": "eagle", "model": HEAD, "num_speculative_tokens": 2}


def model(model_type, architecture, **settings):
    return {"model": {"model_type": model_type, "architectures": [architecture], **settings}}


def llama(**settings):
    return model("llama", "LlamaForCausalLM", **settings)


def qwen3_5(**settings):
    return model("qwen3_5_text", "Qwen3_5ForCausalLM", **{"head_dim": 256} | settings)


def deepseek(**settings):
    return model("deepseek_v3", "DeepseekV3ForCausalLM", **{"num_key_value_heads": 2} | settings)


def glm_5(**settings):
    return model("glm_moe_dsa", "GlmMoeDsaForCausalLM", **{"num_key_value_heads": 2} | settings)


def connector(name="MooncakeConnector", **extra):
    transfer = KVTransferConfig(
        kv_connector=name, kv_role="kv_consumer", kv_connector_extra_config=extra
    )
    return {"kv_transfer_config": transfer}


def qwen3_moe(**settings):
    return model("qwen3_moe", "Qwen3MoeForCausalLM", **settings)


def compressed(weights=(), inputs=(), sections=(), **settings):
    """A Llama in W8A8, but for these changes to its scheme."""
    quantisation = w8a8.settings({"lm_head": None, ".*_proj": w8a8.Scheme()}) | dict(sections)
    group = quantisation["config_groups"]["group_0"]
    group["weights"].update(weights)
    group["input_activations"] = (
        None if inputs is None else group["input_activations"] | dict(inputs)
    )
    return llama(quantization_config=quantisation, **settings)


def modelslim(kind="W8A8", layer="mlp.down_proj", **entries):
    return {"modelslim": {f"model.layers.0.{layer}.weight": kind, "version": "1.0.0"} | entries}


def eagle(**settings):
    return {"speculative_config": EAGLE | settings}


def block(method, architecture, **settings):
    """A DFlash or DSpark drafter."""
    taps = {"mask_token_id": 1, "target_layer_ids": [0]}
    settings = {"dflash_config": taps | settings.pop("dflash", {}), "markov_rank": 8, **settings}
    return eagle(method=method, model=model("qwen3", architecture, **settings)["model"])


def make_config(folder, model=None, env=(), speculative_config=None, modelslim=None, **arguments):
    def save(name, settings):
        (folder / name).mkdir()
        AutoConfig.for_model(**SHAPE | settings).to_json_file(
            folder / name / "config.json", use_diff=False
        )
        if modelslim and name == "target":
            (folder / name / "quant_model_description.json").write_text(json.dumps(modelslim))
        return str(folder / name)

    if speculative_config and speculative_config.get("model") == HEAD:
        speculative_config = speculative_config | {"model": save("head", llama()["model"])}
    elif speculative_config and isinstance(drafter := speculative_config.get("model"), dict):
        speculative_config = speculative_config | {"model": save("head", drafter)}
    if (folder / "head").exists():
        speculative_config |= {"draft_load_config": {"load_format": "dummy"}}
    with (
        patch.dict(os.environ, env),
        # vLLM would start a process, and import itself again, for each architecture.
        patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
    ):
        return EngineArgs(
            model=save("target", model or llama()["model"]),
            speculative_config=speculative_config,
            skip_tokenizer_init=True,
            **arguments,
        ).create_engine_config()

"""Tells the kinds of drafter apart. `bench` uses this too, so it does not import vLLM."""

from collections.abc import Collection, Mapping
from typing import Any


def drafter_method(config: Mapping[str, Any], weights: Collection[str]) -> str | None:
    """The built-in method for this `config.json` and these names of tensors, if any."""
    declared = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    # These also have a `draft_vocab_size` and a `hidden_norm`. DSpark extends DFlash.
    if "dspark" in declared or "markov_rank" in config:
        return "dspark"
    if "dflash" in declared or "dspine" in declared or "dflash_config" in config:
        return "dflash"
    if "eagle3" in declared or "draft_vocab_size" in config:
        return "eagle3"
    if any(name.endswith("hidden_norm.weight") for name in weights):
        return "eagle3"
    if "mtp" in declared or any("mtp" in name or "eh_proj" in name for name in weights):
        return "mtp"
    if "eagle" in declared or "fc.weight" in weights or "model.fc.weight" in weights:
        return "eagle"
    # The first EAGLE drafters are pickles, whose names cannot be read from the Hub.
    if not weights and config.get("num_hidden_layers") == 1:
        return "eagle"
    return None

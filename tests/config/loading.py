"""Builds the drafter of a command line as vLLM's worker would, and loads its files into it."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

from tests.config import posed_gpu


def load_drafter(flags):
    """In the posed process. Says what the loaded drafter is, and which parameters stayed empty."""
    import torch
    from safetensors.torch import load_file
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader.utils import get_model_cls
    from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils

    from vllm_accel.compat.drafters import load_as_published

    config = posed_gpu.engine_config([*flags, "--enforce-eager", "--dtype=float32"])
    speculation = config.speculative_config
    model_class = get_model_cls(speculation.draft_model_config)
    load_as_published(speculation.draft_model_config)
    alone = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    with (
        patch.multiple(parallel_state, _TP=alone, _PP=alone),
        patch.object(torch.ops, "_C", MagicMock()),
        patch.object(Attention, "__init__", lambda self, *_, **__: torch.nn.Module.__init__(self)),
        set_current_vllm_config(config),
    ):
        model = model_class(vllm_config=config, prefix="")
        for parameter in model.parameters():
            parameter.data.fill_(-7)
        model.load_weights(load_file(Path(speculation.model) / "model.safetensors").items())
    # The target lends its embedding and LM head, and the mask's embedding has a file of its own.
    lent = ("embed_tokens", "lm_head", "mask_embedding")
    return SimpleNamespace(
        method=speculation.method,
        depth=speculation.num_speculative_tokens,
        taps=eagle3_utils.get_eagle3_aux_layers_from_config(speculation),
        from_anchor=getattr(speculation.speculator_config, "sample_from_anchor", None),
        causal=[getattr(layer.self_attn, "causal", None) for layer in model.model.layers],
        empty=[
            name
            for name, parameter in model.named_parameters()
            if (parameter == -7).any() and not any(part in name for part in lent)
        ],
    )

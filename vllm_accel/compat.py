"""The version check and every patch of foreign code, each with its reason and its exit.

The entry point imports this module while vLLM is still being imported, so each function
imports what it patches.
"""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any
from unittest.mock import patch

from vllm_accel.errors import AccelError

VLLM_SERIES = "0.35"


def check_vllm_version() -> None:
    """Refuse any other vLLM: the model runner's methods change with each minor version."""
    found = version("vllm")
    if not found.startswith(f"{VLLM_SERIES}."):
        raise AccelError(
            f"vllm_accel needs vLLM {VLLM_SERIES}, but {found} is installed. Run "
            f"`pip install 'vllm=={VLLM_SERIES}.*'`, or set VLLM_PLUGINS='' to run without "
            "plugins."
        )


@contextmanager
def graph_support_ignoring(draft_layers: Set[str]) -> Iterator[None]:
    """Choose the target's graph mode from the target's layers alone.

    The runner takes the weakest support among all layers, so one draft layer can cost the
    target its full graphs. This can go when the runner passes `checked_layer_names`.
    """
    from vllm.v1.worker.gpu import attn_utils

    judge = attn_utils.get_attn_cg_support

    def judge_target(groups: Any, config: Any, checked_layer_names: Set[str] | None = None) -> Any:
        if checked_layer_names is None:
            layers = {name for row in groups for group in row for name in group.layer_names}
            checked_layer_names = layers - draft_layers
        return judge(groups, config, set(checked_layer_names))

    with patch.object(attn_utils, "get_attn_cg_support", judge_target):
        yield


@contextmanager
def capturable_gdn_metadata() -> Iterator[None]:
    """Let a graph capture the Gated DeltaNet metadata of a uniform decode batch.

    The builder uploads a mask of its speculative rows from a temporary host buffer, which a
    replay would read after it was freed. In such a batch every row is speculative, so the
    mask can be made on the device. This can go when the builder keeps that buffer.
    """
    import torch
    from vllm.v1.attention.backends import gdn_attn

    def all_rows(mask: torch.Tensor, device: torch.device) -> torch.Tensor:
        assert mask.dtype == torch.bool and mask.all(), "not a uniform decode batch"
        return torch.ones_like(mask, device=device)

    with patch.object(gdn_attn, "async_tensor_h2d", all_rows):
        yield

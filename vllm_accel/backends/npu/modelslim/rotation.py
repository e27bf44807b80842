"""Fits a drafter, trained on the original model, to a target that QuaRot has rotated.

The target's hidden states and embeddings are the original's times an orthogonal matrix.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from vllm_accel.config.weights import read_weights
from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def load_unrotated(drafter: Any, target: "ModelConfig", rotation_file: str) -> None:
    """Have an EAGLE-3's `load_weights` undo the rotation in what it takes from the target."""
    file = Path(target.model) / rotation_file
    try:
        rotation = load_file(file)["global_rotation"].float()  # [hidden, hidden]
    except (OSError, SafetensorError, KeyError) as error:
        raise AccelError(
            f"The drafter needs the target's rotation, and {file} cannot be read ({error}). "
            "Download the whole checkpoint into a folder, and serve that."
        ) from error

    def unrotated(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        has_embeddings = False
        for name, weight in weights:
            has_embeddings |= "embed_tokens" in name
            if name.removeprefix("model.") == "fc.weight":  # [outputs, taps * hidden]
                by_tap = weight.float().unflatten(1, (-1, len(rotation)))
                weight = (by_tap @ rotation).flatten(1)
            yield name, weight
        if not has_embeddings:  # vLLM would share the target's
            yield "embed_tokens.weight", _embeddings(target).float() @ rotation.T

    load = drafter.load_weights
    drafter.load_weights = lambda weights: load(unrotated(weights))


def take_mtp_rotation(
    model: nn.Module, weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """A rotated GLM-5 has `rot.weight`, which its MTP layer applies to the hidden states."""
    for name, weight in weights:
        if name != "rot.weight":
            yield name, weight
            continue
        for own_name, norm in model.named_modules():
            if own_name.endswith(".hnorm"):  # the target has none
                norm.register_buffer("rot", weight.to(norm.weight), persistent=False)
                norm.register_forward_pre_hook(lambda norm, inputs: inputs[0] @ norm.rot.T)


def _embeddings(target: "ModelConfig") -> Tensor:
    stored = read_weights(target.model, target.revision, "model")
    # An MTP layer may have a copy, under a longer name.
    name = min((name for name in stored.tensors if name.endswith("embed_tokens.weight")), key=len)
    embeddings = stored.load(name)
    assert embeddings is not None  # the target is a folder, as its rotation was found there
    return embeddings

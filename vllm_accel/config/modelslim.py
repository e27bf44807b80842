"""Finds and reads the file in which ModelSlim describes a checkpoint's quantisation."""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import HFValidationError

from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from vllm import EngineArgs

METHOD = "ascend"  # vllm-ascend's name for it, which command lines have
FILE_NAME = "quant_model_description.json"
FLOAT, STATIC, DYNAMIC, INT4 = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC"
# It has the tensors of both STATIC and DYNAMIC. A scale for each token is the more exact.
MIXED = "W8A8_MIX"
# Each of these, if set, asks for more than quantised linear layers.
_UNSUPPORTED_KEYS = (
    "kv_cache_type",
    "fa_quant_type",
    "indexer_quant_type",
    "reduce_quant_type",
)
# The older writer stores a smoothed norm as NORM.module, beside the original. Layers that it left
# in 16 bits keep their original weights, and so need the original norm. Later releases, which
# also store NORM.bias, make the two copies alike.
SMOOTHED = ".module"
_NORM_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.q_a_proj", "self_attn.qkv_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.gate_up_proj"),
}
_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class Description:
    """Layers have the checkpoint's names, and expert 0 stands for all of its layer's experts."""

    types: dict[str, str]  # of the layers that are not FLOAT
    biased: frozenset[str]
    smoothed_norms: dict[str, bool]  # each that has a smoothed copy, and whether to use that
    rotation_file: str | None  # QuaRot's rotation of the hidden states
    unsupported: tuple[str, ...]

    @classmethod
    def parse(cls, entries: dict[str, Any]) -> "Description":
        kinds, biased = defaultdict(set), set()
        for name, kind in entries.items():
            layer, _, tensor = _EXPERT.sub(".experts.0.", name).rpartition(".")
            if tensor == "weight":
                kinds[layer].add(str(kind))
            elif tensor == "bias":
                biased.add(layer)
        norms = [layer.removesuffix(SMOOTHED) for layer in kinds if layer.endswith(SMOOTHED)]
        types = {layer: " beside ".join(sorted(k)) for layer, k in kinds.items() if k != {FLOAT}}
        readers = {norm: _reader_of(norm, kinds) for norm in norms if norm not in biased}
        smoothed = {norm: readers.get(norm) in types for norm in norms}
        biased |= {norm for norm in norms if smoothed[norm] and norm + SMOOTHED in biased}
        rotations = ((entries.get("optional") or {}).get("quarot") or {}).get("rotation_map") or {}
        unsupported = list(_unsupported(entries, types, biased))
        unsupported += [f"a smoothed copy of {norm}" for norm in readers if not readers[norm]][:1]
        return cls(
            types=types,
            biased=frozenset(biased),
            smoothed_norms=smoothed,
            rotation_file=rotations.get("global_rotation"),
            unsupported=tuple(dict.fromkeys(unsupported)),
        )


def _reader_of(norm: str, layers: Container[str]) -> str | None:
    """A layer whose type stands for all that read the norm's output, if one is known."""
    block, _, name = norm.rpartition(".")
    if norm == "model.norm":
        return "lm_head"
    readers = (f"{block}.{reader}" for reader in _NORM_READERS.get(name, ()))
    return next((reader for reader in readers if reader in layers), None)


def _unsupported(entries: dict[str, Any], types: dict[str, str], biased: set[str]) -> Iterator[str]:
    yield from (kind for kind in types.values() if kind not in (STATIC, DYNAMIC, MIXED, INT4))
    yield from (f"{key} {entries[key]}" for key in _UNSUPPORTED_KEYS if entries.get(key))
    if (entries.get("metadata") or {}).get("quarot"):
        yield "rotations at run time"
    if INT4 in types.values() and entries.get("group_size"):
        yield f"{INT4} with group_size {entries['group_size']}"
    if INT4 in types.values() and "version" not in entries:
        yield f"{INT4} in the unpacked layout from before version 1.0.0"
    if any(".experts." in layer for layer in biased):
        yield "experts with a bias"
    # vLLM recovers this weight by multiplying an identity matrix, which a static scale distorts.
    if any(layer.endswith("kv_b_proj") and kind == STATIC for layer, kind in types.items()):
        yield f"kv_b_proj in {STATIC}"


def read_entries(model: str, revision: str | None) -> dict[str, Any] | None:
    """The description's JSON, or None if the checkpoint is not ModelSlim's."""
    if not Path(model).is_dir():
        from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

        try:
            on_the_hub = get_hf_file_to_dict(FILE_NAME, model, revision)
        except HFValidationError:  # a wrong path or a URL, which vLLM deals with next
            return None
        except ValueError as error:
            raise AccelError(f"{model}/{FILE_NAME} cannot be read ({error}).") from error
        return None if on_the_hub is None else _checked(on_the_hub, f"{model}/{FILE_NAME}")
    # ModelSlim's older writer puts the type in the name, as in quant_model_description_w8a8.json.
    files = sorted(Path(model).glob(FILE_NAME.replace(".json", "*.json")))
    if not files:
        return None
    if len(files) > 1 and files[0].name != FILE_NAME:
        names = " and ".join(file.name for file in files)
        raise AccelError(f"{model!r} has {names}. Give each checkpoint a folder of its own.")
    try:
        entries = json.loads(files[0].read_bytes())
    except (OSError, ValueError) as error:
        raise AccelError(f"{files[0]} cannot be read ({error}). Download it again.") from error
    return _checked(entries, str(files[0]))


def _checked(entries: object, file: str) -> dict[str, Any]:
    if not isinstance(entries, dict) or not any(name.endswith(".weight") for name in entries):
        raise AccelError(f"{file} gives no weight a type. Download it again.")
    for path in (("metadata",), ("optional", "quarot", "rotation_map")):
        section = entries
        for key in path:
            section = section.get(key) or {}
            if not isinstance(section, dict):
                raise AccelError(f"{key} in {file} is no JSON object. Download it again.")
    if not isinstance(section.get("global_rotation"), str | None):
        raise AccelError(f"global_rotation in {file} names no file. Download it again.")
    return entries


def select_method(args: "EngineArgs") -> None:
    """Give a ModelSlim checkpoint its --quantization, since its config.json does not name one."""
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    if read_entries(args.model, args.revision) is None:
        if args.quantization == METHOD:
            raise AccelError(
                f"--quantization {METHOD} is for ModelSlim checkpoints, and {args.model!r} has no "
                f"{FILE_NAME}. Check the path, or leave the flag out."
            )
    elif METHOD not in QUANTIZATION_METHODS:  # the NPU's platform registers it
        raise AccelError(
            f"{args.model!r} was quantised by ModelSlim, for Ascend NPUs. Serve it with "
            "--device npu, or use another checkpoint."
        )
    elif args.quantization not in (None, METHOD):
        raise AccelError(
            f"{args.model!r} was quantised by ModelSlim, so --quantization {args.quantization} "
            "cannot apply. Leave it out."
        )
    else:
        args.quantization = METHOD

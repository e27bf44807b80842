"""What is served: a real model and drafter, or a model's shape with random weights."""

import json
from dataclasses import dataclass
from pathlib import Path

from vllm_accel.bench.memory import Config, Shape
from vllm_accel.bench.traffic import Traffic
from vllm_accel.config.drafter_kinds import drafter_method
from vllm_accel.errors import AccelError

DATA = Path(__file__).parent / "data"
PAIR, WIDENED = "pair", "widened"
# The built-in suites, with their loads.
DEFAULT_LOADS = {
    PAIR: (1, 8),
    WIDENED: (1, 8),
    "llama-1b": (1, 8),
    "llama-8b": (1, 8, 32, 64),
    "llama-8b-fp8": (1, 8, 32, 64),
    "qwen3-8b": (1, 8, 32),
    "qwen3-8b-dflash": (1, 8, 32),
    "qwen3-8b-dspark": (1, 8, 32),
    "qwen3-30b-a3b-fp8": (1, 8),
    "qwen3.5-9b": (1, 8, 32),
    "qwen3.5-35b-a3b-fp8": (1, 8),
}
# Suites that have vLLM quantise another's shape.
FP8_FROM = {"llama-8b-fp8": "llama-8b"}
NO_DRAFTER = "none"
BLOCK_METHODS = ("dflash", "dspark")
# Llama-3.1-8B's sizes, and its query heads for each KV head.
_WIDE_HIDDEN, _WIDE_MLP, _WIDE_LAYERS, _WIDE_GROUP = 4096, 14336, 32, 4


@dataclass(frozen=True)
class Suite:
    name: str
    model: str
    shape: Shape
    method: str
    # None for MTP, which is a part of the model, and for no drafter.
    drafter: str | None
    depths: tuple[int, ...]
    traffic: Traffic
    engine_arguments: tuple[str, ...]
    # A shape has the acceptance to impose at each position.
    acceptance: tuple[float, ...] = ()
    # The small model that a widened one computes the same as.
    widened_from: str | None = None
    # A shape's layers take turns with a few copies of each large weight.
    shares_weights: bool = False

    @property
    def synthetic(self) -> bool:
        return not self.traffic.prompts


def read_config(model: str) -> Config:
    """The `config.json` of a folder, or of a model on the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download

    try:
        if Path(model).is_dir():
            path = Path(model, "config.json")
        else:
            path = Path(hf_hub_download(model, "config.json"))
        config: Config = json.loads(path.read_bytes())
    except Exception as error:  # The Hub's client has many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise AccelError(
            f"{model} has no readable config.json ({reason}). Give a model's folder, or its name "
            "on the Hugging Face Hub."
        ) from error
    return config


def read_shape(model: str, to_fp8: bool = False, shared: bool = False) -> Shape:
    try:
        return Shape.of(read_config(model), to_fp8, shared)
    except (AttributeError, KeyError, TypeError) as error:
        raise AccelError(
            f"The memory of {model} cannot be estimated: its config.json lacks a usable {error}. "
            "Use a model whose config names its sizes as Llama's does."
        ) from error


def widened_config(model: str, is_drafter: bool = False) -> Config:
    """The config of a small Llama model, or of its EAGLE drafter, in an 8B model's shape."""
    c = read_config(model)
    heads, width = c["num_attention_heads"], c["hidden_size"]
    head_dim, kv_heads = width // heads, c.get("num_key_value_heads")
    is_plain = c.get("model_type") == "llama" and c.get("head_dim", head_dim) == head_dim
    if (
        not (is_plain and kv_heads)
        or any(c.get(key) for key in ("attention_bias", "mlp_bias", "quantization_config"))
        or _WIDE_HIDDEN % (_WIDE_GROUP * head_dim)
        or not heads <= _WIDE_GROUP * kv_heads <= _WIDE_HIDDEN // head_dim
        or c["intermediate_size"] > _WIDE_MLP
        or c["num_hidden_layers"] > _WIDE_LAYERS
    ):
        raise AccelError(
            f"{model} cannot be widened, as it is not a plain 16-bit Llama model that fits "
            "within Llama-3.1-8B's sizes. Run it as the suite `pair`."
        )
    return c | {
        "hidden_size": _WIDE_HIDDEN,
        "intermediate_size": _WIDE_MLP,
        "num_hidden_layers": c["num_hidden_layers"] if is_drafter else _WIDE_LAYERS,
        "head_dim": head_dim,
        "num_attention_heads": _WIDE_HIDDEN // head_dim,
        "num_key_value_heads": _WIDE_HIDDEN // head_dim // _WIDE_GROUP,
        "rms_norm_eps": c.get("rms_norm_eps", 1e-6) * width / _WIDE_HIDDEN,
        "tie_word_embeddings": False,
    }


def _weight_names(model: str) -> set[str]:
    """The tensors in a checkpoint's safetensors files. No weights are downloaded."""
    import huggingface_hub as hub
    from safetensors import safe_open

    folder = Path(model)
    try:
        if not folder.is_dir() and not hub.constants.HF_HUB_OFFLINE:
            return set(hub.get_safetensors_metadata(model).weight_map)
        if not folder.is_dir():
            folder = Path(hub.hf_hub_download(model, "config.json")).parent
        files = (safe_open(path, "numpy").keys() for path in folder.glob("*.safetensors"))
        return {name for names in files for name in names}
    except hub.errors.NotASafetensorsRepoError:
        return set()
    except Exception as error:  # Both libraries have many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise AccelError(
            f"The weights of {model} cannot be listed ({reason}). Check them, or give --method."
        ) from error


def pair_drafter(shape: Shape, drafter: str, method: str | None) -> str:
    """Check that a drafter fits the model, and name its method as `auto` would, unless given."""
    config = read_config(drafter)
    width = config.get("target_hidden_size") or config.get("hidden_size", shape.hidden)
    if width != shape.hidden:
        raise AccelError(
            f"The drafter {drafter} is for a model of hidden size {width}, but this model's is "
            f"{shape.hidden}. Give the model's own drafter with --drafter, or use --method mtp "
            "or --method none."
        )
    if method := method or drafter_method(config, _weight_names(drafter)):
        return method
    raise AccelError(
        f"{drafter} holds no EAGLE, EAGLE-3, MTP, DFlash or DSpark drafter. Check --drafter, or "
        "give --method."
    )


def find_shape(name: str) -> tuple[Path, str, Path | None]:
    """A shape's folder, its drafting method, and its drafter's folder if it has one."""
    folder = DATA / FP8_FROM.get(name, name) if name in DEFAULT_LOADS else Path(name).resolve()
    if not (folder / "config.json").is_file():
        raise AccelError(
            f"{name}: no such suite. Choose {', '.join(DEFAULT_LOADS)}, or give a folder that "
            "holds a config.json."
        )
    target, _, method = folder.name.rpartition("-")
    if target and method in (*BLOCK_METHODS, "eagle3"):
        if not (folder.with_name(target) / "config.json").is_file():
            raise AccelError(
                f"{name} is a drafter. Put its target's config.json in {folder.with_name(target)}."
            )
        return folder.with_name(target), method, folder
    if (drafter := folder.with_name(f"{folder.name}-eagle3")).is_dir():
        return folder, "eagle3", drafter
    config = read_config(str(folder))
    c = config.get("text_config", config)
    has_mtp = c.get("mtp_num_hidden_layers") or c.get("num_nextn_predict_layers")
    return folder, "mtp" if has_mtp else NO_DRAFTER, None

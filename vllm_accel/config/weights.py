"""Reads the names and shapes in a checkpoint's weight files, without loading the weights."""

import json
import zipfile
from dataclasses import dataclass, field
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import safe_open
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_accel.errors import AccelError

_LFS_POINTER = b"version https://git-lfs"
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_PICKLES = ("pytorch_model*.bin", "model*.pt")
_DOWNLOAD = "Download it again."


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    num_bytes: int
    file: Path | None = None  # None while it is only on the Hub


@dataclass(frozen=True)
class Weights:
    """`tensors` is empty if there are no files, or only pickles that are still on the Hub."""

    tensors: dict[str, TensorInfo] = field(default_factory=dict)

    def load(self, name: str) -> torch.Tensor | None:
        if (file := self.tensors[name].file) is None:
            return None
        if file.suffix != ".safetensors":
            return _unpickle(file)[name]
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)


def read_weights(model: str, revision: str | None, role: str = "drafter") -> Weights:
    """Raises an `AccelError` that names a file that is missing, cut short or a git-lfs pointer."""
    folder = Path(model) if Path(model).is_dir() else _downloaded(model, revision)
    if folder is None:
        return _listed_on_the_hub(model, revision)
    tensors: dict[str, TensorInfo] = {}
    file = folder
    try:
        for file in _files(folder):
            tensors |= _read_file(file)
    except Exception as error:  # pickle, zipfile, JSON and safetensors each have their own
        if not file.exists():
            fault = f"is missing. {_DOWNLOAD}"
        elif _is_lfs_pointer(file):
            fault = "is a git-lfs pointer, not the weights. Run `git lfs pull` in that folder."
        else:
            cause = str(error).partition("\n")[0][:100] or type(error).__name__
            fault = f"is truncated or unreadable ({cause}). {_DOWNLOAD}"
        name = "the index of its weights" if file == folder else file.name
        raise AccelError(f"The {role} {model!r} cannot be loaded: {name} {fault}") from error
    if file != folder and not tensors:
        raise AccelError(f"The {role} {model!r} has no tensors in {file.name}. {_DOWNLOAD}")
    return Weights(tensors)


@cache
def _listed_on_the_hub(model: str, revision: str | None) -> Weights:
    """Offline, vLLM answers from the headers of the cached files."""
    return Weights(
        {
            name: TensorInfo(tuple(t["shape"]), t["data_offsets"][1] - t["data_offsets"][0])
            for name, t in get_safetensors_params_metadata(model, revision=revision).items()
            if name != "__metadata__"
        }
    )


def _downloaded(model: str, revision: str | None) -> Path | None:
    """A Hub model's folder in the cache, if its weights are one file that is already there."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        try:
            cached = try_to_load_from_cache(model, name, revision=revision)
        except HFValidationError:  # not a name of the Hub's
            return None
        if isinstance(cached, str):
            return Path(cached).parent
    return None


def _files(folder: Path) -> list[Path]:
    """The files that vLLM would load: an index decides, and safetensors go before pickles."""
    for index, patterns in zip(_INDEXES, (("*.safetensors",), _PICKLES), strict=True):
        # Names that begin with a dot are macOS's metadata files.
        found = [f for pattern in patterns for f in folder.glob(pattern) if f.name[0] != "."]
        if found and (folder / index).exists():
            names = json.loads((folder / index).read_bytes())["weight_map"].values()
            return [folder / name for name in sorted(set(names))]
        if found:
            return sorted(found)
    return []


def _read_file(file: Path) -> dict[str, TensorInfo]:
    if file.suffix != ".safetensors":
        return {
            name: TensorInfo(tuple(tensor.shape), tensor.nbytes, file)
            for name, tensor in _unpickle(file).items()
        }
    # Opening it checks the header against the file's length.
    with safe_open(file, "np") as opened:
        parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        return {
            name: TensorInfo(shape, prod(shape) * _bits(part.get_dtype()) // 8, file)
            for name, part in parts.items()
            for shape in [tuple(part.get_shape())]
        }


def _bits(dtype: str) -> int:
    """Of a safetensors type, such as BF16, F8_E4M3 or BOOL."""
    return int("".join(filter(str.isdigit, dtype.partition("_")[0])) or 8)


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    mapped = zipfile.is_zipfile(file)  # torch's older format has to be read whole
    return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)


def _is_lfs_pointer(file: Path) -> bool:
    small = file.is_file() and file.stat().st_size < 1024
    return small and file.read_bytes().startswith(_LFS_POINTER)

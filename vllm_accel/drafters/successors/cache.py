"""Keeps a model's table under VLLM_CACHE_ROOT."""

from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from vllm import envs
from vllm.utils.file_utils import atomic_writer

from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS, Entries
from vllm_accel.logger import logger

FORMAT_VERSION = 1
_HASHED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HASHED_VALUES = 1024


def path_for(model: torch.nn.Module) -> Path:
    """Named by the start of each parameter, which any training changes.

    Quantised values may be in a layout that cannot be sliced, so their scales stand for them.
    """
    digest = sha256()
    for name, parameter in model.named_parameters():
        digest.update(f"{name} {tuple(parameter.shape)} {parameter.dtype}".encode())
        is_plain = type(parameter.data) is torch.Tensor and parameter.dtype in _HASHED_DTYPES
        if is_plain and parameter.dim() and parameter.numel():
            first_row = parameter.data[(0,) * (parameter.dim() - 1)]
            digest.update(first_row[:_HASHED_VALUES].cpu().float().numpy().tobytes())
    return Path(envs.VLLM_CACHE_ROOT, "vllm_accel", "successors", f"{digest.hexdigest()[:32]}.npz")


def load(path: Path, vocab_size: int) -> Entries:
    """The stored table, or an empty one if there is none that can be used."""
    try:
        return _read(path, vocab_size)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except Exception as error:  # zipfile and NumPy each have several
        logger.warning("vllm_accel: %s cannot be used (%s), so it is built again.", path, error)
    return Entries.empty(vocab_size)


def _read(path: Path, vocab_size: int) -> Entries:
    # The archive's own checksums find damage.
    with path.open("rb") as file, np.load(file) as stored:
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(f"its format is {stored['version']}, not {FORMAT_VERSION}")
        entries = Entries(stored["tokens"], stored["probs"], int(stored["num_known"]))
    fits = entries.tokens.shape == entries.probs.shape == (vocab_size, NUM_SUCCESSORS)
    fits = fits and 0 <= entries.tokens.min() <= entries.tokens.max() < vocab_size
    if not (fits and 0 <= entries.num_known <= vocab_size):
        raise ValueError("it is for another vocabulary")
    return entries


def save(path: Path, entries: Entries) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_writer(path, "wb") as file:
        np.savez(
            file,
            version=FORMAT_VERSION,
            tokens=entries.tokens,
            probs=entries.probs,
            num_known=entries.num_known,
        )

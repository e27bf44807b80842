"""Reads a file of prompts, and picks those to measure."""

import json
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from vllm_accel.errors import AccelError

_JSON_SUFFIXES = (".jsonl", ".json")
_EXPECTED = 'Each line must be like {"prompt": "...", "category": "..."} or {"turns": ["..."]}.'


class Prompt(NamedTuple):
    text: str
    category: str
    line: int


def read_prompts(path: Path) -> list[Prompt]:
    """JSON lines if the file is named so or starts with `{"`, and otherwise a prompt a line."""
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise AccelError(f"The prompts in {path} cannot be read: {error.strerror}.") from error
    is_json = path.suffix.lower() in _JSON_SUFFIXES or data.lstrip().startswith(b'{"')
    prompts = []
    # Splitting bytes keeps a prompt whole that holds one of Unicode's other line breaks.
    for number, raw in enumerate(data.splitlines(), start=1):
        try:
            if line := raw.decode().strip():
                prompts.append(_parse(line, number) if is_json else Prompt(line, "all", number))
        except UnicodeError as error:
            raise AccelError(f"{path}, line {number}: not UTF-8. Save it as UTF-8.") from error
        except RecursionError as error:
            raise AccelError(f"{path}, line {number}: nested too deeply. {_EXPECTED}") from error
        except ValueError as error:
            reason = f"not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise AccelError(f"{path}, line {number}: {reason}. {_EXPECTED}") from error
    if not prompts:
        raise AccelError(f"{path} holds no prompts. Write one on each line.")
    return prompts


def _parse(line: str, number: int) -> Prompt:
    match record := json.loads(line):
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            category = str(record.get("category") or "all")
            # JSON can spell half a surrogate pair, which no request can carry.
            (text + category).encode()
            return Prompt(text, category, number)
    raise ValueError("no text under `prompt` or first in `turns`")


def _by_category(prompts: Sequence[Prompt]) -> dict[str, list[Prompt]]:
    groups: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(prompt.category, []).append(prompt)
    return groups


def spread(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """At most `count` prompts, taken from each category in turn."""
    rows = zip_longest(*_by_category(prompts).values())
    return [prompt for row in rows for prompt in row if prompt is not None][:count]


def interleave(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Order the prompts so that every stretch holds the categories in the file's proportions."""
    groups = _by_category(prompts).values()
    places = {
        prompt: (index + (offset + 0.5) / len(groups)) / len(group)
        for offset, group in enumerate(groups)
        for index, prompt in enumerate(group)
    }
    return sorted(prompts, key=places.__getitem__)

"""Finds a setting of ours in a command that vLLM has not parsed yet. Imports no vLLM."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest

from vllm_accel.config.options import CONFIG_KEY, SPECULATION, keys_of

_OUR_METHODS = ("auto", "lookup", "none")
_ALIASES = {"sc": "speculative_config", "spec_method": "speculative_config.method"}


def find_our_setting(arguments: Sequence[str], config_file: Mapping[str, object]) -> str | None:
    """Name a method, key or class in the command that only vllm_accel has."""
    # As in vLLM, the command line wins over the file.
    settings = dict(_flattened(config_file)) | dict(_flattened(_flags(arguments)))
    for name, value in settings.items():
        flag, _, key = name.partition(".")
        if flag == "speculative_config" and key == "method" and str(value).lower() in _OUR_METHODS:
            return f'the method "{value}"'
        if flag == "speculative_config" and key in keys_of(SPECULATION):
            return f'the key "{key}"'
        if flag == "additional_config" and key.partition(".")[0] == CONFIG_KEY:
            return f'the key "{CONFIG_KEY}"'
        if flag.endswith("_cls") and str(value).startswith("vllm_accel."):
            return f"the class {value}"
    return None


def _flags(arguments: Sequence[str]) -> dict[str, str]:
    flags = {}
    for argument, following in zip_longest(arguments, arguments[1:], fillvalue=""):
        if argument.startswith("-"):
            name, equals, value = argument.lstrip("-").partition("=")
            flags[name] = value if equals else following
    return flags


def _flattened(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value under a dotted name, as `--flag.key value` would give it."""
    for key, value in settings.items():
        first, dot, rest = f"{prefix}{key}".replace("-", "_").partition(".")
        name = _ALIASES.get(first, first) + dot + rest
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with suppress(ValueError):  # vLLM reports bad JSON.
                value = json.loads(value)
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        else:
            yield name, value

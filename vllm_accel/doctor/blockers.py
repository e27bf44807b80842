"""Builds the configuration that `vllm serve` would, or lists everything that stops it."""

import argparse
import re
from contextlib import redirect_stderr
from copy import deepcopy
from dataclasses import fields
from io import StringIO
from pathlib import Path
from typing import Any

import yaml
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_accel.errors import AccelError, SeveralErrors

_FLAG, _UNKNOWN = re.compile("--?[a-zA-Z]"), "unrecognized arguments: "
_HELP = "See `vllm serve --help=all`."
# Without these there is no model to judge the other flags by.
_KEPT = ("model", "tokenizer", "trust_remote_code", "hf_overrides", "revision")


class CommandLine:
    """After each error, the setting that it names is left out and the rest is tried again."""

    def __init__(self, serve_arguments: list[str]) -> None:
        self._blockers: list[str] = []
        self._command = ServeSubcommand()
        self._parser = FlexibleArgumentParser(prog="vllm")
        self._command.subparser_init(self._parser.add_subparsers(dest="subparser"))
        self.args = self._parse(serve_arguments)
        self._defaults = self._parse([])
        self.names_model = bool(self.args.model_tag) or self.args.model != self._defaults.model
        self.args.model = self.args.model_tag or self.args.model

    def engine_config(self) -> VllmConfig | None:
        """None if no model was named. Raises an error that holds every blocker."""
        args = deepcopy(self.args)
        outcome = self._try(args) if self.names_model else None
        while isinstance(outcome, list):
            self._blockers += outcome
            errors, outcome = outcome, None
            for changes in self._omissions(args, errors[0]):
                changed = argparse.Namespace(**vars(args) | changes)
                if (result := self._try(changed)) != errors:
                    args, outcome = changed, result
                    break
        if self._blockers:
            raise SeveralErrors(*dict.fromkeys(self._blockers))
        return outcome

    def with_speculation(self, settings: dict[str, Any]) -> VllmConfig | None:
        """The configuration with `settings` in place of the speculative flags, if it is valid."""
        flags = {"spec_method": None, "spec_model": None, "spec_tokens": None}
        changed = vars(self.args) | flags | {"speculative_config": settings}
        outcome = self._try(argparse.Namespace(**changed))
        return None if isinstance(outcome, list) else outcome

    def gives_capture_sizes(self) -> bool:
        def sizes(args: argparse.Namespace) -> list[object]:
            settings = [*vars(args).items(), *vars(args.compilation_config).items()]
            return [value for key, value in settings if "cudagraph_capture" in key]

        return sizes(self.args) != sizes(self._defaults)

    def _parse(self, words: list[str]) -> argparse.Namespace:
        with redirect_stderr(StringIO()) as complaint:
            try:
                _check_config_file(words)
                args: argparse.Namespace = self._parser.parse_args(["serve", *words])
                return args
            except SystemExit:
                cause = complaint.getvalue().partition("error: ")[2].strip()
                unknown = cause.removeprefix(_UNKNOWN).split() if cause.startswith(_UNKNOWN) else []
                flags = [word for word in unknown if _FLAG.match(word)]
                for each in [_UNKNOWN + flag for flag in flags] or [cause or "Not a command"]:
                    self._blockers.append(f"{each}. {_HELP}")
            except AccelError as error:
                self._blockers.append(cause := str(error))
        if rests := _without_a_named_flag(words, cause):
            return self._parse(rests[0])
        raise SeveralErrors(*dict.fromkeys(self._blockers))

    def _try(self, args: argparse.Namespace) -> VllmConfig | list[str]:
        args = deepcopy(args)  # building a configuration changes them
        try:
            self._command.validate(args)
            # This checks every setting, and writes the capture plan into the configuration.
            return AsyncEngineArgs.from_cli_args(args).create_engine_config(
                usage_context=UsageContext.OPENAI_API_SERVER
            )
        except SeveralErrors as error:
            return error.messages
        except AccelError as error:
            return [str(error)]
        except Exception as error:
            # pydantic appends the whole input, which differs from one try to the next.
            cause = " ".join(re.sub(r"(?s) \[type=.*", "", str(error)).split()).rstrip(".")
            return [f"{type(error).__name__}: {cause}. Correct the model's name or the flags."]

    def _omissions(self, args: argparse.Namespace, error: str) -> list[dict[str, Any]]:
        """For each given setting that `error` names, the change that leaves it out."""
        omissions = []
        for name in (field.name for field in fields(AsyncEngineArgs) if field.name not in _KEPT):
            given: Any = getattr(args, name, None)
            default: Any = getattr(self._defaults, name, None)
            if given == default:
                continue
            keys = [key for key in given if _names(error, key)] if isinstance(given, dict) else []
            if name != "speculative_config":  # whose keys depend on each other
                omissions += [{name: {k: given[k] for k in given if k != key}} for key in keys]
            is_drafters = name == "speculative_config" and re.search("(?i)draft|speculat", error)
            if keys or is_drafters or _names(error, name):
                omissions.append({name: default})
        return omissions


def _check_config_file(words: list[str]) -> None:
    """vLLM stops with a bare AttributeError at a file that is empty, or is a list."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    if (name := parser.parse_known_args(words)[0].config) is None:
        return
    try:
        settings = yaml.safe_load(Path(name).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise AccelError(f"--config {name} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise AccelError(
            f"--config {name} holds no settings. Write one `key: value` on each line, or leave "
            "the flag out."
        )


def _names(message: str, setting: str) -> bool:
    pattern = re.sub(r"\\?[-_]", "[-_]", re.escape(str(setting).lstrip("-")))
    return re.search(rf"(?<![\w])(?<!\w-){pattern}(?![\w-])", message) is not None


def _without_a_named_flag(words: list[str], error: str) -> list[list[str]]:
    """`words` less a flag that `error` names and its values, for each such flag."""
    starts = [index for index, word in enumerate(words) if _FLAG.match(word)]
    return [
        words[:start] + words[end:]
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False)
        if _names(error, re.split("[=.]", words[start])[0])
    ]

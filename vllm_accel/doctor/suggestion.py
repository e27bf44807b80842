"""Finds whether `auto` would give a command line more, and the flag that asks for it."""

import json
import logging
import shlex

from vllm.config import VllmConfig

from vllm_accel.config.drafter_kinds import kind_of
from vllm_accel.config.options import SPECULATION, SpeculationOptions, with_underscores
from vllm_accel.doctor.blockers import CommandLine
from vllm_accel.doctor.gains import judge_gains
from vllm_accel.doctor.report import Suggestion, Verdict

# `auto` chooses these itself.
_REPLACED_KEYS = ("num_speculative_tokens", "enable_adaptive_", "prompt_lookup_", "suffix_")


def suggest_auto(line: CommandLine, config: VllmConfig, now: list[Verdict]) -> Suggestion | None:
    given = with_underscores(line.args.speculative_config or {})
    turned_off = "none" in (given.get("method"), line.args.spec_method)
    is_generative = config.model_config.runner_type == "generate"
    if turned_off or not is_generative or SpeculationOptions.of(config).auto_method:
        return None
    if line.args.spec_model is not None:
        given["model"] = line.args.spec_model
    settings = {key: value for key, value in given.items() if not key.startswith(_REPLACED_KEYS)}
    settings = {"method": "auto"} | {key: settings[key] for key in settings if key != "method"}
    speculation = config.speculative_config
    if speculation is not None and speculation.method == "ngram":
        settings.pop("model", None)
    elif speculation is not None and kind_of(speculation) is None:
        return None  # `auto` would not draft with what was chosen

    logging.disable(logging.WARNING)  # Its warnings would seem to be about the line as given.
    try:
        with_auto = line.with_speculation(settings)
        then = judge_gains(with_auto) if with_auto else now
    finally:
        logging.disable(logging.NOTSET)
    off_now, off_then = ({v.name for v in each if v.state == "off"} for each in (now, then))
    if not off_then < off_now:
        return None
    adds = [verdict.name for verdict in now if verdict.name in off_now - off_then]
    return Suggestion(adds, f"{SPECULATION} {shlex.quote(json.dumps(settings, default=str))}")

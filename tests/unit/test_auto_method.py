"""How speculative settings are resolved, before any weights load."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, Qwen3_5TextConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_accel.config import auto
from vllm_accel.config.checkpoints import recognise_head
from vllm_accel.config.options import SpeculationOptions, draft_depths
from vllm_accel.errors import AccelError

ALL_ON = SpeculationOptions(auto_depth=True, lean_drafter=True, lookup=True)


def checkpoint(folder, weights, **config):
    (folder / "config.json").write_text(json.dumps({"architectures": ["Llama"], **config}))
    if weights:
        save_file({name: torch.zeros(1) for name in weights}, folder / "model.safetensors")
    return str(folder)


def target(folder, weights=(), hybrid=False):
    config = LlamaConfig(architectures=["LlamaForCausalLM"])
    if hybrid:
        config = Qwen3_5TextConfig(architectures=["Qwen3_5ForCausalLM"], mtp_num_hidden_layers=1)
    return SimpleNamespace(
        model=checkpoint(folder, weights),
        revision=None,
        hf_config=config,
        is_hybrid=hybrid,
        is_moe=False,
        runner_type="generate",
        logits_processors=None,
        enable_trace_replay=False,
        get_total_num_hidden_layers=lambda: 32,
    )


def resolve(model, settings=None, data_parallel_size=1, **flags):
    args = EngineArgs.__new__(EngineArgs)  # the class's defaults, without loading plugins
    vars(args).update({"additional_config": {}}, speculative_config=settings, **flags)
    parallel = SimpleNamespace(
        pipeline_parallel_size=1,
        data_parallel_size=data_parallel_size,
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    )
    return auto.resolve_speculation(args, model, parallel)


@pytest.mark.parametrize(
    ("weights", "config", "method"),
    [
        (["fc.weight"], {}, "eagle"),
        ([], {"num_hidden_layers": 1}, "eagle"),
        (["fc.weight", "midlayer.hidden_norm.weight"], {}, "eagle3"),
        (["fc.weight"], {"draft_vocab_size": 8}, "eagle3"),
        (["fc.weight"], {"speculators_model_type": "eagle3"}, "eagle3"),
        (["mtp.fc.weight"], {}, "mtp"),
    ],
)
def test_a_head_is_recognised_by_its_contents(tmp_path, weights, config, method):
    assert recognise_head(checkpoint(tmp_path, weights, **config), None) == method


def test_a_plain_model_is_not_taken_for_a_head(tmp_path):
    with pytest.raises(AccelError, match="no EAGLE, EAGLE-3 or MTP head"):
        recognise_head(checkpoint(tmp_path, ["lm_head.weight"], num_hidden_layers=1), None)


def test_a_given_k_is_the_ceiling(tmp_path):
    given = {"method": "auto", "model": "examples/smollm2-eagle", "num-speculative-tokens": 4}
    settings, options = resolve(target(tmp_path), given)
    assert (settings["method"], settings["num_speculative_tokens"], options) == ("eagle", 4, ALL_ON)
    assert given["method"] == "auto", "the user's own dictionary must stay as it was"
    config = SimpleNamespace(num_speculative_tokens=4, additional_config=options.added_to({}))
    assert draft_depths(config) == [0, 1, 2, 3, 4]


def test_a_built_in_method_keeps_its_k(tmp_path):
    given = {"method": "eagle", "model": "head", "num_speculative_tokens": 3}
    settings, options = resolve(target(tmp_path), {**given, "lookup": True})
    assert (settings, options) == (given, SpeculationOptions(lookup=True))
    config = SimpleNamespace(num_speculative_tokens=3, additional_config=options.added_to({}))
    assert draft_depths(config) == [3]


def test_a_bundled_head_is_used_by_default_and_says_so(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(auto.logger, "info", lambda text, *values: lines.append(text % values))
    settings, options = resolve(target(tmp_path, ["mtp.fc.weight"], hybrid=True))
    assert (settings, options) == ({"method": "mtp", "num_speculative_tokens": 5}, ALL_ON)
    (line,) = lines
    assert "6 recurrent states" in line and '{"method": "none"}' in line


@pytest.mark.parametrize(
    ("weights", "settings", "flags"),
    [
        (["lm_head.weight"], None, {}),
        (["mtp.fc.weight"], {"method": "none"}, {}),
        (["mtp.fc.weight"], None, {"enable_lora": True}),
    ],
    ids=["head dropped", "turned off", "conflict"],
)
def test_the_default_stays_off(tmp_path, weights, settings, flags):
    model = target(tmp_path, weights, hybrid=True)
    assert resolve(model, settings, **flags) == (None, SpeculationOptions())


@pytest.mark.parametrize("given", [{"num_speculative_tokens": 2}, {"num-speculative-tokens": "2"}])
def test_a_depth_alone_is_the_ceiling_of_the_bundled_head(tmp_path, given):
    model = target(tmp_path, ["mtp.fc.weight"], hybrid=True)
    assert resolve(model, given) == ({"method": "mtp", "num_speculative_tokens": 2}, ALL_ON)


@pytest.mark.parametrize(("given", "depth"), [(None, 3), ("2", 2), (2.0, 2)])
def test_ranks_that_step_together_get_one_fixed_depth(tmp_path, given, depth):
    model = target(tmp_path, hybrid=True)
    model.is_moe = True
    settings, options = resolve(
        model, {"method": "auto", "num_speculative_tokens": given}, data_parallel_size=2
    )
    assert (settings["num_speculative_tokens"], options.auto_depth) == (depth, False)


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"method": "auto"}, {}, "needs a drafter"),
        ({"method": "auto", "lookup": "maybe"}, {}, "lookup .* true or false"),
        ({"method": "auto", "enable_adaptive_verification": True}, {}, "Remove enable_adaptive"),
        ({"method": "auto"}, {"scheduler_cls": "my.Scheduler"}, "Remove --scheduler-cls"),
        ({"method": "auto"}, {"spec_method": "eagle"}, "Drop one"),
    ],
)
def test_bad_settings_name_their_cure(tmp_path, settings, flags, message):
    with pytest.raises(AccelError, match=message):
        resolve(target(tmp_path), settings, **flags)

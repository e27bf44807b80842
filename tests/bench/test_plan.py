"""From options to engines, as `--dry-run` prints them."""

import json
import re
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

from vllm_accel.bench.memory import GIB
from vllm_accel.bench.suites import DATA, DEFAULT_LOADS, read_shape
from vllm_accel.cli.main import main


@pytest.fixture
def plan(capsys):
    def run(*arguments, device="cuda"):
        assert main(["bench", "--dry-run", f"--device={device}", *map(str, arguments)]) == 0
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
        sides = {}
        for label, command in zip(lines[::2], lines[1::2], strict=True):
            flags = dict(word.partition("=")[::2] for word in shlex.split(command))
            flags["spec"] = json.loads(flags.pop("--speculative-config", "{}"))
            sides[label.strip().partition(",")[0]] = flags
        return sides

    return run


def test_rivals_differ_only_in_the_plugin_and_graph_limits(plan):
    sides = plan(
        "llama-8b", "qwen3.5-9b", "--loads=1,12,96", "--memory=139", "--add=ours-k?,*-default"
    )
    for suite, depth in [("llama-8b", 5), ("qwen3.5-9b", 7)]:
        ours, stock = sides[f"{suite}/ours-k{depth}"], sides[f"{suite}/stock-k{depth}"]
        limits = json.loads(stock.pop("--compilation-config"))
        assert {1, 12, 96} <= set(limits["decode_cudagraph_capture_request_sizes"])
        assert (ours.pop("VLLM_PLUGINS"), stock.pop("VLLM_PLUGINS")) == ("accel", "")
        assert ours == stock and ours["--max-num-seqs"] == "96"
        assert ours["spec"]["use_local_argmax_reduction"]
        assert ("draft_lm_head_quantization" in ours["spec"]) == (suite == "qwen3.5-9b")
        assert ("draft_load_config" in ours["spec"]) == (suite == "llama-8b")
    default = sides["qwen3.5-9b/stock-default"]
    assert "decode_cudagraph" not in default["--compilation-config"]
    replay = sides["qwen3.5-9b/stock-k3-replayssm"]
    assert replay == sides["qwen3.5-9b/stock-k3"] | {"--use-replayssm": ""}
    assert sum("replayssm" in label for label in sides) == 1
    assert "use_local_argmax_reduction" not in default["spec"]


def test_options_can_be_limited_to_a_suite(plan):
    sides = plan(
        *("llama-1b", "qwen3.5-9b", "--depths=2,4", "--depths=qwen3.5-9b=1"),
        *("--skip=*-plain,ours-auto,llama-1b/stock-*,*-replayssm", "--engine-args=--seed=4"),
        "--add=ours-k?,stock-default",
        *("--engine-args", "qwen3.5-9b=--gdn-prefill-backend triton"),
        '--draft-options={"draft_lm_head_quantization": null}',
    )
    qwen = {f"qwen3.5-9b/{side}" for side in ("stock-default", "stock-k1", "ours-k1")}
    assert set(sides) == {"llama-1b/ours-k2", "llama-1b/ours-k4", *qwen}
    for label, flags in sides.items():
        assert flags["--seed"] == "4" and ("--gdn-prefill-backend" in flags) == (label in qwen)
        assert "draft_lm_head_quantization" not in flags["spec"]


def test_variants_run_only_when_named(plan):
    sides = plan("llama-8b", "qwen3.5-9b", "--sides=stock-plain", "--add=ours-auto*,*-k3-lean")
    spec = {label: flags["spec"] for label, flags in sides.items()}
    assert spec["qwen3.5-9b/ours-auto-bare"] == {
        "method": "auto",
        "num_speculative_tokens": 5,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [0.79, 0.57, 0.43, 0.29, 0.24],
        "lean_drafter": False,
        "lookup": False,
    }
    low = spec["llama-8b/ours-auto-low"]["synthetic_acceptance_rates"]
    assert len(low) == 7 and low[:2] == pytest.approx([0.05, 0.0025])
    lean = spec["qwen3.5-9b/ours-k3-lean"]
    assert lean["lean_drafter"] and "draft_lm_head_quantization" not in lean
    with_lookup = {label.rpartition("-")[2] for label in spec if spec[label].get("lookup")}
    assert with_lookup == {"all", "low"}
    assert not any(label.endswith(("lean", "low")) for label in plan("llama-8b"))


def test_serving_traffic_is_the_default(plan, tiny):
    sides = plan(f"--model={tiny}", f"--drafter={tiny}-eagle3", "--depths=3", "llama-8b", "pair")
    names = ["stock-plain", "stock-k3", "ours-auto"]
    pair = [f"pair/{name}" for name in (*names, "stock-suffix", "stock-adaptive")]
    assert set(sides) == {*pair, *(f"llama-8b/{name}" for name in names)}
    assert all("serve" in flags for flags in sides.values())
    assert set(sides["pair/ours-auto"]["spec"]) == {"method", "model", "num_speculative_tokens"}
    assert "use_local_argmax_reduction" not in sides["pair/stock-adaptive"]["spec"]


def test_a_model_with_no_drafter_drafts_from_its_text(plan, tiny):
    sides = plan(f"--model={tiny}", "--method=none")
    methods = {label: flags["spec"].get("method") for label, flags in sides.items()}
    assert methods == {
        "pair/stock-plain": None,
        "pair/stock-suffix": "suffix",
        "pair/stock-ngram": "ngram",
        "pair/ours-lookup": "auto",
    }
    assert not any("model" in flags["spec"] for flags in sides.values())


def test_a_new_side_differs_from_its_base_only_as_told(plan):
    changes = {
        "speculative-config": {"tree_nodes": 0, "draft_load_config": None},
        "--additional_config": {"vllm_accel": {"fused_target": False}},
    }
    sides = plan(
        "llama-8b", "--sides=ours-auto", "--new-side", "b", "ours-auto", json.dumps(changes)
    )
    base, new = sides["llama-8b/ours-auto"], sides["llama-8b/b"]
    assert json.loads(new.pop("--additional-config")) == changes["--additional_config"]
    assert new["spec"].pop("tree_nodes") == 0 and base["spec"].pop("draft_load_config")
    assert new == base


def test_both_sides_of_an_fp8_or_expert_shape_get_the_same_random_weights(plan):
    suites = ["llama-8b", "llama-8b-fp8", "qwen3-30b-a3b-fp8", "qwen3.5-35b-a3b-fp8"]
    sides = plan(*suites, "--sides=stock-k3,ours-auto")
    assert len(sides) == 8
    for label, flags in sides.items():
        assert ("--worker-extension-cls" in flags) == ("fp8" in label)
        assert ("--quantization" in flags) == label.startswith("llama-8b-fp8/")
        assert ("model" in flags["spec"]) == ("qwen3.5" not in label)


def test_help_shows_the_first_flags_and_help_all_the_rest(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    short = capsys.readouterr().out
    assert main(["bench", "--help-all"]) == 0
    whole = capsys.readouterr().out
    assert "--drafter" in short and "--tie-margin" not in short and "--tie-margin" in whole
    assert all(name in re.sub(r"-\n +", "-", short) for name in DEFAULT_LOADS)


def test_npu_has_no_stock_and_no_fp8(plan, tiny):
    sides = plan(f"--model={tiny}", "--method=mtp", "--depths=2", "--add=*-k2", device="npu")
    assert set(sides) == {"pair/ours-plain", "pair/ours-k2", "pair/ours-auto"}
    assert sides["pair/ours-plain"]["spec"] == {"method": "none"}
    assert "draft_lm_head_quantization" not in sides["pair/ours-k2"]["spec"]


@pytest.mark.parametrize(
    ("weight", "flags", "method"),
    [
        ("fc.weight", [], "eagle"),
        ("midlayer.hidden_norm.weight", [], "eagle3"),
        ("lm_head.weight", ["--method=eagle"], "eagle"),
    ],
)
def test_a_head_is_known_by_its_weights_as_under_auto(plan, tiny, weight, flags, method):
    save_file({weight: np.zeros(1)}, tiny / "model.safetensors")
    sides = plan(f"--model={tiny}", f"--drafter={tiny}", "--depths=2", "--sides=ours-k2", *flags)
    assert sides["pair/ours-k2"]["spec"]["method"] == method


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama-70b", "no such suite"),
        ("llama-1b --sides=ours-k4", "ours-k4 matches no side"),
        ("llama-1b --skip=*", "leaves no side"),
        ("llama-1b --engine-args=--disable-log-stats", "Remove --disable-log-stats"),
        ("llama-1b --depths=8", "--acceptance"),
        ("llama-1b --loads=llama-8b=1", "llama-8b= names no suite"),
        ("llama-1b --prompts=x", "need the suite `pair`"),
        ("llama-8b --memory=16", "llama-8b/stock-plain needs"),
        ("--model={tiny}/missing", "no readable config.json"),
        ("--model={tiny} --drafter={data}/llama-1b-eagle3", "hidden size 2048"),
        ("--model={tiny} --drafter={tiny}", "holds no EAGLE"),
        ("widened --model={tiny} --method=mtp", "takes an EAGLE drafter"),
        ("widened --model={data}/qwen3-8b --method=none", "cannot be widened"),
        ("llama-1b --workloads=json", "needs a tokenizer"),
        ("llama-1b --workloads=history", "--history-tokens"),
        ("--model={tiny} --method=none --drafter={tiny}", "means no drafter"),
        ("llama-1b --new-side ours-k3 ours-k5 {{}}", "a name that no side has"),
        ("llama-1b --new-side ../x ours-k5 {{}}", "a name that no side has"),
        ("llama-1b --new-side x ours-k? {{}}", "several sides"),
    ],
)
def test_bad_request_gets_one_message(capsys, tiny, arguments, message):
    words = [word.format(tiny=tiny, data=DATA) for word in arguments.split()]
    assert main(["bench", "--dry-run", "--device=cuda", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "option",
    ["--loads=0", "--depths=3,", "--timeout=nan", "--acceptance=.2,.5", "--draft-options=1"]
    + ["--workloads=fast", "--workloads=json@0", "--json-share=2"],
)
def test_bad_value_is_refused(capsys, option):
    with pytest.raises(SystemExit):
        main(["bench", option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-1b", 1.236), ("llama-8b", 8.03), ("qwen3.5-9b", 8.95)]
)
def test_weights_are_those_of_the_published_model(name, billions):
    shape = read_shape(str(DATA / name))
    assert shape.weight_bytes == pytest.approx(2e9 * billions, abs=GIB / 20)


def test_fp8_weights_take_a_byte_each():
    """Qwen3-30B-A3B has 30.5 billion, of which the embedding and LM head keep 16 bits."""
    shape = read_shape(str(DATA / "qwen3-30b-a3b-fp8"))
    assert shape.weight_bytes == pytest.approx(30.53e9 + 2 * 151936 * 2048, abs=GIB / 20)

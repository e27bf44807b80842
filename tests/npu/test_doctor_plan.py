"""Command lines, through the doctor and so through the configuration that `vllm serve` builds."""

import json
import re
import sys
from pkgutil import resolve_name

import pytest
from transformers import AutoConfig
from vllm import EngineArgs
from vllm.model_executor.models import registry

from tests.npu.configs import SHAPE
from vllm_accel.config.drafter_kinds import KINDS
from vllm_accel.doctor.dry_run import _checking, _environment, _launch_triton
from vllm_accel.doctor.report import Report
from vllm_accel.errors import AccelError, SeveralErrors
from vllm_accel.platform.failed import end_commands_with_one_line


@pytest.fixture
def examine(tmp_path, monkeypatch):
    from vllm_accel.doctor.plan import add_plan

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **SHAPE)
    config.to_json_file(tmp_path / "config.json", use_diff=False)

    def examine(*flags, **speculation):
        eagle = {"method": "eagle", "model": str(tmp_path), "num_speculative_tokens": 3}
        line = [str(tmp_path), "--skip-tokenizer-init", "--load-format=dummy"]
        line += ["--max-num-seqs=6", *flags]
        report = Report()
        add_plan(report, [*line, "--speculative-config", json.dumps(eagle | speculation)])
        return report

    return examine


def warnings(report):
    return [check.message for check in report.checks if check.status == "warning"]


def test_the_default_plan_covers_every_batch(examine):
    report = examine(num_speculative_tokens=16, lookup=True)
    assert report.plan.decode_requests == [1, 2, 3, 4, 5, 6]
    assert report.plan.max_decode_tokens == 6 * 17
    assert 0 < report.plan.graphs_at_most <= report.plan.graph_limit
    assert "eagle, k = 16" in report.as_text()
    assert report.plan.drafter.endswith("with lookup")
    assert not warnings(report)


def test_lookup_alone_has_no_drafter(examine):
    plan = examine(method="auto", model=None).plan
    assert (plan.method, plan.drafter) == ("lookup", None)


def test_a_vllm_ascend_command_line_works_and_names_what_it_ignores(examine):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 8, 16]}
    report = examine(
        f"--compilation-config={json.dumps(graphs)}",
        '--additional-config={"ascend_compilation_config": {}, "weight_nz_mode": 2}',
        enforce_eager=True,
    )
    assert (report.plan.decode_requests, report.plan.mixed_tokens) == ([1, 2, 4], [])
    compilation, layout, fast_path, uncovered = warnings(report)
    assert "There is none with no full graphs for the drafter" in fast_path
    assert "ascend_compilation_config" in compilation and "cudagraph_mode" in compilation
    assert "weight_nz_mode" in layout
    assert "5 to 6 requests" in uncovered


@pytest.mark.parametrize(
    ("flags", "speculation", "message"),
    [
        ([], {"lean_draft": True}, "no key 'lean_draft'.* is 'lean_drafter'"),
        ([], {"look-up": True}, "is 'lookup'"),
        ([], {"num_spec_tokens": 2}, "is 'num_speculative_tokens'"),
        ([], {"method": "EAGLE-3"}, "no method 'EAGLE-3'.* is 'eagle3'"),
        ([], {"method": "atuo"}, "is 'auto'"),
        ([], {"disable_padded_drafter_batch": True}, "gone from vLLM. Remove it"),
        ([], {"num_speculative_tokens": 0}, "1 or more"),
        ([], {"num_speculative_tokens": 2.5}, "a whole number"),
        ([], {"num_speculative_tokens": "many"}, "a whole number"),
        ([], {"draft_sample_method": "probablistic"}, "is 'probabilistic'"),
        ([], {"method": "auto", "model": "/no/such/head"}, "'/no/such/head' is no folder"),
        (['-cc={"cudagraph_mode": "full_decode"}'], {}, "is 'FULL_DECODE_ONLY'"),
        (["-cc.cudagraph_capture_size=4"], {}, "is 'cudagraph_capture_sizes'"),
        (['-cc={"cudagraph_capture_sizes": [-4, 4]}'], {}, "1 or more, not -4"),
        (["--cudagraph-capture-sizes=0"], {}, "1 or more, not 0"),
        ([], {"num_speculative_tokens": 17}, "16 or less"),
        ([], {"num_speculative_tokens": 10**9}, "16 or less"),
        # Not our speculator, so it passes the limit on k and reaches the NPU's own table.
        (
            [],
            {
                "method": "draft_model",
                "num_speculative_tokens": 17,
                "enable_adaptive_verification": True,
            },
            "support adaptive verification",
        ),
        (["--quantization=ascend"], {}, "has no quant_model_description.json"),
        (["--no-such-flag"], {}, "unrecognized arguments: --no-such-flag"),
    ],
)
def test_each_error_says_what_to_do(examine, flags, speculation, message):
    with pytest.raises(AccelError, match=message):
        examine(*flags, **speculation)


@pytest.mark.parametrize(
    ("settings", "message"), [([1], "takes a JSON object"), ({"lookup": 7}, "true or false")]
)
def test_settings_that_name_nothing(settings, message):
    from vllm_accel.config.arguments import check_arguments

    with pytest.raises(AccelError, match=message):
        check_arguments(EngineArgs(speculative_config=settings))


def test_every_blocker_is_listed_at_once(examine):
    flags = ["--no-such-flag", "3", "--nor-this", "--dtype=half-ish", "--block-size=64"]
    flags += ["--enable-sleep-mode", "--cudagraph-capture-sizes=0"]
    report = Report()
    with _checking(report, "command line", ""):
        examine(*flags, method="egale")
    expected = ["half-ish", "--no-such-flag", "--nor-this", "egale", "not 0", "block size", "sleep"]
    assert [check.status for check in report.checks] == ["error"] * len(expected)
    for check, words in zip(report.checks, expected, strict=True):
        assert words in check.message


def test_an_error_of_vllms_hides_none_of_ours(examine):
    with pytest.raises(SeveralErrors) as caught:
        examine("--max-model-len=100000", "--enable-sleep-mode")
    too_long, sleep = caught.value.messages
    assert "max_model_len (100000)" in too_long and "sleep mode" in sleep


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ([], "ok: No setting rules it out"),
        (["--enable-lora"], "ok: "),
        (["--enforce-eager"], "warning: There is none with no full decode graphs"),
        (["-cc.cudagraph_mode=PIECEWISE"], "warning: .*no full decode graphs"),
    ],
)
def test_it_says_whether_there_would_be_a_fast_path(examine, flags, verdict):
    (check,) = [check for check in examine(*flags).checks if check.name == "fast path"]
    assert re.match(verdict, f"{check.status}: {check.message}")


def test_lora_graphs_count_against_the_limit(examine):
    plain, with_lora = (examine(*flags).plan for flags in ([], ["--enable-lora"]))
    assert plain.graphs_at_most < with_lora.graphs_at_most <= with_lora.graph_limit


def test_it_launches_a_triton_kernel():
    assert [check.status for check in _launch_triton()] == ["ok"]


def test_sizes_that_fit_no_decode_batch_are_named(examine):
    report = examine(
        '-cc={"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 3]}'
    )
    assert "Batches of 1 to 6 requests have no full graph" in warnings(report)[-1]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_a_kind_of_drafter_names_classes_that_exist(kind):
    stock = resolve_name(kind.stock_speculator)
    assert issubclass(resolve_name(kind.speculator), stock)


def test_variables_are_checked_without_a_model(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    removed, blocking = _environment()
    assert removed.status == "error" and "VLLM_USE_V2_MODEL_RUNNER" in removed.message
    assert blocking.status == "warning" and "ASCEND_LAUNCH_BLOCKING=1" in blocking.message


@pytest.mark.parametrize(("program", "error"), [("vllm", ValueError), ("app.py", AccelError)])
def test_only_our_errors_in_vllms_commands_lose_their_traceback(monkeypatch, program, error):
    shown = []
    monkeypatch.setattr(sys, "argv", [program])
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: shown.append(kind))
    end_commands_with_one_line()
    sys.excepthook(error, error("cause"), None)
    assert shown == [error]


def test_a_refusal_ends_vllms_command_with_one_line(examine, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["vllm"])
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(AccelError) as caught:
        examine(method="egale")
    capsys.readouterr()
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert capsys.readouterr().err == f"vllm_accel: {caught.value}\n"

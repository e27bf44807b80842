"""ReplaySSM is on wherever Qwen3.5 speculates and vLLM allows it, unless the user chose."""

import json

import pytest

from tests.config import posed_gpu
from tests.config.checkpoints import QWEN_9B, QWEN_9B_TENSORS, write

OFF_BY_KEY = '--additional-config={"vllm_accel":{"replayssm":false}}'


@pytest.mark.parametrize(
    ("flags", "speculation", "length", "ceiling"),
    [
        ([], {}, 8, 5),
        ([], {"method": "auto"}, 8, 5),
        ([], {"method": "mtp", "num_speculative_tokens": 7}, 8, 7),
        ([], {"method": "lookup", "num_speculative_tokens": 2}, 8, 2),
        (["-tp=2"], {}, 8, 5),
        ([], {"method": "none"}, False, 0),
        (["--use-replayssm"], {"method": "none"}, 16, 0),
        (["--use-replayssm", "--max-num-seqs=64"], {}, 16, 5),
        (["--replayssm-buffer-len=16", "--max-num-seqs=64"], {}, 16, 5),
        (["--replayssm-buffer-len=4"], {}, 4, 3),
        (["--replayssm-buffer-len=4"], {"method": "auto"}, 4, 3),
        (["--use-replayssm", "--replayssm-buffer-len=1"], {}, 1, 0),
        (["--no-use-replayssm"], {}, False, 0),
        (["--no-use-replayssm", "--max-num-seqs=64"], {}, False, 5),
        ([OFF_BY_KEY, "--max-num-seqs=64"], {}, False, 5),
    ],
)
def test_the_default_and_the_users_choice(build, qwen, flags, speculation, length, ceiling):
    built = build(qwen, *flags, **speculation)
    assert built.error is None, built.error
    assert (built.facts["replayssm"], built.depths[-1]) == (length, ceiling), built.log
    assert not any("FAST_PATH" in gains for gains in built.facts["obstacles"].values())
    by_default = bool(length) and "--use-replayssm" not in flags
    assert ("Turn it off with --no-use-replayssm" in built.log) == by_default


def test_a_file_of_settings_can_turn_it_off(build, qwen, tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("use-replayssm: false")
    built = build(qwen, "--config", str(settings), method="auto")
    assert built.facts["replayssm"] is False, built.error


@pytest.mark.parametrize(
    ("flags", "depth", "env", "reason"),
    [
        ([], 8, {}, "this many drafts"),
        (["--replayssm-buffer-len=3"], 3, {}, "this many drafts"),
        (["--replayssm-buffer-len=64"], 3, {}, "so long a ring"),
        (["--kv-offloading-size=1"], 3, {}, "a KV connector"),
        (["-pp=2"], 3, {}, "pipeline parallelism"),
        (["--mamba-backend=flashinfer"], 3, {}, "other kernels"),
        ([], 3, {"VLLM_GDN_DECODE_KERNEL": "cuda"}, "other kernels"),
        (["-tp=8", "-dcp=2"], 3, {}, "context parallelism"),
    ],
)
def test_where_vllm_would_refuse_it_stays_off_and_says_why(build, qwen, flags, depth, env, reason):
    built = build(qwen, *flags, env=env, method="mtp", num_speculative_tokens=depth)
    assert built.error is None, built.error
    (said,) = (line for line in built.log.splitlines() if "ReplaySSM is off with" in line)
    assert built.facts["replayssm"] is False and reason in said


def test_another_family_keeps_a_state_for_each_draft(build, tmp_path):
    text = QWEN_9B.get("text_config", QWEN_9B)
    other = text | {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    built = build(write(tmp_path, other, QWEN_9B_TENSORS), method="auto")
    assert built.error is None, built.error
    assert built.facts["replayssm"] is False and "this model's recurrent layers" in built.log


def test_the_flag_and_the_key_must_agree(build, qwen):
    built = build(qwen, "--use-replayssm", OFF_BY_KEY)
    assert built.ours and "Drop one" in built.error


@pytest.mark.parametrize(
    ("flags", "ceiling", "ring"),
    [
        ([], 5, 8),
        (["--use-replayssm"], 2, 16),
        (["--mamba-ssm-cache-dtype=bfloat16", "-tp=2"], 3, 8),
        (["--no-use-replayssm"], 3, 0),
    ],
)
def test_the_capacity_rule_counts_vllms_bytes(posed, qwen, flags, ceiling, ring):
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": ceiling})
    line = [f"--model={qwen}", "--skip-tokenizer-init", f"--speculative-config={speculation}"]
    ours, vllms = posed.submit(posed_gpu.pages, [*line, *flags], ceiling, ring).result()
    assert ours == pytest.approx(vllms, abs=8)  # Each rank has the ring's two counters.


@pytest.mark.parametrize(
    ("flags", "state", "cure"),
    [([], "on", ""), (["--no-use-replayssm"], "off", "--no-use-replayssm"), (["-pp=2"], "off", "")],
)
def test_doctor_says_whether_it_is_on(posed, qwen, flags, state, cure):
    line = [f"--model={qwen}", "--skip-tokenizer-init", '--speculative-config={"method":"auto"}']
    report = posed.submit(posed_gpu.examine, [*line, *flags]).result()
    (verdict,) = (each for each in report.gains if each.name == "ReplaySSM")
    assert verdict.state == state and cure in (verdict.cure or "")

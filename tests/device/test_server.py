"""The README's job, and then the soak: SmolLM2 and the example head, through `vllm serve`."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import transformers

from tests.device.kit import checks
from tests.device.kit.drafters import TrainedEagle
from tests.device.kit.records import Ask, Reply, Round
from tests.device.kit.server import ROOT, Limits, Server
from tests.device.soak.rounding import round_weights_to_fp8
from tests.device.soak.suite import Scale, Soak, record, verdict  # noqa: F401

MODEL = os.getenv("VLLM_ACCEL_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
HEAD = ROOT / "examples" / "smollm2-eagle"
K = 3
QUESTIONS = ("Write a Python function that adds two numbers.", "Explain what a star is.")
# Thirty layers in bf16 stray further than the tiny models' two.
TIE_MARGIN = 0.2
FLAGS = []
# The margin must also hold the rounding of activations, and of weights unless they are fp8.
if QUANTIZATION := os.getenv("VLLM_ACCEL_TEST_QUANTIZATION"):
    FLAGS, TIE_MARGIN = [f"--quantization={QUANTIZATION}"], 0.8
LIMITS = Limits(64, max_model_len=512, max_num_batched_tokens=640, cache_tokens=5120, ceiling=7)
SCALE = Scale((1000,) * 5, longest_reply=32, crowd_reply=104, patience_s=90, tie_margin=TIE_MARGIN)
SIMULATED_LIMITS = Limits(2, 320, max_num_batched_tokens=64, cache_tokens=384, ceiling=K)
FEW_GRAPHS = "--compilation-config=" + json.dumps(
    {"decode_cudagraph_capture_request_sizes": [2], "prefill_cudagraph_capture_token_sizes": [64]}
)
SIMULATED_SCALE = Scale((22, 4), 4, crowd_reply=8, patience_s=900, tie_margin=TIE_MARGIN)


@pytest.fixture(scope="module")
def server(device, log):
    settings = (SIMULATED_LIMITS, FEW_GRAPHS) if device.simulated else (LIMITS,)
    how = {"warm_up": not device.simulated, "trees": device.kind == "cuda"}
    server = Server(device, log, MODEL, HEAD, *settings, *FLAGS, **how)
    with server.running() as live:
        yield live


@pytest.fixture(scope="module")
def target():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, use_kernels=False
    )
    if QUANTIZATION in ("fp8", "fp8_per_tensor"):
        round_weights_to_fp8(model)
    return model


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def scale(device):
    return SIMULATED_SCALE if device.simulated else SCALE


def chat(server, question, max_tokens):
    answer = server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=max_tokens,
        return_token_ids=True,
    )
    return Reply(Ask(answer["prompt_token_ids"]), answer["choices"][0]["token_ids"])


def eagerly_accepted(drafter, reply, hidden_states):
    """How many drafts the eager drafter would have had accepted in this reply."""
    tokens, first = reply.sequence, len(reply.ask.prompt) + 1
    rounds = [
        Round(known, tokens[known : known + K], 0, None) for known in range(first, len(tokens))
    ]
    drafts = drafter.draft_logits(tokens, hidden_states, rounds).argmax(-1).tolist()
    index = total = 0
    while index < len(rounds):
        same = [a == b for a, b in zip(drafts[index], rounds[index].drafts, strict=False)]
        accepted = [*same, False].index(False)
        index, total = index + accepted + 1, total + accepted
    return total


@torch.no_grad()
def test_replies_are_transformers_own_with_drafts_accepted(server, target, device):
    length = 24 if device.simulated else 96
    server.call("probe_depths", K)
    with ThreadPoolExecutor() as clients:
        replies = list(clients.map(lambda question: chat(server, question, length), QUESTIONS))

    drafter, expected = TrainedEagle(target, HEAD), 0
    for reply in replies:
        assert len(reply.tokens) >= 12
        output = target(torch.tensor([reply.sequence]), output_hidden_states=True)
        assert not list(checks.text_faults(reply, output.logits[0], TIE_MARGIN))
        expected += eagerly_accepted(drafter, reply, [output.hidden_states[-1][0]])
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    # The lean drafter's rounding loses a few, and lookup may add any number.
    assert 0 < 0.7 * expected <= accepted

    report = server.call("accel_report")
    assert report["device"] == device.kind
    assert report["steps"]["round"]["full"] >= max(len(r.tokens) for r in replies) / (K + 1) - 1, (
        report
    )
    assert set(report["fallbacks"]) == {"prefill"}, report
    assert not any("eager" in modes for modes in report["steps"].values()), report


def test_the_metrics_catch_up_with_the_report(server):
    chat(server, QUESTIONS[0], 6)
    deadline = time.monotonic() + 60
    while True:
        # A step that was scheduled ahead may still run after the reply.
        report = server.call("accel_report")
        steps = sum(report["depths"].values())
        if server.metric("vllm_accel:depth_steps_total", depth=str(K)) == steps:
            break
        assert time.monotonic() < deadline, server.tail()
        time.sleep(0.5)

    def ours(series, **labels):
        return server.metric(f"vllm_accel:{series}_total", model_name=MODEL, engine="0", **labels)

    assert ours("steps", role="round", mode="full") == report["steps"]["round"]["full"] > 0
    assert ours("fallbacks", reason="prefill") == ours("steps", role="target") > 0
    assert ours("host_waits") == report["host_waits"]
    assert ours("target_tokens", kind="padding") == report["target_tokens"]["padding"] > 0
    assert ours("target_tokens", kind="real") >= (K + 1) * ours("steps", role="round")


@pytest.mark.extended  # `make test` checks the hash in tests/ascend, and the tiny models' draws.
@torch.no_grad()
def test_replies_at_a_temperature_follow_the_models_distribution(server, target, tokenizer):
    """A seed decides the first token, so a biased hash shows in a few draws."""
    from vllm_accel.backends.sampler_check import gumbel_noise

    ask = Ask(tokenizer.encode("Yesterday I saw a"), sampling={"temperature": 0.7})
    seeds = np.arange(6)

    def complete(seed):
        body = {"prompt": ask.prompt, "max_tokens": 6, "seed": seed, "return_token_ids": True}
        answer = server.post("/v1/completions", **body, **ask.sampling)
        return Reply(ask, answer["choices"][0]["token_ids"])

    def forward(reply):
        return target(torch.tensor([reply.sequence])).logits

    with ThreadPoolExecutor(2) as clients:
        replies = list(clients.map(complete, seeds.tolist()))
    checks.check_distribution(SimpleNamespace(forward=forward), replies)
    last = len(ask.prompt) - 1
    logits = forward(replies[0])[0, last].numpy()
    scores = logits / 0.7 + gumbel_noise(seeds, np.full_like(seeds, last), len(logits))
    firsts = [reply.tokens[0] for reply in replies]
    assert len(set(firsts)) > 2
    assert (scores.max(1) - scores[seeds, firsts]).max() < 0.5


def test_the_log_has_one_start_up_table(server, device):
    log, width = server.logged(), server.limits.max_num_seqs
    assert log.count("vllm_accel: ready") == 1
    assert f"device: {device.kind}:0 (" in log and "drafter: eagle, depth 0/1/2/3" in log
    for role in ("target", "draft_prefill", "draft_decode", "fast path"):
        row = rf" {role} +FULL\w* +[1-9]\d* +1-{width} +1-\d+ +\d+ MiB +[\d.]+ s"
        assert re.search(row, log), server.tail()
    assert "fast path: on" in log and "no downgrades" in log


@pytest.mark.extended  # On the simulator a step of this model takes seconds: see test_soak_tiny.py.
class TestSoak(Soak):
    pass


def test_sigterm_ends_every_process_cleanly(server):
    served = len(server.logged())
    children = server.process.children(recursive=True)
    server.process.terminate()
    assert server.process.wait(120) == 0, server.tail()
    _, alive = psutil.wait_procs(children, timeout=30)
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    farewell = server.logged()[served:]
    if hasattr(torch.accelerator, "empty_host_cache"):  # or vLLM's own shutdown trips
        assert "Traceback" not in farewell, farewell

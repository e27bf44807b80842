"""One real run of both kinds of engine, on a simulated NPU, with a tiny model."""

import os
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from vllm_accel.bench.drafts import write_random_head
from vllm_accel.bench.reference import score_replies
from vllm_accel.bench.results import Reply, read_runs


@pytest.fixture
def model(tiny):
    """Give the tiny shape weights, and a tokenizer of bytes."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(tiny, initializer_range=0.1)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tiny)
    vocabulary = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    bytewise = Tokenizer(models.BPE(vocabulary, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    template = "{{ messages[0]['content'] }}:"
    PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=template).save_pretrained(tiny)
    return model.float()


def test_reference_finds_the_one_wrong_token(tiny, model):
    prompt = [5, 6, 7]
    best = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=6)[0, 3:].tolist()
    replies = [
        Reply(load=1, line=1, text="", tokens=6, token_ids=ids, prompt_token_ids=prompt)
        for ids in (best, [*best[:-1], best[-1] ^ 1], [best[0] ^ 1])
    ]
    score_replies(str(tiny), "cpu", replies)
    assert [reply.gap > 0.05 for reply in replies] == [False, True, True]


def test_bench_runs_and_says_that_it_is_simulated(tmp_path, tiny, model):
    write_random_head(tiny.with_name("tiny-eagle3"), tmp_path / "head")
    accel = [sys.executable, "-m", "vllm_accel.cli.main"]
    options = [
        *("pair", tiny, f"--model={tiny}", f"--drafter={tmp_path / 'head'}", "--prompt-count=2"),
        *("--depths=2", "--sides=pair/ours-k2,tiny/ours-auto", "--acceptance=.8,.5"),
        *("--loads=tiny=1,2", "--tokens=20", "--seconds=0.1"),
        "--engine-args=--max-num-batched-tokens=256",
        *("--max-engines=1", "--timeout=600", "--start-timeout=1200", "-o", tmp_path / "out"),
    ]
    done = subprocess.run(
        [*accel, "simulate", "--", *accel, "bench", *options],
        # Forking saves the server's engine an import of vLLM.
        env=os.environ | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("SIMULATED") == 2 and "stock" not in done.stdout
    speeds = [line for line in done.stderr.splitlines() if "tokens/s" in line]
    assert len(speeds) == 3 and all("simulated" in line for line in speeds)

    (run,) = read_runs([tmp_path / "out" / "results.json"])
    assert run.device.simulated and "simulated" in run.device.name
    (served,), (driven,) = (suite.sides for suite in run.suites)
    assert [len(reply.token_ids) for reply in served.replies] == [r.tokens for r in served.replies]
    assert len(served.replies) == 2 and served.cell(1).round_share > 0.5
    for cell in driven.cells:
        imposed = sum([1, 1.8, 2.3][depth] * count for depth, count in cell.depths.items())
        assert cell.acceptance == pytest.approx(imposed / cell.rounds, abs=0.6)
        assert cell.round_share > 0.5
    assert driven.logged_graph_gib is not None

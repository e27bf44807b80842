"""The fp32 check, and real runs on a simulated NPU, with a tiny model."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.bench.conftest import TINY
from vllm_accel.bench.random_weights import write_random_drafter
from vllm_accel.bench.reference import FAR, adjust, score_replies, worst_gap
from vllm_accel.bench.results import Reply, read_runs

EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "head_dim": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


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
    PreTrainedTokenizerFast(
        tokenizer_object=bytewise, chat_template=template, eos_token=bytewise.id_to_token(2)
    ).save_pretrained(tiny)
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


def reply_of(prompt, ids, **fields):
    return Reply(
        load=1, line=1, text="", tokens=len(ids), token_ids=ids, prompt_token_ids=prompt, **fields
    )


def test_reference_applies_the_repetition_penalty_as_transformers_does(tiny, model):
    prompt, settings = [5, 6, 7], {"temperature": 0, "repetition_penalty": 3.0}
    options = {"do_sample": False, "min_new_tokens": 60, "max_new_tokens": 60}
    ids = model.generate(torch.tensor([prompt]), repetition_penalty=3.0, **options)[0, 3:].tolist()
    replies = [reply_of(prompt, ids, settings=s | {"min_tokens": 60}) for s in (settings, {})]
    score_replies(str(tiny), "cpu", replies)
    assert replies[0].gap < 1e-3 and replies[1].gap > 0.05


def test_reference_compares_logprobs(tiny, model):
    prompt, ids = [5, 6, 7], [9, 10]
    table = model(torch.tensor([prompt + ids])).logits[0, 2:4].log_softmax(1)
    right = [(table[i, token].item(), table[i].max().item()) for i, token in enumerate(ids)]
    wrong_best = [right[0], (right[1][0], right[1][1] + 1)]
    settings = {"temperature": 1, "logprobs": True, "top_logprobs": 1}
    replies = [
        reply_of(prompt, ids, settings=settings, logprobs=logprobs)
        for logprobs in (right, wrong_best, right[:1])
    ]
    score_replies(str(tiny), "cpu", replies)
    assert [reply.logprob_error for reply in replies] == pytest.approx([0, 1, FAR], abs=0.03)


def test_penalties_count_only_the_tokens_before_each_position():
    settings = {"frequency_penalty": 1, "presence_penalty": 0.5, "logit_bias": {"3": 2}}
    settings |= {"allowed_token_ids": [0, 1, 3], "min_tokens": 1}
    found = adjust(torch.zeros(3, 4), torch.tensor([0]), torch.tensor([1, 1, 0]), settings, [3])
    no = -math.inf
    assert found.tolist() == [[0, 0, no, no], [0, -1.5, no, 2], [0, -2.5, no, 2]]


@pytest.mark.parametrize(
    ("token", "settings", "gap"),
    [
        (1, {}, 0),
        (1, {"top_p": 0.81}, 0),
        (1, {"top_p": 0.5}, math.log(4)),
        (2, {"top_k": 2}, math.log(3)),
        (2, {"min_p": 0.5}, math.log(8)),
        (3, {}, FAR),
    ],
)
def test_a_sampled_token_must_be_one_that_could_be_drawn(token, settings, gap):
    logits = torch.tensor([[0.8, 0.15, 0.05, 0]]).log()
    found = worst_gap(logits, torch.tensor([token]), {"temperature": 1, **settings})
    assert found == pytest.approx(gap, abs=0.01)


def simulate(tmp_path, *options):
    accel = [sys.executable, "-m", "vllm_accel.cli.main"]
    options += ("--depths=2", "--acceptance=.8,.5", "--engine-args=--max-num-batched-tokens=256")
    options += ("--max-engines=1", "--timeout=600", "--start-timeout=1200", "-o", tmp_path / "out")
    done = subprocess.run(
        [*accel, "simulate", "--", *accel, "bench", *options],
        # Forking saves the server's engine an import of vLLM.
        env=os.environ | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    (run,) = read_runs([tmp_path / "out" / "results.json"])
    assert run.host.python_loop_ms > 0 and run.host.launch_us > 0
    assert run.device.simulated and "simulated" in run.device.name
    assert done.stdout.count("SIMULATED") == len(run.suites) and "stock" not in done.stdout
    speeds = [line for line in done.stderr.splitlines() if "tokens/s" in line]
    assert speeds and all("simulated" in line for line in speeds)
    return run


@pytest.mark.extended
def test_serving_traffic_runs_and_says_that_it_is_simulated(tmp_path, tiny, model):
    write_random_drafter(tiny.with_name("tiny-eagle3"), tmp_path / "head")
    experts = shutil.copytree(tiny.with_name("tiny-eagle3"), tmp_path / "moe-eagle3").with_name(
        "moe"
    )
    experts.mkdir()
    (experts / "config.json").write_text(json.dumps(TINY | EXPERTS))
    run = simulate(
        tmp_path,
        *(
            "pair",
            experts,
            f"--model={tiny}",
            f"--drafter={tmp_path / 'head'}",
            "--prompt-count=12",
        ),
        *("--sides=pair/ours-k2,moe/ours-auto", "--requests=6", "--tokens=6"),
        *("--workloads=pair=sampled@1,mixed@2", "--workloads=moe=mixed@2,history@1,steady@1"),
        *("--prompt-tokens=8", "--history-tokens=260"),
    )
    (real,), (shape,) = (suite.sides for suite in run.suites)
    assert [len(reply.token_ids) for reply in real.replies] == [r.tokens for r in real.replies]
    assert len(real.replies) == 12 and any(r.logprob_error is not None for r in real.replies)
    assert real.cell(1, "sampled").fast_path_share > 0.9
    for cell in shape.cells:
        assert cell.tokens == 12 * cell.requests and cell.mean_round_ms and cell.tpot_p99_ms
        # Each token takes two of the four, and several tokens do not all take the same two.
        assert cell.load <= cell.touched.tokens <= 3 * cell.load
        assert 2 <= cell.touched.experts <= min(4, 2 * cell.touched.tokens)
    assert shape.cell(2, "mixed").touched.experts > 2
    assert len(shape.cells) == 3
    assert "RescalingLoader" in (tmp_path / "out" / "logs" / shape.log).read_text()

"""Whole replies of a real model through the fused target pass, judged by that model in fp32."""

import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers

from tests.device.kit import checks, fused, host, processes

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]

MODEL = os.getenv("VLLM_ACCEL_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-360M-Instruct")
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell a story about a lighthouse keeper. " * 40,
)
TOKENS = 96


def serve(prompts):
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 1024, "max_num_seqs": 4, "kv_cache_memory_bytes": 512 << 20}
    with fused.fused_wherever_it_agrees(None):
        llm = LLM(MODEL, gpu_memory_utilization=0.05, **sizes)
    settings = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": each} for each in prompts], settings)
    replies = [list(output.outputs[0].token_ids) for output in outputs]
    return replies, llm.collective_rpc("accel_report")[0]["fused_target"]


def test_each_token_is_the_fp32_models_best_or_ties_with_it(device, log):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with ProcessPoolExecutor(1, processes.context(device)) as process:
        process.submit(host.prepare, log, device.environment).result()
        replies, shapes = process.submit(serve, prompts).result()

    assert shapes and all(shape["agrees"] for shape in shapes), shapes
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, use_kernels=False
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, -TOKENS:]
        chosen = logits[range(TOKENS), reply]
        assert ((logits.amax(1) - chosen) / logits.std(1)).max() < checks.TIE_MARGIN

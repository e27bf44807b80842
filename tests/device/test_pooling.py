"""Qwen3 as its embedding and reranking models are served, against Transformers in fp32."""

from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.device.kit import host, processes
from tests.device.kit.engine import START_PATIENCE_S
from tests.device.kit.families import SMALL
from tests.device.kit.models import Models
from tests.device.kit.records import prompt
from tests.device.kit.targets import Recipe, make_tokenizer

pytestmark = [pytest.mark.extended, pytest.mark.only_on("npu")]
# One takes two chunks, one is shaped like a decode step, and they outnumber a batch.
PROMPTS = [prompt(50), prompt(1), prompt(7, 1), prompt(20, 2)]
NO, YES = 5, 9


def serve(task, simulated, arguments):
    from vllm import LLM

    if simulated:
        processes.shorten_start()
    llm = LLM(runner="pooling", num_gpu_blocks_override=8, **SMALL | arguments)
    outputs = llm.encode([{"prompt_token_ids": each} for each in PROMPTS], pooling_task=task)
    llm.llm_engine.engine_core.shutdown()
    return [output.outputs.data.float().flatten().tolist() for output in outputs]


@pytest.fixture
def pooled(request, device, log, tmp_path):
    """The engine's results, and the reference's last hidden states and logits."""

    def run(task, **arguments):
        models = Models(Recipe("qwen3"))
        models.save(tmp_path)
        arguments["model"] = str(tmp_path / "target")
        with ProcessPoolExecutor(1, processes.context(device)) as process:
            process.submit(
                host.prepare, log.with_stem(request.node.name), device.environment
            ).result()
            served = process.submit(serve, task, device.simulated, arguments)
            results = torch.tensor(served.result(START_PATIENCE_S))
        with torch.no_grad():
            states = [
                models.target.model(torch.tensor([p])).last_hidden_state[0, -1] for p in PROMPTS
            ]
            return results, torch.stack(states), models.target.lm_head(torch.stack(states))

    return run


def test_embeddings(pooled):
    embeddings, states, _ = pooled("embed")
    assert (embeddings - torch.nn.functional.normalize(states)).norm(dim=1).max() < 0.03


def test_reranking_by_the_odds_of_two_tokens(pooled):
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": make_tokenizer().convert_ids_to_tokens([NO, YES]),
        "is_original_qwen3_reranker": True,
    }
    scores, _, logits = pooled("classify", hf_overrides=overrides)
    assert (scores[:, 0] - logits[:, [NO, YES]].softmax(1)[:, 1]).abs().max() < 0.01

"""Command lines, through the configuration that `vllm serve` would build on a GPU."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.config import checkpoints, posed_gpu


@pytest.fixture(scope="session")
def posed():
    with ProcessPoolExecutor(1, get_context("spawn"), posed_gpu.pose) as process:
        yield process


@pytest.fixture(scope="session")
def build(posed):
    def build(target, *flags, env=(), **speculation):
        line = [f"--model={target}", "--skip-tokenizer-init", *flags]
        line += (
            ["--speculative-config", json.dumps(speculation, default=str)] if speculation else []
        )
        return posed.submit(posed_gpu.build, line, dict(env)).result()

    return build


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("llama"), checkpoints.LLAMA)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return checkpoints.write(folder, checkpoints.QWEN_9B, checkpoints.QWEN_9B_TENSORS)

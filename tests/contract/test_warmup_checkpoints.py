"""The scheduler plans a hybrid's prefix-cache checkpoints, so a made-up step must plan its own."""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from vllm.model_executor.layers.mamba import checkpoint
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from vllm_accel.worker.v2.warmup.runner import WarmupBatch, WarmupRunner

BLOCK_SIZE = 256


def group(params):
    return SimpleNamespace(block_size=BLOCK_SIZE, manager_config=SimpleNamespace(params=params))


def planned(alignment, cached, prompt):
    worker = MagicMock()
    worker.model_runner.configure_mock(decode_query_len=1, num_speculative_steps=0)
    recurrent = MambaManager.Params(prefill_checkpoint_alignment=alignment)
    worker.model_runner.kv_cache_config.kv_cache_groups = [group(None), group(recurrent)]
    warmup = WarmupRunner(worker)
    with (
        patch.object(warmup, "_blocks", return_value=([1, 2, 3], [4, 5, 6])),
        patch.object(torch.accelerator, "synchronize"),
    ):
        warmup.run(WarmupBatch((), prompt=prompt, cached=cached))
    step = worker.execute_model.call_args_list[0].args[0]
    req_ids = list(step.num_scheduled_tokens)
    return checkpoint.align_mamba_prefill_checkpoints(step.mamba_prefill_checkpoints, req_ids)


@pytest.mark.parametrize("hash_block_size", [64, BLOCK_SIZE])
def test_a_prompt_that_passes_a_blocks_edge_saves_its_state_there(hash_block_size):
    by_group = planned(64, cached=2 * BLOCK_SIZE - hash_block_size, prompt=hash_block_size + 2)
    assert by_group == {1: {0: (hash_block_size, 5)}}


def test_so_does_one_with_nothing_cached_where_two_blocks_do_not_fit():
    assert planned(64, cached=0, prompt=BLOCK_SIZE + 2) == {1: {0: (BLOCK_SIZE, 4)}}


def test_layers_that_cannot_save_a_state_are_not_asked_to():
    assert planned(None, cached=BLOCK_SIZE, prompt=BLOCK_SIZE + 2) is None
